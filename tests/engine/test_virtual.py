"""SOLVER.VIRTUAL_RANKS: the result does not depend on the number of GPUs."""

import random
import shutil
import sys
from pathlib import Path

import pytest
import torch
from commands import train_command
from detectors import (
    FPN_OPTIONS,
    MASK_OPTIONS,
    RETINANET_OPTIONS,
    QuietTrainer,
    losses,
    needs_fsdp,
    rows,
    saved,
    tiny_config,
    train,
    train_with,
)
from detectron2.engine import CallbackHook, HookBase
from ranks import error_of, run_ranks
from reference import identical
from torch.testing import assert_close

from d2_syncbn import build_train_loader, launch
from d2_syncbn.engine.saving.checkpoint import fingerprint

STEPS = ("SOLVER.MAX_ITER", 3, "SOLVER.CHECKPOINT_PERIOD", 2, "SOLVER.WARMUP_ITERS", 1)
FOUR = (*STEPS, "SOLVER.VIRTUAL_RANKS", 4)
HABITS = ("MODEL.META_ARCHITECTURE", "HabitualRCNN", "MODEL.PROPOSAL_GENERATOR.NAME", "CountingRPN")
IMPORT = ("--import", Path(__file__).with_name("habits.py"), "--resume")


def run(gpus, data, output, *overrides):
    """Each step's loss, the detections, and the last checkpoint."""
    train_command(data, output, *overrides, flags=IMPORT, ranks=gpus).finish(timeout=300)
    detections = {path.name: path.read_text() for path in output.glob("inference/*/*.txt")}
    return rows(output, "steps.jsonl"), detections, saved(output)


def resume(gpus, data, source, target, *overrides):
    target.mkdir()
    shutil.copy(source / "model_0000001.pth", target)
    return run(gpus, data, target, *overrides)[1:]


def test_a_projects_habits_give_the_bits_of_plain_ddp(shapes, tmp_path):
    options = (*STEPS, *HABITS, "TEST.PRECISE_BN.ENABLED", False)
    plain = run(2, shapes, tmp_path / "plain", *options)
    assert identical(run(1, shapes, tmp_path / "1", *options, "SOLVER.VIRTUAL_RANKS", 2), plain)
    assert any(plain[1].values())
    assert run(1, shapes, tmp_path / "alone", *options)[0] != plain[0]


def test_weights_that_differ_between_ranks_are_resumed_and_rank_0s_are_scored(shapes, tmp_path):
    options = (*STEPS, *HABITS[:2], "SOLVER.VIRTUAL_RANKS", 2)
    whole = run(1, shapes, tmp_path, *options)
    assert "roi_heads.box_predictor.cls_score.bias" in whole[2]["trainer"]["d2_syncbn"]["ranks"][1]
    assert identical(resume(2, shapes, tmp_path, tmp_path / "moved", *options), whole[1:])
    options += ("MODEL.WEIGHTS", tmp_path / "model_final.pth")
    flags = (*IMPORT, "--eval-only")
    train_command(shapes, tmp_path / "scored", *options, flags=flags, ranks=1).finish()
    files = tmp_path.glob("scored/inference/*/*.txt")
    assert {path.name: path.read_text() for path in files} == whole[1]


def test_a_parameter_that_one_rank_uses_and_recomputing_change_nothing(shapes, tmp_path):
    options = (*FOUR, "MODEL.META_ARCHITECTURE", "ChoosyRCNN", "DATALOADER.NUM_WORKERS", 2)
    output = train_command(shapes, tmp_path / "1", *options, flags=IMPORT, ranks=1).finish().output
    expected = saved(tmp_path / "1")
    assert identical(
        run(3, shapes, tmp_path / "3", *options, "SOLVER.RECOMPUTE", True)[2], expected
    )
    assert f"final.pth, with the fingerprint {fingerprint(expected['model'])}" in output
    assert "find_unused_parameters" not in output


