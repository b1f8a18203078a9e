"""A checkpoint holds the model as it was at the checkpointer's place, as under DefaultTrainer."""

import shutil

import pytest
import torch
from detectors import (
    FailAt,
    QuietTrainer,
    StockTrainer,
    saved,
    tiny_config,
    train_with,
)
from detectron2.engine import HookBase, hooks
from detectron2.utils import comm
from ranks import error_of, run_ranks
from reference import bn_layers, identical, statistics

from d2_syncbn import build_train_loader

BOTH = pytest.mark.parametrize("trainer_class", [StockTrainer, QuietTrainer])
PERIODS = ("SOLVER.MAX_ITER", 4, "SOLVER.CHECKPOINT_PERIOD", 2, "TEST.EVAL_PERIOD", 2)


class UsersValidationLoss(HookBase):
    """The common one. It runs in training mode under no_grad, and so moves the statistics."""

    def __init__(self, cfg, batches=1, then=lambda: None):
        self.batches, self.then = [next(build_train_loader(cfg))] * batches, then

    def after_step(self):
        self.found = {k: v.clone() for k, v in self.trainer.model.state_dict().items()}
        with torch.no_grad():
            for batch in self.batches:
                self.trainer.model(batch)
        self.then()


@BOTH
def test_a_later_hooks_data_is_not_in_the_checkpoint(shapes, tmp_path, trainer_class):
    cfg = tiny_config(shapes, tmp_path, "DATASETS.TEST", ())
    trainer = train_with([hook := UsersValidationLoss(cfg)], cfg, trainer_class)
    assert identical(dict(saved(tmp_path)["model"]), hook.found)
    assert not identical(dict(trainer.model.state_dict()), hook.found)


def test_a_resume_has_what_the_later_hook_changed(shapes, tmp_path):
    options = (*PERIODS, "DATASETS.TEST", (), "TEST.PRECISE_BN.ENABLED", False)
    (tmp_path / "b").mkdir()
    for name in "ab":
        cfg = tiny_config(shapes, tmp_path / name, *options)
        trainer = train_with([UsersValidationLoss(cfg)], cfg)
        shutil.copy(tmp_path / "a/model_0000001.pth", tmp_path / "b")
    assert trainer.start_iter == 2
    assert identical(saved(tmp_path / "a"), saved(tmp_path / "b"))


@BOTH
def test_a_later_hook_that_raises_loses_no_checkpoint(shapes, tmp_path, trainer_class):
    cfg = tiny_config(shapes, tmp_path, *PERIODS, "TEST.BEST_METRIC", "bbox/AP")
    trainer = trainer_class(cfg)
    if trainer_class is StockTrainer:
        trainer.register_hooks([hooks.BestCheckpointer(2, trainer.checkpointer, "bbox/AP")])
    trainer.register_hooks([FailAt(1)])
    assert "failed on purpose" in error_of(trainer.train)
    periodic, best = (saved(tmp_path, f"model_{name}.pth") for name in ("0000001", "best"))
    assert periodic["iteration"] == 1
    assert identical(periodic["model"], best["model"])


class Shrink(HookBase):
    """Has state, and changes the model after the checkpointer."""

    steps = 0

    def after_step(self):
        self.steps += 1
        self.trainer.model.roi_heads.box_predictor.cls_score.weight.data *= 1 - 0.1 / self.steps

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


def test_a_file_from_among_the_hooks_is_not_resumed_from(shapes, tmp_path):
    a, b = (tiny_config(shapes, tmp_path / n, *PERIODS, "DATASETS.TEST", ()) for n in "ab")
    train_with([Shrink()], a)
    assert "on purpose" in error_of(train_with, [FailAt(1), Shrink()], b)
    assert train_with([shrink := Shrink()], b).start_iter == 1
    assert shrink.steps == 4
    assert identical(saved(tmp_path / "a")["model"], saved(tmp_path / "b")["model"])


def _unequal_shares(rank, data, output, synchronises):
    cfg = tiny_config(data, output, "DATASETS.TEST", ())
    hook = UsersValidationLoss(cfg, 1 + rank, comm.synchronize if synchronises else lambda: None)
    return error_of(train_with, [hook], cfg)


def test_ranks_that_part_in_a_hook_are_told_where_they_are(shapes, tmp_path):
    for error in run_ranks(2, _unequal_shares, shapes, tmp_path, False, timeout=60):
        assert "rank 0 is in the end of an iteration's hooks" in error
        assert "equally many" in error
        assert "'backbone.stem.conv1.norm', in the hook UsersValidationLoss" in error


def _unequal_then_a_barrier(rank, data, output):
    error = _unequal_shares(rank, data, output, True)
    if rank == 1:
        comm.synchronize()  # a launcher would now end rank 0
    assert rank == 0 or "rank 0 is in another collective, in the hook UsersValidationLoss" in error
    if rank == 1:
        raise SystemExit(error)


def test_so_are_ranks_of_which_one_waits_in_the_hooks_own_collective(shapes, tmp_path):
    with pytest.raises(AssertionError, match="SystemExit: RuntimeError: Ranks wait at different"):
        run_ranks(2, _unequal_then_a_barrier, shapes, tmp_path, timeout=60)


def test_layers_in_eval_mode_stay_so(shapes, tmp_path):
    trainer = QuietTrainer(tiny_config(shapes, tmp_path, "TEST.EVAL_PERIOD", 1))
    before, heads = statistics(trainer.model.backbone.eval()), statistics(trainer.model.roi_heads)
    trainer.train()
    assert identical(statistics(trainer.model.backbone), before)
    assert not any(layer.training for layer in bn_layers(trainer.model.backbone).values())
    assert not identical(statistics(trainer.model.roi_heads), heads)
