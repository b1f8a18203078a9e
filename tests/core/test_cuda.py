"""These need torch and one GPU: two gloo ranks share it, which NCCL would not allow."""

import pytest
import torch
from ranks import run_ranks
from reference import identical, pooled, record_inputs, statistics, worst_error
from torch import nn
from torch.testing import assert_close

from d2_syncbn import SyncBatchNorm, update_bn_stats

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def _beside_torch(rank, dtype, layout):
    shape = (2 + rank, 8, 9, 11 - rank)
    x, grad = (
        (torch.randn(shape) + rank).to("cuda", dtype, memory_format=layout) for _ in range(2)
    )
    results = []
    for layer in (SyncBatchNorm(8).cuda(), nn.SyncBatchNorm(8).cuda()):
        leaf = x.clone().requires_grad_()
        y = layer(leaf)
        y.backward(grad)
        tensors = (y, leaf.grad, layer.weight.grad, layer.bias.grad, *layer.buffers())
        results.append([tensor.detach().cpu() for tensor in tensors])
    return results


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    "dtype, tolerance", [(torch.float32, 1e-4), (torch.float16, 1e-2), (torch.bfloat16, 6e-2)]
)
def test_equals_torchs_sync_batch_norm(dtype, tolerance, layout):
    for ours, theirs in run_ranks(2, _beside_torch, dtype, layout):
        assert_close(ours, theirs, atol=tolerance, rtol=tolerance)


def _precise_bn(rank):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.SyncBatchNorm(8), nn.Dropout(), SyncBatchNorm(8))
    seen, data = (
        record_inputs(model.cuda()),
        [torch.randn(2, 3, 300, 400 - 90 * rank).cuda() + rank],
    )
    state = torch.cuda.get_rng_state()
    update_bn_stats(model, data, 1)
    assert torch.equal(state, torch.cuda.get_rng_state())
    return statistics(model.cpu()), {name: [x.cpu() for x in xs] for name, xs in seen.items()}


def test_precise_bn():
    (first, seen), (second, other) = run_ranks(2, _precise_bn)
    assert identical(first, second) and worst_error(first, pooled([seen, other])) < 1e-5
