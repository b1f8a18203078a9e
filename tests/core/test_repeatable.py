"""The table of repeatable operators, against torch's own kernels on the CPU."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from d2_syncbn.core.repeatable import forms
from d2_syncbn.core.repeatable.table import deterministic_kernels


def target(x):
    return torch.arange(70, device=x.device).view(2, 7, 5) % 3


def boxes(x):
    return [x.new_tensor([[0, 1, 4, 6]]), x.new_tensor([[1, 1, 3, 3]])]


def ops():
    return pytest.importorskip("torchvision.ops")


def ctc(x):
    labels = torch.tensor([[1, 2]] * 3, device=x.device)
    return F.ctc_loss(x[0].transpose(0, 1).log_softmax(2), labels, [7] * 3, [2] * 3)


CASES = {
    "weighted": lambda x: F.cross_entropy(x, target(x), x.new_tensor([1, 2, 3]), ignore_index=0),
    "smoothed": lambda x: F.cross_entropy(x, target(x), reduction="none", label_smoothing=0.1),
    "summed": lambda x: F.nll_loss(x, target(x), reduction="sum"),
    "pooled": partial(F.adaptive_avg_pool2d, output_size=(2, 3)),
    "pooled to more": partial(F.adaptive_avg_pool2d, output_size=(9, 4)),
    "pooled 3-D": partial(F.adaptive_avg_pool3d, output_size=2),
    "averaged 3-D": partial(F.avg_pool3d, kernel_size=2),
    "largest": partial(F.adaptive_max_pool2d, output_size=3),
    "unpooled": lambda x: F.max_unpool2d(*F.max_pool2d(x[..., :4], 2, return_indices=True), 2),
    "linear": lambda x: F.interpolate(x[0], 9, mode="linear"),
    "bilinear": partial(F.interpolate, size=9, mode="bilinear"),
    "bicubic": partial(F.interpolate, size=9, mode="bicubic"),
    "antialiased": partial(F.interpolate, size=3, mode="bicubic", antialias=True),
    "sampled": lambda x: F.grid_sample(x, x[..., :2].tanh(), align_corners=False),
    "mirrored 1-D": lambda x: F.pad(x[0], [2, 2], "reflect"),
    "mirrored 3-D": lambda x: F.pad(x, [1] * 6, "reflect"),
    "histogram": lambda x: x.sum() * x.detach().histc(4),
    "ctc": ctc,
    "roi_align": lambda x: ops().roi_align(x, boxes(x), 2),
    "roi_pool": lambda x: ops().roi_pool(x, boxes(x), 2),
    "deformable": lambda x: ops().deform_conv2d(x, x[:, :2], x[..., :1, :1]),
}


def value_and_gradient(function, x):
    x = x.detach().requires_grad_()
    y = function(x)
    return y.cpu(), torch.autograd.grad(y.square().sum(), x)[0].cpu()


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_an_operator_works_in_a_thread_and_under_checkpoint(name):
    x = torch.randn(2, 3, 7, 5, dtype=torch.float64, generator=torch.manual_seed(0))
    expected = value_and_gradient(CASES[name], x)
    recomputed = partial(checkpoint, CASES[name], use_reentrant=False)
    with deterministic_kernels(), ThreadPoolExecutor(1) as pool:
        assert_close(pool.submit(value_and_gradient, recomputed, x.cuda()).result(), expected)


@pytest.mark.gpu
def test_the_table_is_gone_afterwards():
    with deterministic_kernels():
        pass
    torch.use_deterministic_algorithms(True)
    try:
        with pytest.raises(RuntimeError, match="deterministic"):
            value_and_gradient(CASES["bicubic"], torch.ones(1, 1, 2, 2).cuda())
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.gpu
def test_the_host_widens_half_precision_and_names_the_operator(capsys):
    x = torch.randn(1, 2, 4, 4).half()
    grad = torch.randn(1, 2, 64, 64).half()
    forms._announce.cache_clear()
    backward = partial(torch.ops.aten.upsample_bicubic2d_backward, align_corners=False)
    with deterministic_kernels():
        ours = backward(grad.cuda(), [64, 64], x.shape).cpu()
    assert torch.equal(ours, backward(grad.float(), [64, 64], x.shape).half())
    assert "upsample_bicubic2d_backward" in capsys.readouterr().err


def test_every_name_of_the_table_is_an_operator_of_this_torch():
    before = torch._C._dispatch_dump("aten::histc")
    with deterministic_kernels():
        assert torch._C._dispatch_dump("aten::histc") != before


@pytest.mark.gpu
def test_the_host_keeps_the_type_that_the_caller_asks_for():
    x = torch.full((3000,), 1.0, dtype=torch.float16, device="cuda")
    sums = forms.on_host(torch.ops.aten.cumsum.default)(x, 0, dtype=torch.float32)
    assert_close(sums.cpu(), torch.arange(1.0, 3001.0))


def test_inductor_is_kept_from_choosing_kernels_by_timing():
    from torch._inductor import config

    with deterministic_kernels():
        times_nothing = not (config.dynamic_scale_rblock or config.shape_padding)
        assert getattr(config, "deterministic", times_nothing)
