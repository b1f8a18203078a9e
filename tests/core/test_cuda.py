"""What only a GPU can show. The tests that take ``device`` have a GPU form too."""

import pytest
import torch
from ranks import run_ranks
from reference import identical
from torch import nn
from torch.testing import assert_close

from benchmarks.gpu_layer import device_events, two_fake_ranks
from d2_syncbn import SyncBatchNorm
from d2_syncbn.core.precise_bn.recorder import Recorder

pytestmark = pytest.mark.gpu

LAYOUTS = [torch.contiguous_format, torch.channels_last]
TOLERANCE = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}


def _step(layer, x, grad):
    x = x.detach().requires_grad_()
    y = layer(x)
    return [y.detach(), *torch.autograd.grad(y, [x, *layer.parameters()], grad), *layer.buffers()]


def _batch(shape, dtype=torch.float32, layout=torch.contiguous_format):
    return [(torch.randn(shape) + mean).to("cuda", dtype, memory_format=layout) for mean in (1, 0)]


def _beside_torch(rank):
    for dtype, tolerance in TOLERANCE.items():
        for layout in LAYOUTS:
            batch = _batch((2 + rank, 96, 150, 176 - rank), dtype, layout)
            ours, theirs = (_step(k(96).cuda(), *batch) for k in (SyncBatchNorm, nn.SyncBatchNorm))
            assert_close(ours, theirs, atol=10 * tolerance, rtol=tolerance)
            assert identical(ours, _step(SyncBatchNorm(96).cuda(), *batch))


def test_equals_torchs_sync_batch_norm_and_repeats_its_bits():
    run_ranks(2, _beside_torch, device="cuda")


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.hardware
def test_the_profiler_sees_the_launch_budget_and_no_host_sync(dtype, layout):
    pytest.importorskip("triton")
    layer, (x, grad) = SyncBatchNorm(64).cuda(), _batch((2, 64, 30, 41), dtype, layout)
    with two_fake_ranks():
        _step(layer, x, grad)
        assert len(device_events(lambda: _step(layer, x, grad))) == 9  # one is a copy to the host
        torch.cuda.set_sync_debug_mode("error")
        try:
            _step(layer, x, grad)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        with Recorder(layer, sync=True).attached():
            layer(x)
            assert len(device_events(lambda: layer(x))) == 7


@pytest.mark.hardware
def test_new_image_sizes_compile_nothing():
    runtime = pytest.importorskip("triton.knobs").runtime
    layer, compiled = SyncBatchNorm(64).cuda(), []
    _step(layer, *_batch((2, 64, 8, 8)))
    runtime.jit_post_compile_hook = lambda **details: compiled.append(details["repr"])
    try:
        for layout in LAYOUTS:
            for n, h, w in [(1, 16, 16), (2, 37, 50), (16, 7, 7), (512, 1, 1), (3, 200, 304)]:
                _step(layer, *_batch((n, 64, h, w), layout=layout))
        assert not compiled
        _step(SyncBatchNorm(64, bias=False).cuda(), *_batch((2, 64, 8, 8)))
        assert compiled  # so the hook does see a compilation
    finally:
        runtime.jit_post_compile_hook = None


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.hardware
def test_a_tensor_of_more_than_2_to_the_31_values(layout):
    if torch.cuda.mem_get_info()[0] < 24 * 2**30:
        pytest.skip("needs 24 GiB of free GPU memory")
    pytest.importorskip("triton")
    small = _batch((2, 64, 128, 128), torch.float16, layout)
    small[0][1] += 3
    large = [torch.cat([t[:1]] * 1030 + [t[1:]] * 1030) for t in small]
    assert large[0].numel() > 2**31
    assert large[0].is_contiguous(memory_format=layout)
    y, grad_x = _step(SyncBatchNorm(64).cuda(), *large)[:2]
    expected = _step(nn.BatchNorm2d(64).cuda().double(), *(t.double() for t in small))
    assert_close([y[[0, -1]], grad_x[[0, -1]]], expected[:2], atol=5e-3, rtol=0, check_dtype=False)
    del y, grad_x, large
    torch.cuda.empty_cache()