PAIRS = ("MODEL.SYNC_BN.GROUP", "Contiguous", "MODEL.SYNC_BN.GROUP_SIZE", 2)
MASK = (*FPN_OPTIONS, *MASK_OPTIONS, *PAIRS, "MODEL.RESNETS.NORM", "naiveSyncBN_N")
MASK += ("MODEL.FPN.NORM", "BN", "MODEL.ROI_MASK_HEAD.NORM", "SyncBN")
MASK += ("MODEL.ROI_MASK_HEAD.NUM_CONV", 1, "TEST.PRECISE_BN.NUM_ITER", -1)
CLIP = ("SOLVER.CLIP_GRADIENTS.ENABLED", True, "SOLVER.CLIP_GRADIENTS.CLIP_TYPE", "norm")
RETINANET = (
    *RETINANET_OPTIONS,
    "MODEL.RESNETS.NORM",
    "BN",
    "MODEL.RETINANET.NORM",
    "SyncBN",
    *CLIP,
)
RETINANET += ("TEST.PRECISE_BN.ENABLED", False, "TEST.EVAL_PERIOD", 2)
RETINANET += ("MODEL.RETINANET.SCORE_THRESH_TEST", 0.0, "TEST.DETECTIONS_PER_IMAGE", 5)
AMP = ("SOLVER.AMP.ENABLED", True, "SOLVER.AMP.DTYPE", "float16", "DATALOADER.NUM_WORKERS", 1)
GPU = ("SOLVER.DETERMINISTIC", True, "SOLVER.BASE_LR", 0.002, "MODEL.DEVICE")


def _train(rank, data, output, *overrides):
    if "cuda" not in overrides:
        torch.set_num_threads(2 if output.name == "resumed" else 1)  # the trainer must not keep it
    train(tiny_config(data, output, *overrides), resume=True)


@pytest.mark.parametrize(
    "options", [MASK, RETINANET, RETINANET + AMP], ids=["mask-fpn", "retinanet", "amp"]
)
@pytest.mark.slow
def test_other_models_resume_exactly(shapes, tmp_path, device, options):
    options = (*FOUR, *options, *GPU, device)

    def train_in(folder):
        run_ranks(4, _train, shapes, folder, *options, device=device)
        return saved(folder)

    expected = train_in(tmp_path)
    (tmp_path / "resumed").mkdir()
    shutil.copy(tmp_path / "model_0000001.pth", tmp_path / "resumed")
    assert identical(train_in(tmp_path / "resumed"), expected)


class DoubleTrainer(QuietTrainer):
    @classmethod
    def build_model(cls, cfg):
        model = super().build_model(cfg).double()
        # detectron2 keeps boxes in float32, and its box losses want one type.
        for name, layer in model.named_modules():
            if name.endswith(("anchor_deltas", "bbox_pred", "objectness_logits")):
                layer.register_forward_hook(lambda _, args, output: output.float())
        return model


def _in_float64(rank, data, output, *overrides):
    options = (*STEPS, "DATASETS.TEST", (), *overrides)
    return losses(train(tiny_config(data, output, *options), False, DoubleTrainer))


@pytest.mark.parametrize("options", [(), PAIRS], ids=["world", "pairs"])
def test_virtual_ranks_compute_what_real_ranks_do(shapes, tmp_path, options):
    real = run_ranks(4, _in_float64, shapes, tmp_path / "real", *options)[0]
    options += ("SOLVER.VIRTUAL_RANKS", 4)
    virtual = run_ranks(4, _in_float64, shapes, tmp_path / "virtual", *options)[0]
    assert virtual == pytest.approx(real, rel=1e-9)
    expected, actual = (saved(tmp_path / name)["model"] for name in ("real", "virtual"))
    assert actual["backbone.stem.conv1.weight"].dtype == torch.float64
    assert_close(actual, expected, atol=1e-9, rtol=1e-9)


class Overflow(HookBase):
    """Makes the gradients of rank 1 infinite in step 1, as a float16 overflow does."""

    def before_train(self):
        self.weights, self.scales = [], []
        head = getattr(self.trainer.model, "module", self.trainer.model).roi_heads.box_predictor
        head.cls_score.register_forward_hook(self.watch)

    def watch(self, module, args, output):
        if (self.trainer.iter, torch.distributed.get_rank()) == (1, 1):
            output.register_hook(lambda gradient: gradient * torch.inf)

    def after_step(self):
        self.weights.append(list(self.trainer.model.parameters())[-1].detach().cpu().clone())
        self.scales.append(self.trainer._trainer.grad_scaler.get_scale())


