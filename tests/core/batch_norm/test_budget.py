"""The GPU path's launches, passes over the activation, host syncs and collectives."""

import pytest
import torch
from torch import nn

from d2_syncbn import SyncBatchNorm

pytest.importorskip("torch.distributed._tools.fake_collectives")
from benchmarks.gpu_cost import Cost, count


@pytest.mark.parametrize("weighting", ["elements", "ranks", "samples"])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_the_layer_and_precise_bn_hold_their_budgets(dtype, layout, weighting):
    layer = SyncBatchNorm(64, weighting=weighting)
    assert count(layer, dtype, layout) == Cost(launches=8, passes=8, host_syncs=0, collectives=2)
    assert count(layer, dtype, layout, precise_bn=True) == Cost(6, 3, 0, 1)
    portable = count(layer, dtype, layout, triton=False)
    assert (portable.host_syncs, portable.collectives) == (0, 2)


def test_a_layer_in_half_precision_adds_no_casts():
    assert count(SyncBatchNorm(64, momentum=None).half(), torch.float16) == Cost(8, 8, 0, 2)


def test_the_count_sees_the_host_syncs_of_torchs_layer():
    assert count(nn.SyncBatchNorm(64)).host_syncs > 0
