"""What a run records of itself is true, and a resume gets all of it back."""

import os
import shutil
import signal
import sys

import numpy as np
import pytest
import torch
import torch.distributed as dist
from commands import Command
from detectors import (
    MetricsTrainer,
    QuietTrainer,
    rows,
    saved,
    tiny_config,
    train,
    train_with,
)
from detectron2.engine import HookBase, hooks
from ranks import error_of, run_ranks
from reference import identical

NO_PASSES = ("DATASETS.TEST", (), "TEST.PRECISE_BN.ENABLED", False)


def remember(model, args, output):
    value = output["loss_cls"].item()
    model.flag, model.vector = not model.flag, model.vector + value
    model.history.append(value)
    model.array += value * torch.rand((), generator=model.generator).item()


class RememberingTrainer(QuietTrainer):
    @classmethod
    def build_model(cls, cfg):
        model = super().build_model(cfg)
        model.flag, model.history, model.vector = False, [], torch.zeros(2)
        model.array, model.generator = np.zeros(2), torch.Generator().manual_seed(dist.get_rank())
        model.register_forward_hook(remember)
        return model


class OwnCount(HookBase):
    count = 0

    def after_step(self):
        self.count += 1 + dist.get_rank()

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def _remembered(rank, data, output, count):
    options = ("SOLVER.MAX_ITER", 3, "SOLVER.CHECKPOINT_PERIOD", 1, "SOLVER.VIRTUAL_RANKS", count)
    cfg = tiny_config(data, output, *NO_PASSES, *options)
    trainer = train_with([hook := OwnCount()], cfg, RememberingTrainer)
    m = trainer.model.module
    states = [m.flag, m.history, m.vector, m.array.tolist(), m.generator.get_state()]
    return trainer.start_iter, hook.count, states


@pytest.mark.parametrize("count", [0, 2], ids=["ddp", "virtual"])
def test_each_ranks_own_state_survives_a_resume(shapes, tmp_path, count):
    whole = run_ranks(2, _remembered, shapes, tmp_path / "a", count)
    (tmp_path / "b").mkdir()
    shutil.copy(tmp_path / "a/model_0000000.pth", tmp_path / "b")
    resumed = run_ranks(2, _remembered, shapes, tmp_path / "b", count)
    for rank, (start, steps, states) in enumerate(resumed):
        assert (start, steps) == (1, 3 + 3 * rank)
        assert identical(states, whole[rank][2])
    first, second = (states for _, _, states in resumed)
    assert first[0] is True
    assert len(first[1]) == 3
    assert not any(map(identical, first[1:], second[1:]))


def test_state_that_cannot_be_saved_is_named(shapes, tmp_path, log):
    trainer = QuietTrainer(tiny_config(shapes, tmp_path, *NO_PASSES))
    trainer.model.backbone.numbers = (n for n in range(9))
    trainer.train()
    assert log.text.count("backbone.numbers changes in training and cannot be saved") == 1


class Scored(MetricsTrainer):
    scores = (0.1, 0.7, 0.3, 0.2)

    def test(self, cfg, model):
        return {"bbox": {"AP": self.scores[min(self.iter, self.max_iter - 1)]}}


SCORED = ("TEST.EVAL_PERIOD", 1, "TEST.BEST_METRIC", "bbox/AP", "TEST.PRECISE_BN.ENABLED", False)


def test_a_resume_says_what_has_changed_in_the_data(shapes, tmp_path, log):
    data = shutil.copytree(shapes, tmp_path / "data")

    def resume(iterations):
        log.clear()
        train(tiny_config(data, tmp_path, *SCORED, "SOLVER.MAX_ITER", iterations), True, Scored)
        return [record.message for record in log.records if "have changed" in record.message]

    assert resume(1) == resume(2) == []
    xml = data / "Annotations/trainval_0000.xml"
    xml.write_text(xml.read_text().replace("<ymax>", "<ymax>0").replace("</ymax>", ".5</ymax>"))
    assert resume(3) == ["The training labels have changed since the run was saved."]
    assert saved(tmp_path, "model_best.pth")["iteration"] == 1
    (data / "ImageSets/Main/test.txt").write_text("test_0000\ntest_0001\n")
    assert "The test images and the test labels" in resume(4)[0]
    assert saved(tmp_path, "model_best.pth")["iteration"] == 3  # though 0.2 is below 0.7
    assert saved(tmp_path, "model_best_0000001.pth")["iteration"] == 1


def _killed_after_an_evaluation(argv):
    def kill(trainer):
        if trainer.iter == 2:
            os.kill(os.getpid(), signal.SIGKILL)

    cfg = tiny_config(*argv, *SCORED, "SOLVER.MAX_ITER", 4, "SOLVER.CHECKPOINT_PERIOD", 1)
    trainer = Scored(cfg)
    trainer.test = lambda cfg, model: kill(trainer) or Scored.test(trainer, cfg, model)
    trainer.train()


def test_every_evaluation_is_in_the_metrics_once_across_a_kill(shapes, tmp_path):
    def scores():
        return tuple(row["bbox/AP"] for row in rows(tmp_path) if "bbox/AP" in row)

    Command(shapes, tmp_path, entry=_killed_after_an_evaluation).finish(-signal.SIGKILL)
    assert scores() == Scored.scores[:2]
    for _ in range(2):
        train(tiny_config(shapes, tmp_path, *SCORED, "SOLVER.MAX_ITER", 4), True, Scored)
        assert scores() == Scored.scores


def _files_opened(rank, data, output):
    opened = set()

    def note(event, args):
        if event == "open" and str(args[0]).startswith(str(data)):
            opened.add(args[0])

    sys.addaudithook(note)
    trainer = QuietTrainer(tiny_config(data, output, "SOLVER.IMS_PER_BATCH", 3))
    return len(opened), trainer.data_loader.state_dict()["num_images"]


def test_one_rank_of_a_machine_reads_the_data_for_all(shapes, tmp_path):
    first, *others = run_ranks(3, _files_opened, shapes, tmp_path)
    assert first[0] >= 2 * 15
    assert others == [(0, 10)] * 2


def test_a_scripts_run_works_with_predict_and_export(shapes, tmp_path):
    train(tiny_config(shapes, tmp_path / "run", *NO_PASSES))
    image = shapes / "JPEGImages/test_0000.jpg"
    for words in (("predict", tmp_path / "run", image), ("export", tmp_path / "run")):
        command = Command(*words, "--output", tmp_path / words[0]).finish()
        assert command.last_line.startswith("Wrote")


def test_a_hook_that_sets_max_iter_gets_a_final_model(shapes, tmp_path):
    def end_now(trainer):
        trainer.max_iter = 2 if trainer.iter == 1 else trainer.max_iter

    hook = hooks.CallbackHook(after_step=end_now)
    cfg = tiny_config(shapes, tmp_path, *NO_PASSES, "SOLVER.MAX_ITER", 5)
    assert error_of(train_with, [hook], cfg) == "no error"
    assert saved(tmp_path)["iteration"] == 1
