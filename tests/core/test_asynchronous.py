"""The exact backend's collectives return at once, and DDP works on them as it does on gloo."""

import os
import time
from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from ranks import error_of, run_ranks
from reference import identical
from test_exact import in_pairs
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.testing import assert_close

from d2_syncbn.core.exact.install import use_exact_backend

RANKS = 3  # more than the simulated GPUs, so that the host carries the tensors


def _in_any_order(rank, device):
    use_exact_backend()
    groups = [dist.new_group(), dist.new_group()]
    values = [torch.full((size,), rank + 1.0, device=device) for size in (1, 300_000)]
    order = [0, 1] if rank else [1, 0]
    for work in [dist.all_reduce(values[n], group=groups[n], async_op=True) for n in order]:
        work.wait()
    if rank == 0:  # it joins the barrier only after the others have done more
        dist.all_reduce(values[0], group=groups[0])
        dist.barrier()
        return [value[-1].item() for value in values], False
    barrier = dist.barrier(async_op=True)
    is_early = barrier.is_completed()
    assert "has not ended" in error_of(barrier.wait, timedelta(milliseconds=10))
    dist.all_reduce(values[0], group=groups[0])
    barrier.get_future().wait()
    return [value[-1].item() for value in values], is_early


def test_two_groups_in_any_order_and_a_barrier_that_is_joined_late(device):
    results = run_ranks(RANKS, _in_any_order, device, device=device, timeout=30)
    assert results == [([18, 6], False)] * RANKS


def _trained(rank, device, way):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(300, 300) for _ in range(4))).to(device)
    model.register_parameter("unused", nn.Parameter(torch.ones(1)) if way == "unused" else None)
    options = {"static_graph": way == "static", "find_unused_parameters": way == "unused"}
    wrapped = nn.parallel.DistributedDataParallel(model.to(device), bucket_cap_mb=0.1, **options)
    if way == "fp16":
        wrapped.register_comm_hook(None, default_hooks.fp16_compress_hook)
    if way == "power":
        state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2)
        wrapped.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    torch.manual_seed(rank)
    with wrapped.join() if way == "join" else nullcontext():
        for step in range(4 + (rank if way == "join" else 0)):
            with wrapped.no_sync() if way == "no_sync" and step % 2 == 0 else nullcontext():
                wrapped(torch.randn(2, 300).to(device)).square().mean().backward()
            if way != "no_sync" or step % 2:
                optimizer.step()
                optimizer.zero_grad()
    return [parameter.detach().cpu() for parameter in model.parameters()]


def _all_ways(rank, device):
    ways = ["plain", "static", "unused", "join", "no_sync", "fp16"]
    on_gloo = [_trained(rank, device, way) for way in ways]
    use_exact_backend()
    power_device = "cuda" if torch.cuda.is_available() else "cpu"  # as that hook assumes
    exact = [_trained(rank, device, way) for way in ways]
    return on_gloo, exact, _trained(rank, power_device, "power")


def test_ddps_options_give_what_they_give_on_gloo(device):
    results = run_ranks(RANKS, _all_ways, device, device=device)
    for on_gloo, exact, compressed in results:
        assert_close(exact, on_gloo, atol=1e-5, rtol=0)
        assert identical(compressed, results[0][2])
        assert_close(compressed, on_gloo[0], atol=1e-2, rtol=0)


def _backward_goes_on(rank, folder):
    """Rank 0 begins its backward only when the others have reached their first layer."""
    use_exact_backend()
    model = nn.Sequential(*(nn.Linear(600, 600) for _ in range(4)))
    wrapped = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.1)
    for _ in range(2):  # after which DDP has its final buckets
        wrapped(torch.ones(1, 600)).sum().backward()
    model[0].bias.register_hook(lambda gradient: (folder / str(rank)).touch())
    loss = wrapped(torch.ones(1, 600)).sum()
    while rank == 0 and len(list(folder.iterdir())) < RANKS - 1:
        time.sleep(0.01)
    loss.backward()
    return model[0].bias.grad


def test_the_backward_goes_on_while_its_buckets_wait(tmp_path):
    first, *others = run_ranks(RANKS, _backward_goes_on, tmp_path, timeout=30)
    assert identical(others, [first] * len(others))


def _mismatched(rank):
    use_exact_backend()
    group = dist.new_group(timeout=timedelta(seconds=1))
    if rank:
        return time.sleep(2)
    work = dist.all_reduce(torch.ones(1), group=group, async_op=True)
    return error_of(work.get_future().wait), error_of(work.wait)


def test_an_error_reaches_the_handle_and_its_future():
    assert all("Timed out" in error for error in run_ranks(2, _mismatched)[0])


def values_of(rank):
    generator = torch.Generator().manual_seed(rank)
    return torch.randn(9_000_001, generator=generator) * 10.0**rank


def _large_sum(rank, is_shared):
    use_exact_backend()
    if not is_shared:  # as on several machines
        dist.group.WORLD.transport._shared_sums = None
    values = values_of(rank)
    before = set(os.listdir("/dev/shm"))
    with torch.inference_mode():
        dist.all_reduce(torch.ones(300_000), async_op=True).wait()
    dist.all_reduce(values)
    maps = [line for line in Path("/proc/self/maps").read_text().splitlines() if "memfd:" in line]
    ranges = [line.split()[0].split("-") for line in maps]
    shared = sum(int(end, 16) - int(start, 16) for start, end in ranges)
    is_exact = torch.equal(values, in_pairs([values_of(other) for other in range(RANKS)]))
    return is_exact, shared >> 20, set(os.listdir("/dev/shm")) - before


@pytest.mark.parametrize("is_shared, mib", [(True, 128), (False, 0)])
def test_a_large_sum_needs_a_bounded_table_and_no_dev_shm(is_shared, mib):
    for is_exact, shared, files in run_ranks(RANKS, _large_sum, is_shared):
        assert is_exact
        assert shared == mib
        assert not [name for name in files if not name.startswith(("sem.", "torch_", "__KMP"))]


def _copies(rank):
    from simulated_device import counters

    use_exact_backend()
    own = torch.ones(9, device="cuda")
    before = counters()["copies"]
    dist.all_gather([torch.empty_like(own) for _ in range(RANKS)], own)
    dist.all_reduce(own)
    return counters()["copies"] - before


@pytest.mark.gpu
@pytest.mark.simulated
def test_a_small_collective_makes_one_copy_each_way():
    assert run_ranks(RANKS, _copies, device="cuda") == [4] * RANKS
