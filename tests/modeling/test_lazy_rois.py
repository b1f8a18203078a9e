"""Our C4 head is detectron2's mathematics."""

import copy

import pytest
import torch
from detectors import tiny_config
from detectron2.modeling.roi_heads import Res5ROIHeads
from detectron2.structures import Boxes

from d2_syncbn.modeling.build import build_model
from d2_syncbn.modeling.recompute import recompute_blocks
from d2_syncbn.modeling.roi_heads import may_pool_lazily, pools_lazily, transform_lazily

CPU = torch.device("cpu")
ODD = [
    [5, 5, 5, 5],  # empty
    [40, 30, 40.01, 30.02],  # tiny
    [-50, -40, 60, 70],  # over the edge
    [400, 300, 500, 420],  # outside
    [0, 0, 176, 144],
    [90, 80, 20, 10],  # inside out
]


def head_of(shapes, tmp_path, *options):
    torch.manual_seed(0)
    return build_model(tiny_config(shapes, tmp_path, *options)).roi_heads.double()


def boxes_of(count):
    corners = 150 * torch.rand(count, 2, 2, generator=torch.Generator().manual_seed(count))
    drawn = torch.cat([corners.amin(1), corners.amax(1)], 1)
    boxes = [Boxes(torch.tensor(ODD)), Boxes(torch.empty(0, 4)), Boxes(drawn)]
    for own in boxes:
        own.tensor = own.tensor.double()
    return boxes


def features_of(head):
    torch.manual_seed(1)
    return torch.randn(3, head.res5[0].in_channels, 9, 11, dtype=torch.float64, requires_grad=True)


def step(head, transform):
    features = features_of(head)
    output = transform(head, [features], boxes_of(20))
    (output * torch.randn(output.shape, dtype=output.dtype)).sum().backward()
    gradients = [parameter.grad for parameter in head.res5.parameters()]
    return output, features.grad, gradients, list(head.res5.buffers())


@pytest.mark.parametrize("stride_in_1x1", [True, False])
@pytest.mark.parametrize("pooler", [("ROIAlignV2", 0), ("ROIAlignV2", 2), ("ROIAlign", 0)])
def test_outputs_and_gradients_are_detectron2s(shapes, tmp_path, stride_in_1x1, pooler):
    options = ["MODEL.RESNETS.STRIDE_IN_1X1", stride_in_1x1]
    options += ["MODEL.ROI_BOX_HEAD.POOLER_TYPE", pooler[0]]
    options += ["MODEL.ROI_BOX_HEAD.POOLER_SAMPLING_RATIO", pooler[1]]
    head = head_of(shapes, tmp_path, *options)
    assert pools_lazily(head, features_of(head), boxes_of(20))
    expected = step(copy.deepcopy(head), Res5ROIHeads._shared_roi_transform)
    found = step(head, type(head)._shared_roi_transform)
    torch.testing.assert_close(found, expected, rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("boxes", [boxes_of(150), [boxes_of(1)[1]] * 3])
@torch.no_grad()
def test_inference_is_detectron2s(shapes, tmp_path, boxes):
    head = head_of(shapes, tmp_path).eval()
    features = [features_of(head)]
    expected = Res5ROIHeads._shared_roi_transform(head, features, boxes)
    found = transform_lazily(head, features[0], boxes)
    torch.testing.assert_close(found, expected, rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("part", ["pooler", "res5", "res5.0", "res5.0.conv1"])
def test_a_hook_sees_what_it_would_in_detectron2(shapes, tmp_path, part):
    head = head_of(shapes, tmp_path)
    seen = []
    head.get_submodule(part).register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    head._shared_roi_transform([features_of(head)], boxes_of(20))
    assert [type(value) for value in seen] == [list if part == "pooler" else torch.Tensor]


@pytest.mark.parametrize("part", ["", "pooler", "res5.0", "res5.0.shortcut"])
def test_a_subclass_runs_detectron2s_path(shapes, tmp_path, part):
    head = head_of(shapes, tmp_path)
    module = head.get_submodule(part)
    module.__class__ = type("Users", (type(module),), {})
    assert not may_pool_lazily(head, CPU)


@pytest.mark.parametrize(
    "side, count, is_lazy", [(8, 2, False), (8, 20, True), (50, 20, False), (50, 200, True)]
)
@torch.no_grad()
def test_few_rois_for_their_map_run_detectron2s_path(shapes, tmp_path, side, count, is_lazy):
    features = torch.empty(3, 1, side, side)
    assert pools_lazily(head_of(shapes, tmp_path), features, boxes_of(count)) == is_lazy


@pytest.mark.parametrize("per_image, is_lazy", [(4, False), (16, True)])
@pytest.mark.parametrize("count", [2, 200])
def test_with_gradients_the_config_alone_chooses(shapes, tmp_path, per_image, is_lazy, count):
    head = head_of(shapes, tmp_path, "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE", per_image)
    assert pools_lazily(head, features_of(head), boxes_of(count)) == is_lazy


def test_a_gpu_runs_detectron2s_path(shapes, tmp_path):
    assert not may_pool_lazily(head_of(shapes, tmp_path), torch.device("cuda"))


@pytest.mark.parametrize("recompute", [False, True])
def test_gradients_have_their_parameters_strides_as_ddp_expects(shapes, tmp_path, recompute):
    head = head_of(shapes, tmp_path).float()
    if recompute:
        recompute_blocks(head)
    features = features_of(head).detach().float()
    output = head._shared_roi_transform([features], [Boxes(b.tensor) for b in boxes_of(30)])
    output.mean((2, 3)).square().sum().backward()
    named = head.res5.named_parameters()
    assert [name for name, p in named if p.grad.stride() != p.stride()] == []
