"""Virtual ranks use the right GPU, and keep the host from waiting for it."""

import pytest
import torch
import torch.distributed as dist
from ranks import run_ranks
from torch import nn

from d2_syncbn import SyncBatchNorm, VirtualRanks


def _drawn(rank, index):
    """The current GPU is 0, whichever the model is on."""
    ranks = VirtualRanks(nn.Linear(1, 1).cuda(index), 3)
    before = torch.cuda.get_rng_state(index)
    drawn = ranks.each(lambda m: torch.rand(2, device=m.weight.device).tolist(), seed=(0,))
    assert torch.equal(before, torch.cuda.get_rng_state(index))
    return drawn, torch.cuda.current_device()


@pytest.mark.gpu
@pytest.mark.two_gpus
def test_the_generator_is_that_of_the_models_gpu():
    assert run_ranks(1, _drawn, 1, device="cuda") == run_ranks(1, _drawn, 0, device="cuda")


def _local_ranks(rank):
    from detectron2.utils import comm

    return VirtualRanks(nn.Linear(1, 1).cuda(), 4).each(lambda _: comm.get_local_rank())


@pytest.mark.gpu
@pytest.mark.two_gpus
def test_the_local_rank_is_the_number_of_the_gpu():
    pytest.importorskip("detectron2")
    assert run_ranks(2, _local_ranks, device="cuda") == [[0, 0], [1, 1]]


def _under_a_backend_for_each_device(rank, path):
    dist.barrier()  # the other rank may still be connecting to the group that is closed here
    dist.destroy_process_group()
    dist.init_process_group("cpu:gloo", f"file://{path}", world_size=2, rank=rank)
    ranks = VirtualRanks(nn.Linear(1, 1), 4)
    ranks.backward(lambda model, n: n * model.bias.sum(), ranks.hosted)
    return ranks.model.bias.grad.item()


def test_a_backend_that_is_written_with_its_device(tmp_path):
    assert run_ranks(2, _under_a_backend_for_each_device, tmp_path / "store") == [1.5, 1.5]


def _host_syncs(rank, layers, count):
    from simulated_device import counters

    model = nn.Sequential(*(SyncBatchNorm(4) for _ in range(layers))).cuda()
    model.register_buffer("teacher", torch.zeros(20_000, device="cuda"))
    ranks = VirtualRanks(model, count)
    batches = [torch.randn(3, 4, device="cuda") for _ in ranks.hosted]
    for _ in range(3):
        before = counters()["host_syncs"]
        model.teacher.data.add_(1)
        ranks.backward(lambda model, x: model(x).pow(3).sum(), batches)
    return counters()["host_syncs"] - before


@pytest.mark.gpu
@pytest.mark.simulated
@pytest.mark.parametrize("processes", [1, 2])
def test_the_host_syncs_of_a_step_grow_with_neither_layers_nor_ranks(processes):
    few, many = (run_ranks(processes, _host_syncs, *n, device="cuda") for n in ((2, 4), (30, 8)))
    assert few == many and max(many) <= 4
