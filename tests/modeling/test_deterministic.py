import copy
import os

import pytest
import torch
from detectors import FPN_OPTIONS, MASK_OPTIONS, tiny_config
from detectron2.layers import DeformConv, ROIAlign
from detectron2.structures import BitMasks, Boxes, Instances
from detectron2.utils.events import EventStorage
from ranks import run_ranks
from reference import identical
from torch import nn
from torch.testing import assert_close

from d2_syncbn.core.errors import InputError
from d2_syncbn.modeling.build import build_model
from d2_syncbn.modeling.deterministic import deterministic_kernels, make_deterministic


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
def test_a_copy_of_a_converted_detector_trains_as_the_stock_one(options):
    stock, converted = detector(*options), detector(*options)
    make_deterministic(converted)
    make_deterministic(converted)
    converted = copy.deepcopy(converted)
    assert identical(converted.state_dict(), stock.state_dict())
    (losses, grads, names), (our_losses, our_grads, our_names) = step(stock), step(converted)
    assert our_losses == losses and losses["loss_mask"] > 0
    assert_close(our_grads, grads, rtol=1e-3, atol=1e-4)
    backward = "torchvision::_roi_align_backward"
    assert backward in names and backward not in our_names
    # Every pooler and both images' mask crops bypass torchvision's Python function.
    poolers = sum(isinstance(module, ROIAlign) for module in converted.modules())
    assert our_names.count("_RoIAlign") == poolers + 2


def _two_steps(rank, options, device):
    torch.backends.cudnn.benchmark = True
    with deterministic_kernels():
        assert torch.are_deterministic_algorithms_enabled() and not torch.backends.cudnn.benchmark
        assert os.environ["CUBLAS_WORKSPACE_CONFIG"] == ":4096:8"
        model = detector(*options, device=device)
        make_deterministic(model)
        steps = step(model)[:2], step(model)[:2]
    assert torch.backends.cudnn.benchmark and not torch.are_deterministic_algorithms_enabled()
    return steps


@HEADS
def test_a_step_repeats_bit_for_bit_under_torchs_switches(device, options):
    [(first, second)] = run_ranks(1, _two_steps, options, device)
    assert identical(first, second)


@pytest.mark.parametrize(
    "options, named",
    [
        (["MODEL.ROI_BOX_HEAD.POOLER_TYPE", "ROIPool"], "RoIPool (roi_heads.pooler.level_"),
        (["MODEL.ROI_BOX_HEAD.POOLER_TYPE", "ROIAlignRotated"], "ROIAlignRotated (roi_heads."),
        (
            [*FPN_OPTIONS, "MODEL.META_ARCHITECTURE", "SemanticSegmentor"],
            "SemSegFPNHead (sem_seg_head)",
        ),
    ],
)
def test_a_detector_without_a_repeatable_form_is_refused(options, named):
    with pytest.raises(InputError, match=r"unset SOLVER\.DETERMINISTIC") as error:
        make_deterministic(detector(*options))
    assert named in str(error.value)


def test_every_offending_layer_is_named_and_no_other():
    bad = {
        "deform": DeformConv(2, 2, 3),
        "pyramid": nn.AdaptiveAvgPool2d((1, 3)),
        "cubic": nn.Upsample(scale_factor=2, mode="bicubic"),
        "mirrored": nn.Conv2d(1, 1, 3, padding=1, padding_mode="reflect"),
        "unpool": nn.MaxUnpool2d(2),
    }
    good = {
        "squeeze": nn.AdaptiveAvgPool2d((1, 1)),
        "enlarge": nn.Upsample(scale_factor=2, mode="bilinear"),
        "plain": nn.Conv2d(1, 1, 3),
    }
    with pytest.raises(InputError) as error:
        make_deterministic(nn.ModuleDict(bad | good))
    assert [name for name in bad | good if f"({name})" in str(error.value)] == list(bad)
