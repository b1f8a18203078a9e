import os
import subprocess
import sys

import pytest
import torch
from detectors import FPN_OPTIONS, MASK_OPTIONS, tiny_config
from detectron2.layers import DeformConv, ROIAlignRotated
from detectron2.structures import BitMasks, Boxes, Instances
from detectron2.utils.events import EventStorage
from ranks import run_ranks
from reference import identical
from torch import nn
from torch.testing import assert_close
from torchvision.ops import RoIPool

from d2_syncbn.core.errors import InputError
from d2_syncbn.core.repeatable.table import deterministic_kernels
from d2_syncbn.modeling.build import build_model
from d2_syncbn.modeling.deterministic import check_deterministic_model


def detector(*options, device="cpu"):
    torch.manual_seed(0)
    return build_model(tiny_config("", "", *options, "MODEL.DEVICE", device))


def step(model):
    """The losses, the gradients and the names of the operators of a step with bit masks."""
    torch.manual_seed(1)
    boxes = Boxes(torch.tensor([[4.0, 6, 40, 50], [20, 10, 90, 60]]))
    batch = [
        {
            "image": torch.rand(3, 64, 96) * 255,
            "instances": Instances(
                (64, 96),
                gt_boxes=boxes,
                gt_classes=torch.tensor([0, 2]),
                gt_masks=BitMasks(torch.rand(2, 64, 96) > 0.5),
            ),
        }
        for _ in range(2)
    ]
    model.zero_grad()
    with EventStorage(), torch.autograd.profiler.profile() as profile:
        losses = model(batch)
        sum(losses.values()).backward()
    grads = {name: p.grad.cpu() for name, p in model.named_parameters() if p.grad is not None}
    names = [event.name for event in profile.function_events]
    return {name: loss.item() for name, loss in losses.items()}, grads, names


MASKS = [*MASK_OPTIONS, "DATASETS.TRAIN", ("trainval",)]
HEADS = pytest.mark.parametrize("options", [MASKS, FPN_OPTIONS + MASKS], ids=["C4", "FPN"])


@HEADS
def test_a_detector_trains_as_without_the_table(options):
    model = detector(*options)
    model.roi_heads.__class__ = type("AsOnGPUs", (type(model.roi_heads),), {})  # with ROIAlign
    losses, grads, names = step(model)
    with deterministic_kernels():
        our_losses, our_grads, our_names = step(model)
    assert our_losses == losses
    assert losses["loss_mask"] > 0
    assert_close(our_grads, grads, rtol=1e-3, atol=1e-4)
    assert our_names.count("aten::bmm") > names.count("aten::bmm")  # which our ROIAlign uses
    assert identical(step(model)[1], grads)


def _two_steps(rank, options, device):
    torch.backends.cudnn.benchmark = True
    with deterministic_kernels():
        assert torch.are_deterministic_algorithms_enabled()
        assert not torch.backends.cudnn.benchmark
        assert os.environ["CUBLAS_WORKSPACE_CONFIG"] == ":4096:8"
        model = detector(*options, device=device)
        steps = step(model)[:2], step(model)[:2]
    assert torch.backends.cudnn.benchmark
    assert not torch.are_deterministic_algorithms_enabled()
    return steps


@HEADS
def test_a_step_repeats_bit_for_bit_under_torchs_switches(device, options):
    [(first, second)] = run_ranks(1, _two_steps, options, device)
    assert identical(first, second)


def test_only_layers_that_bypass_the_dispatcher_are_refused():
    bad = {"deform": DeformConv(2, 2, 3), "rotated": ROIAlignRotated(7, 1, 0)}
    good = {"pool": RoIPool(7, 1), "cubic": nn.Upsample(scale_factor=2, mode="bicubic")}
    with pytest.raises(InputError, match=r"unset SOLVER\.DETERMINISTIC") as error:
        check_deterministic_model(nn.ModuleDict(bad | good))
    assert [name for name in bad | good if f"({name})" in str(error.value)] == list(bad)


@pytest.mark.slow
def test_run_refuses_them_too():
    code = """
import torch
from detectron2.layers import ROIAlignRotated
features = torch.ones(1, 1, 4, 4, requires_grad=True)
ROIAlignRotated((1, 1), 1, 0)(features, torch.tensor([[0.0, 2, 2, 2, 2, 0]])).backward()"""
    run = [sys.executable, "-m", "d2_syncbn", "run", "--num-ranks", "2", "--deterministic", "--"]
    result = subprocess.run([*run, sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 1
    assert "ROIAlignRotated makes atomic adds" in result.stderr
