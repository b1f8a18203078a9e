"""SOLVER.VIRTUAL_RANKS: the result does not depend on the number of processes."""

import shutil

import pytest
import torch
from detectors import (
    FPN_OPTIONS,
    MASK_OPTIONS,
    RETINANET_OPTIONS,
    QuietTrainer,
    losses,
    saved,
    tiny_config,
    train,
)
from detectron2.engine import HookBase
from ranks import error_of, run_ranks
from reference import identical
from torch.testing import assert_close

from d2_syncbn.engine.saving.checkpoint import fingerprint

STEPS = ("SOLVER.MAX_ITER", 3, "SOLVER.CHECKPOINT_PERIOD", 2, "SOLVER.WARMUP_ITERS", 1)
FOUR = (*STEPS, "SOLVER.VIRTUAL_RANKS", 4)
THREADS = ("SOLVER.VIRTUAL_RANKS_AS", "threads")
R50 = ("MODEL.BACKBONE.NAME", "build_resnet_backbone", "SOLVER.BASE_LR", 0.002)  # but narrow


def _run(rank, data, output, *overrides):
    if "cuda" not in overrides:  # a simulated GPU's rounding would follow this too
        torch.set_num_threads(2 - rank % 2)  # the trainer must not keep what it finds
    trainer = train(tiny_config(data, output, *overrides), resume=True)
    logged = [name for name in trainer.storage.histories() if "time" not in name]
    detections = {path.name: path.read_text() for path in output.glob("inference/*/*.txt")}
    return {name: repr(losses(trainer, name)) for name in logged}, detections


def run(processes, data, output, *overrides):
    """All that is logged, the detections, and the last checkpoint."""
    device = "cuda" if "cuda" in overrides else "cpu"
    return *run_ranks(processes, _run, data, output, *overrides, device=device)[0], saved(output)


def resume(processes, data, source, target, *overrides):
    target.mkdir()
    shutil.copy(source / "model_0000001.pth", target)
    return run(processes, data, target, *overrides)[1:]


@pytest.fixture(scope="module")
def alone(shapes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    return folder, run(1, shapes, folder, *FOUR, *R50)


@pytest.mark.parametrize("processes", [2, 3, 4])
def test_r50_c4_has_the_same_bits_on_any_number_of_processes(shapes, tmp_path, alone, processes):
    result = run(processes, shapes, tmp_path, *FOUR, *R50)
    assert identical(result, alone[1]) and "bbox/AP" in result[0] and any(result[1].values())
    if processes == 4:
        assert identical(resume(3, shapes, tmp_path, tmp_path / "moved", *FOUR, *R50), alone[1][1:])


def test_control_another_number_of_virtual_ranks_differs(shapes, tmp_path, alone):
    other = run(1, shapes, tmp_path, *STEPS, *R50, "SOLVER.VIRTUAL_RANKS", 2)
    assert other[0]["total_loss"] != alone[1][0]["total_loss"]
    assert fingerprint(other[2]["model"]) != fingerprint(alone[1][2]["model"])


def test_recomputing_changes_no_bit_and_the_fingerprint_is_logged(shapes, tmp_path, alone, log):
    trainer = train(tiny_config(shapes, tmp_path, *FOUR, *R50, "SOLVER.RECOMPUTE", True))
    assert identical(saved(tmp_path), alone[1][2]) and "Recomputed" in repr(trainer.model)
    assert f"final.pth, with the fingerprint {fingerprint(alone[1][2]['model'])}" in log.text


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


@pytest.mark.parametrize(
    "options", [MASK, RETINANET, RETINANET + AMP], ids=["mask-fpn", "retinanet", "amp"]
)
@pytest.mark.slow
def test_other_models_and_an_elastic_resume(shapes, tmp_path, device, options):
    options = (*FOUR, *options, *GPU, device)
    expected = run(1, shapes, tmp_path / "1", *options)
    assert identical(run(3, shapes, tmp_path / "3", *options), expected)
    assert identical(run(4, shapes, tmp_path / "4", *options), expected)  # under torch's DDP
    assert identical(resume(2, shapes, tmp_path / "3", tmp_path / "2", *options), expected[1:])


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
    options += ("SOLVER.VIRTUAL_RANKS", 4, *THREADS)
    virtual = run_ranks(1, _in_float64, shapes, tmp_path / "virtual", *options)[0]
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


@pytest.mark.parametrize("count", [0, 4], ids=["ddp", "virtual"])
def test_an_overflow_on_one_rank_skips_the_step_on_all(shapes, tmp_path, device, count):
    options = ("SOLVER.VIRTUAL_RANKS", count, "MODEL.DEVICE", device, *THREADS)
    first, second = run_ranks(2, _overflowing, shapes, tmp_path, *options, device=device)
    weights, scales = first
    assert identical(first, second) and scales == [4.0, 2.0, 2.0]
    assert identical(weights[0], weights[1]) and not identical(weights[1], weights[2])


def _refusals(rank, data, output, cases):
    return [error_of(train, tiny_config(data, output, *FOUR, *case)) for case in cases]


def test_what_cannot_work_is_refused(shapes, tmp_path):
    cases = {
        ("SOLVER.VIRTUAL_RANKS", 1): "the job has 2 processes",
        ("SOLVER.VIRTUAL_RANKS", 3): "such as 3 or 6",
        ("SOLVER.PARALLEL", "FSDP", *THREADS): "do not work with FSDP",
        ("MODEL.SYNC_BN.GROUP", "Node"): "Use 'Contiguous'",
        ("TEST.PRECISE_BN.NAME", "PreciseBN"): "Use DistributedPreciseBN",
    }
    for errors in run_ranks(2, _refusals, shapes, tmp_path, list(cases)):
        for error, cause in zip(errors, cases.values()):
            assert "InputError: " in error and cause in error
