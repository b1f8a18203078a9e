"""request_stop and TEST.PATIENCE."""

import pytest
import torch.distributed as dist
from detectors import FailAt, MetricsTrainer, rows, saved, tiny_config, train_with
from detectron2.engine import HookBase
from ranks import error_of, run_ranks
from reference import identical

SCORES = [1, 3, 2, 2.5, 3, 4, 0, 0]
PATIENT = ("SOLVER.MAX_ITER", 8, "TEST.EVAL_PERIOD", 1, "TEST.BEST_METRIC", "bbox/AP")
PATIENT += ("TEST.PRECISE_BN.NUM_ITER", 1, "TEST.PATIENCE")


class Scored(MetricsTrainer):
    def test(self, cfg, model):
        is_main = not dist.is_initialized() or dist.get_rank() == 0
        return {"bbox": {"AP": SCORES[min(self.iter, self.max_iter - 1)]}} if is_main else {}


class StopAtThree(HookBase):
    """Only the last rank asks, and it reads the score that rank 0 has computed."""

    def after_step(self):
        score = self.trainer.storage.latest().get("bbox/AP", (0,))[0]
        if score == 3 and dist.get_rank() == dist.get_world_size() - 1:
            self.trainer.request_stop()


class StopAfterTwo(HookBase):
    def before_step(self):
        if self.trainer.iter == 1 and dist.get_rank() == dist.get_world_size() - 1:
            self.trainer.request_stop()


def _run(rank, data, output, hook, *overrides):
    cfg = tiny_config(data, output, "SOLVER.IMS_PER_BATCH", 6, *overrides)
    return train_with([hook and hook()], cfg, Scored).iter


@pytest.mark.parametrize(
    "world, hook, period", [(1, StopAfterTwo, 0), (2, StopAfterTwo, 0), (3, StopAtThree, 2)]
)
@pytest.mark.slow
def test_a_stopped_run_ends_as_a_shorter_one_would(shapes, tmp_path, world, hook, period):
    def run(name, hook, iterations):
        options = ("SOLVER.MAX_ITER", iterations, "SOLVER.WARMUP_ITERS", 0)
        options += ("TEST.EVAL_PERIOD", period)
        return run_ranks(world, _run, shapes, tmp_path / name, hook, *options)

    assert run("stopped", hook, 6) == run("short", None, 2) == [2] * world
    assert identical(saved(tmp_path / "stopped")["model"], saved(tmp_path / "short")["model"])
    assert [row["bbox/AP"] for row in rows(tmp_path / "stopped") if "bbox/AP" in row] == [3]


def test_patience_survives_a_resume_and_can_be_raised(shapes, tmp_path, log):
    def run(patience, *hooks):
        train_with(list(hooks), tiny_config(shapes, tmp_path, *PATIENT, patience), Scored)
        scores = [row["bbox/AP"] for row in rows(tmp_path) if "bbox/AP" in row]
        files = (saved(tmp_path, f"model_{name}.pth")["iteration"] for name in ("best", "final"))
        return scores, *files

    assert "on purpose" in error_of(run, 3, FailAt(3))
    assert run(3) == (SCORES[:5], 1, 4)
    assert "has not improved in 3 evaluations" in log.text
    assert run(3) == (SCORES[:5], 1, 4)
    assert "only if its patience is raised" in log.text
    assert run(4) == (SCORES, 5, 7)


def test_patience_needs_a_metric(shapes, tmp_path):
    error = error_of(Scored, tiny_config(shapes, tmp_path, "TEST.PATIENCE", 2))
    assert "Set TEST.BEST_METRIC and TEST.EVAL_PERIOD too" in error
