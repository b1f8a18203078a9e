import pytest
from detectors import QuietTrainer, needs_fsdp, saved, tiny_config, train
from ranks import error_of, run_ranks
from reference import identical

from d2_syncbn.recipe.metrics import known_mode

OPTIONS = ("TEST.EVAL_PERIOD", 1, "TEST.BEST_METRIC", "bbox/AP", "TEST.PRECISE_BN.ENABLED", False)
OPTIONS += ("SOLVER.CHECKPOINT_PERIOD", 1, "SOLVER.MAX_ITER", 5, "SOLVER.MAX_CHECKPOINTS")


def _run(rank, data, output, scores, *overrides):
    class Trainer(QuietTrainer):
        def test(self, cfg, model):
            score = scores[min(self.iter, self.max_iter - 1)]  # a short list stops the run
            return {"bbox": {"AP": score}} if rank == 0 else {}

    return error_of(train, tiny_config(data, output, *OPTIONS, *overrides), True, Trainer)


@pytest.mark.parametrize("mode", ["DDP", pytest.param("FSDP", marks=needs_fsdp)])
@pytest.mark.slow
def test_the_best_and_the_last_two_checkpoints_are_kept_across_a_resume(shapes, tmp_path, mode):
    scores, options = [float("nan"), 7, 3, 6, 5], (2, "SOLVER.PARALLEL", mode)
    assert "IndexError" in run_ranks(2, _run, shapes, tmp_path, scores[:3], *options)[0]
    second = saved(tmp_path, "model_0000001.pth")
    assert run_ranks(2, _run, shapes, tmp_path, scores, *options) == ["no error"] * 2
    names = sorted(path.stem.removeprefix("model_") for path in tmp_path.glob("*.pth"))
    assert names == ["0000003", "0000004", "best", "final"]
    assert identical(saved(tmp_path, "model_best.pth"), second)
    assert (tmp_path / "last_checkpoint").read_text() == "model_final.pth"


def test_the_last_evaluation_can_be_the_best(shapes, tmp_path):
    assert _run(0, shapes, tmp_path, [1, 2, 1, 1, 3], 0) == "no error"
    assert identical(saved(tmp_path, "model_best.pth")["model"], saved(tmp_path)["model"])
    assert len(list(tmp_path.glob("model_0*.pth"))) == 5
    assert _run(0, shapes, tmp_path, [1, 2, 1, 1, 3, 2.5], 0, "SOLVER.MAX_ITER", 6) == "no error"
    assert saved(tmp_path, "model_best.pth")["iteration"] == 4


def test_an_unknown_metric_is_named_with_those_that_exist(shapes, tmp_path):
    error = _run(0, shapes, tmp_path, [1], 0, "TEST.BEST_METRIC", "segm/AP")
    assert "TEST.BEST_METRIC is 'segm/AP'" in error
    assert "bbox/AP" in error


def test_a_resume_with_a_shorter_period_keeps_as_many_checkpoints(shapes, tmp_path):
    _run(0, shapes, tmp_path, [1] * 4, 3, "SOLVER.MAX_ITER", 4, "SOLVER.CHECKPOINT_PERIOD", 2)
    assert _run(0, shapes, tmp_path, [1] * 5, 3) == "no error"
    assert sorted(path.stem[-1] for path in tmp_path.glob("model_0*.pth")) == ["1", "3", "4"]


def test_losses_and_our_scores_have_a_known_mode():
    losses = ["val/total_loss", "my-set.json/val/loss_cls", "validation_loss"]
    scores = ["bbox/AP-floss", "bbox/AP-matte/loss", "loss/segm/AP50", "sem_seg/mIoU"]
    others = ["count/MAE", "gloss", "bbox/max_detections", "AP"]
    assert [known_mode(name) for name in losses + scores + others] == (
        ["min"] * 3 + ["max"] * 4 + [None] * 4
    )


@pytest.mark.parametrize("nothing", [float("nan"), 0.0])
def test_a_model_that_finds_nothing_yet_uses_no_patience(shapes, tmp_path, nothing):
    assert _run(0, shapes, tmp_path, [nothing] * 4 + [1], 0, "TEST.PATIENCE", 2) == "no error"
    assert saved(tmp_path, "model_best.pth")["iteration"] == 4
