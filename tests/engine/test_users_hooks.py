"""Hooks that users write resume exactly, wherever they stand in the order."""

import collections
import shutil

import numpy as np
import pytest
import torch
from detectors import RETINANET_OPTIONS, QuietTrainer, saved, tiny_config
from detectron2.engine import EvalHook, HookBase
from ranks import error_of, run_ranks
from reference import identical


class Stateful(HookBase):
    """Counts its steps, reads the loss, and keeps objects that are not tensors."""

    def __init__(self, step=1):
        self.step = step
        self.state = {"count": np.float64(0), "losses": collections.deque(maxlen=3)}

    def after_step(self):
        self.state["count"] += self.step
        self.state["losses"].append(self.trainer.storage.latest()["total_loss"])

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Decay(HookBase):
    """Changes the optimizer's options, after the scheduler has."""

    def after_step(self):
        for group in self.trainer.optimizer.param_groups:
            group["momentum"] *= 0.9
            group["lr"] *= 0.5


class FailingTrainer(QuietTrainer):
    fail_at = None

    def test(self, cfg, model):
        assert self.iter != self.fail_at, "stopped in the evaluation"


def run(data, output, *overrides, fail_at=None, late=False, starts_at=0):
    trainer = FailingTrainer(tiny_config(data, output, "SOLVER.MAX_ITER", 4, *overrides))
    trainer.fail_at, mine = fail_at, [Stateful(), Stateful(10), Decay()]
    trainer.register_hooks([] if late else mine)
    trainer.resume_or_load()
    assert trainer.start_iter == starts_at  # starting over would give the same result too
    trainer.register_hooks(mine if late else [])
    trainer.train()
    return [hook.state for hook in mine[:2]]


@pytest.mark.parametrize("late", [False, True], ids=["registered-first", "registered-after-resume"])
def test_a_resume_from_a_periodic_checkpoint(shapes, tmp_path, late):
    options = ("SOLVER.CHECKPOINT_PERIOD", 2)
    expected = run(shapes, tmp_path / "a", *options)
    (tmp_path / "b").mkdir()
    shutil.copy(tmp_path / "a/model_0000001.pth", tmp_path / "b")
    states = run(shapes, tmp_path / "b", *options, late=late, starts_at=2)
    assert states == expected
    assert [state["count"] for state in states] == [4, 40]
    assert type(states[0]["count"]) is np.float64
    assert identical(saved(tmp_path / "a")["model"], saved(tmp_path / "b")["model"])


@pytest.mark.parametrize("period", [2, 9])
def test_a_resume_from_an_evaluation(shapes, tmp_path, period):
    options = ("SOLVER.CHECKPOINT_PERIOD", period, "TEST.EVAL_PERIOD", 2)
    expected = run(shapes, tmp_path / "a", *options)
    assert "stopped in" in error_of(run, shapes, tmp_path / "b", *options, fail_at=1)
    assert run(shapes, tmp_path / "b", *options, starts_at=1) == expected
    assert identical(saved(tmp_path / "a")["model"], saved(tmp_path / "b")["model"])


class SaveOnRankZero(HookBase):
    """As detectron2's BestCheckpointer does."""

    def after_step(self):
        if self.trainer.iter == 1:
            self.trainer.checkpointer.save("model_best", note="mine")


def _saving_directly(rank, data, output):
    options = (*RETINANET_OPTIONS, "DATASETS.TEST", (), "SOLVER.MAX_ITER", 4)
    trainer, counter = QuietTrainer(tiny_config(data, output, *options)), Stateful()
    trainer.register_hooks([SaveOnRankZero() if rank == 0 else None, counter])
    trainer.resume_or_load()
    trainer.train()
    return trainer.start_iter, counter.state["count"], float(trainer.model.module.loss_normalizer)


