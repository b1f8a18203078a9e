"""Our ROIAlign against torchvision's kernels on the CPU. These tests need no detectron2."""

from contextlib import nullcontext

import pytest
import torch
import torchvision
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from d2_syncbn.core.repeatable.roi_align import MAX_VALUES, roi_align_backward
from d2_syncbn.core.repeatable.table import deterministic_kernels

EDGE_CASES = [
    [0, 0, 0, 68, 44],  # the entire map
    [2, 8, 8, 8, 8],  # a point
    [2, 30, 20, 10, 5],  # inverted
    [0, -90, -70, -20, -30],  # outside
    [2, -300, -200, 900, 700],  # much larger than the map
    [0, 4, 4, 44, 28],  # bins of exactly two pixels
    [0, -6, -6, 2, 2],  # samples exactly one pixel outside
    [2, 66, 42, 74, 50],
]


def random_rois(count, images, extent):
    corners = torch.rand(count, 2, 2, dtype=torch.float64) * extent * 1.2 - extent * 0.1
    image = torch.tensor(images)[torch.randint(len(images), (count, 1))]
    return torch.cat([image, corners.sort(dim=1).values.flatten(1)], 1)


def output_and_gradient(kernels, features, rois, *options):
    features = features.detach().requires_grad_()
    with kernels():
        output = torchvision.ops.roi_align(features, rois, *options)
        grad = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
        [gradient] = torch.autograd.grad(output, features, grad.to(output))
    return output.detach().cpu(), gradient.cpu()


@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("ratio", [-1, 0, 1, 2, 3, 8])
def test_it_equals_torchvision(device, ratio, aligned):
    torch.manual_seed(ratio + 1)
    features = torch.randn(3, 2, 11, 17, dtype=torch.float64)  # image 1 has no ROI
    rois = torch.cat([torch.tensor(EDGE_CASES), random_rois(60, [0, 2], 60)])
    for size in ((3, 5), 1, 14):
        options = size, 0.25, ratio, aligned
        assert_close(
            output_and_gradient(
                deterministic_kernels, features.to(device), rois.to(device), *options
            ),
            output_and_gradient(nullcontext, features, rois, *options),
            rtol=0,
            atol=1e-11,
        )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_autocast_rounds_only_the_results(device, dtype):
    torch.manual_seed(0)
    features = torch.randn(2, 4, 20, 30).to(dtype=dtype, memory_format=torch.channels_last)
    rois, options = random_rois(200, [0, 1], 100).to(dtype), (7, 0.25, 0, True)
    with torch.autocast(device, torch.bfloat16 if dtype == torch.float32 else dtype):
        ours = output_and_gradient(
            deterministic_kernels, features.to(device), rois.to(device), *options
        )
    exact = output_and_gradient(nullcontext, features.double(), rois.double(), *options)
    assert [tensor.dtype for tensor in ours] == [dtype, dtype]
    assert_close(ours, exact, check_dtype=False, rtol=torch.finfo(dtype).eps, atol=1e-4)


def test_without_rois_the_gradient_is_zero(device):
    features, rois = torch.ones(2, 3, 4, 5, device=device), torch.zeros(0, 5, device=device)
    output, gradient = output_and_gradient(deterministic_kernels, features, rois, 7)
    assert output.shape == (0, 3, 7, 7)
    assert torch.equal(gradient, torch.zeros(2, 3, 4, 5))


class Operators(TorchDispatchMode):
    """Records the name of each operator that makes a new tensor, and that tensor's size."""

    def __init__(self):
        super().__init__()
        self.names, self.sizes = [], []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not function.is_view:
            self.names.append(function.__name__)
            self.sizes.append(result.numel())
        return result


def test_work_that_exceeds_the_memory_limit_is_split(device):
    torch.manual_seed(0)
    features, rois = torch.randn(2, 48, 2, 500), random_rois(750, [0] * 9 + [1], 500).float()
    rois[:, 2], rois[:, 4] = 0, 2
    options = (8, 8), 1.0, 2, True
    assert (rois[:, 0] == 0).sum() * 8 * 48 * 500 > MAX_VALUES
    output, exact = output_and_gradient(nullcontext, features, rois, *options)
    grad = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).bfloat16().float()
    with Operators() as seen:
        sizes = 1.0, 8, 8, *features.shape, 2, True
        ours = roi_align_backward(grad.to(device), rois.to(device), *sizes).cpu()
    assert max(seen.sizes) <= MAX_VALUES
    assert len(seen.names) < 250
    assert_close(ours, exact, rtol=0, atol=5e-3)


@pytest.mark.gpu
@pytest.mark.hardware
def test_the_gradient_keeps_its_bits_where_torchvisions_does_not():
    torch.manual_seed(0)
    features = torch.randn(2, 256, 50, 75).cuda()
    inputs = features, random_rois(1024, [0, 1], 800).float().cuda(), 14, 1 / 16, 0, True

    def repeats(kernels):
        first, *others = (output_and_gradient(kernels, *inputs)[1] for _ in range(4))
        return all(torch.equal(first, other) for other in others)

    assert repeats(deterministic_kernels)
    assert not repeats(nullcontext)