def _overflowing(rank, data, output, *overrides):
    options = (*STEPS, *AMP[:4], "DATASETS.TEST", (), "TEST.PRECISE_BN.ENABLED", False)
    trainer, hook = QuietTrainer(tiny_config(data, output, *options, *overrides)), Overflow()
    scaler = trainer._trainer.grad_scaler
    scaler.load_state_dict({**scaler.state_dict(), "scale": 4.0})
    trainer.register_hooks([hook])
    trainer.train()
    return hook.weights, hook.scales


@pytest.mark.parametrize("count", [0, 2], ids=["ddp", "virtual"])
def test_an_overflow_on_one_rank_skips_the_step_on_all(shapes, tmp_path, device, count):
    options = ("SOLVER.VIRTUAL_RANKS", count, "MODEL.DEVICE", device)
    first, second = run_ranks(2, _overflowing, shapes, tmp_path, *options, device=device)
    weights, scales = first
    assert identical(first, second)
    assert scales == [4.0, 2.0, 2.0]
    assert identical(weights[0], weights[1])
    assert not identical(weights[1], weights[2])


def _thawing(rank, data, output):
    class Trainer(QuietTrainer):
        @classmethod
        def build_optimizer(cls, cfg, model):
            return torch.optim.SGD(model.parameters(), 0.01)

        @classmethod
        def build_model(cls, cfg):
            model = super().build_model(cfg)
            model.backbone.stem.requires_grad_(False)
            return model

    thaw = CallbackHook(after_step=lambda trainer: trainer.model.requires_grad_(True))
    options = (*STEPS, "SOLVER.VIRTUAL_RANKS", 2, "DATASETS.TEST", ())
    trainer = train_with([thaw], tiny_config(data, output, *options), Trainer)
    return trainer.model.module.backbone.stem.conv1.weight.grad


def test_a_layer_that_starts_to_train_later_is_averaged(shapes, tmp_path):
    first, second = run_ranks(2, _thawing, shapes, tmp_path)
    assert identical(first, second)
    assert first.any()


@needs_fsdp
@pytest.mark.slow
def test_fsdp_on_ranks_that_share_a_device(shapes, tmp_path, device):
    options = ("SOLVER.VIRTUAL_RANKS", 3, "SOLVER.IMS_PER_BATCH", 3, "MODEL.DEVICE", device)
    options += ("SOLVER.WARMUP_ITERS", 0, "DATASETS.TEST", (), "SOLVER.PARALLEL")
    sharded, whole = (run(1, shapes, tmp_path / m, *options, m)[0] for m in ("FSDP", "DDP"))
    expected = [row["total_loss"] for row in whole]
    assert [row["total_loss"] for row in sharded] == pytest.approx(expected, rel=1e-4)


def test_groups_that_depend_on_the_machines_are_refused(shapes, tmp_path):
    options = ("SOLVER.VIRTUAL_RANKS", 1, "MODEL.SYNC_BN.GROUP", "Node")
    assert "Use 'Contiguous'" in error_of(train, tiny_config(shapes, tmp_path, *options))


AUGMENTATION_GENERATOR = random.Random(0)


class _Jitter:
    def __call__(self, record):
        return record, getattr(sys.modules[__name__], "AUGMENTATION_GENERATOR").random()  # noqa: B009


def _jittered(path):
    loader = build_train_loader(
        list(range(8)),
        mapper=_Jitter(),
        total_batch_size=2,
        num_workers=2,
        seed=0,
        aspect_ratio_grouping=False,
    )
    batches = [next(loader) for _ in range(4)]
    Path(f"{path}{torch.distributed.get_rank()}").write_text(repr(batches))


def test_a_modules_own_generator_draws_alike_when_ranks_share_a_device(tmp_path):
    for devices in (1, 2):
        path = str(tmp_path / f"on_{devices}_")
        launch(_jittered, devices, args=(path,), device="cpu", num_ranks=2)
    assert (tmp_path / "on_1_1").read_text() == (tmp_path / "on_2_1").read_text()