def test_a_checkpoint_that_one_rank_saves_directly_resumes_exactly(shapes, tmp_path):
    first = run_ranks(2, _saving_directly, shapes, tmp_path / "a")
    (tmp_path / "b").mkdir()
    shutil.copy(tmp_path / "a/model_best.pth", tmp_path / "b")
    second = run_ranks(2, _saving_directly, shapes, tmp_path / "b")
    normalizers = [normalizer for _, _, normalizer in first]
    assert normalizers[0] != normalizers[1]
    assert second == [(2, 4, normalizer) for normalizer in normalizers]
    assert identical(saved(tmp_path / "a")["model"], saved(tmp_path / "b")["model"])
    assert saved(tmp_path / "a", "model_best.pth")["note"] == "mine"


class SaveOtherWeights(HookBase):
    """As a hook that swaps in averaged weights does."""

    def after_step(self):
        if self.trainer.iter == 2:
            bias = self.trainer.model.roi_heads.box_predictor.cls_score.bias.data
            trained = bias.clone()
            bias.fill_(7)
            self.trainer.checkpointer.save("model_average")
            bias.copy_(trained)


def test_other_weights_that_a_hook_saved_are_kept_and_a_resume_has_the_runs_own(shapes, tmp_path):
    options = ("SOLVER.MAX_ITER", 4, "SOLVER.CHECKPOINT_PERIOD", 2, "TEST.EVAL_PERIOD", 4)

    class Stop(HookBase):
        def before_step(self):
            assert self.trainer.iter < 3

    options += ("TEST.PRECISE_BN.ENABLED", False)
    trainer = QuietTrainer(tiny_config(shapes, tmp_path, *options))
    trainer.register_hooks([SaveOtherWeights(), Stop()])
    assert "AssertionError" in error_of(trainer.train)
    bias = saved(tmp_path, "model_average.pth")["model"]["roi_heads.box_predictor.cls_score.bias"]
    assert torch.all(bias == 7)
    assert (tmp_path / "last_checkpoint").read_text() == "model_average.pth"
    trainer = QuietTrainer(tiny_config(shapes, tmp_path, *options))
    trainer.resume_or_load()
    assert trainer.start_iter == 3
    assert trainer.model.roi_heads.box_predictor.cls_score.bias.max() < 1


class AverageAtTheEnd(HookBase):
    def after_train(self):
        self.trainer.model.roi_heads.box_predictor.cls_score.bias.data.fill_(7)
        self.trainer.checkpointer.save("model_average")


class CountingTrainer(QuietTrainer):
    """Its model counts steps in two kinds of tensor that a state dict leaves out."""

    @classmethod
    def build_model(cls, cfg):
        model = super().build_model(cfg)
        model.steps = torch.zeros(())
        model.register_buffer("history", torch.zeros(2), persistent=False)
        model.register_forward_hook(cls.count)
        return model

    @staticmethod
    def count(model, args, output):
        model.steps += torch.is_grad_enabled()
        model.history += torch.is_grad_enabled()


def test_an_extended_run_goes_on_from_its_own_weights_and_state(shapes, tmp_path):
    for iterations in (2, 3):
        cfg = tiny_config(shapes, tmp_path, "DATASETS.TEST", (), "SOLVER.MAX_ITER", iterations)
        trainer = CountingTrainer(cfg)
        trainer.register_hooks([AverageAtTheEnd()])
        trainer.resume_or_load()
        trainer.train()
    assert trainer.model.steps == 3
    assert trainer.model.history.tolist() == [3, 3]
    assert saved(tmp_path)["model"]["roi_heads.box_predictor.cls_score.bias"].max() < 1


def _evaluates_on_rank_0(rank, data, output):
    trainer, seen = FailingTrainer(tiny_config(data, output, "SOLVER.MAX_ITER", 3)), []

    class Peek(EvalHook):
        def _do_eval(self):
            seen.append(self.trainer.iter)

    trainer.register_hooks([Peek(2, None)] if rank == 0 else [])
    trainer.train()
    return seen


def test_an_evaluation_hook_on_rank_0_alone(shapes, tmp_path):
    assert run_ranks(2, _evaluates_on_rank_0, shapes, tmp_path, timeout=30) == [[1, 3], []]
