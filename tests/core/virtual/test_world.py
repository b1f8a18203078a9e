"""Every collective gives a virtual rank what gloo gives the real rank of its number."""

import warnings

import pytest
import torch
import torch.distributed as dist
from ranks import error_of, run_ranks
from reference import identical
from torch import nn

from d2_syncbn import VirtualRanks

RANKS = 3


def every_collective():
    rank, size, results = dist.get_rank(), dist.get_world_size(), {}

    def mine(*shape, dtype=torch.float64):
        values = torch.arange(torch.Size(shape).numel()).view(shape)
        return (values * (rank + 1) + rank).to(dtype)

    def call(name, output, *args, **options):
        getattr(dist, name.partition(" ")[0])(*args, **options)
        results[name] = output

    for op in ("SUM", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR"):
        x = mine(5, dtype=torch.int64)
        call(f"all_reduce {op}", x, x, getattr(dist.ReduceOp, op))
    call("broadcast", x := mine(2, 2), x, 2)
    call("reduce", x := mine(3), x, 1)
    results["reduce"] = x if rank == 1 else None
    call("all_gather", parts := [mine(2) for _ in range(size)], parts, mine(2))
    call("all_gather_into_tensor", x := mine(2 * size), x, mine(2))
    parts = [mine(2) for _ in range(size)] if rank == 1 else None
    call("gather", parts, mine(2), parts, 1)
    call("scatter", x := mine(2), x, list(mine(size, 2)) if rank == 2 else None, 2)
    call("reduce_scatter_tensor", x := mine(2), x, mine(2 * size))
    call("all_to_all_single", x := mine(size), x, mine(size))
    x, sent = mine((rank + 1) * size), list(range(1, size + 1))
    call("all_to_all_single uneven", x, x, mine(sum(sent)), [rank + 1] * size, sent)
    call("barrier", None)
    call("all_gather_object", objects := [None] * size, objects, "x" * rank)
    objects = [None] * size if rank == 0 else None
    call("gather_object", objects, {rank: rank}, objects)
    call("broadcast_object_list", objects := [rank, "x" * rank], objects, 1)
    call("scatter_object_list", objects := [None], objects, ["a", "bb", rank], 2)
    dist.all_reduce(x := mine(2), async_op=True).wait()
    results["async"] = x, dist.all_reduce(mine(2), async_op=True).get_future().wait()
    return results


def _real(rank):
    warnings.simplefilter("ignore")  # torch 2.14 deprecates some of these names
    return every_collective()


def _virtual(rank):
    warnings.simplefilter("ignore")
    return VirtualRanks(nn.Linear(1, 1), RANKS).each(lambda model: every_collective())


def test_collectives_equal_gloos():
    expected = run_ranks(RANKS, _real)
    for processes in (1, 2):
        assert identical([r for part in run_ranks(processes, _virtual) for r in part], expected)


def test_collectives_that_some_versions_of_gloo_lack():
    def work(model):
        rank, mean, part = dist.get_rank(), torch.tensor([1.0 + dist.get_rank()]), torch.zeros(1)
        dist.all_reduce(mean, dist.ReduceOp.AVG)
        dist.reduce_scatter(part, [torch.tensor([10.0 * n + rank]) for n in range(2)])
        ragged = [torch.zeros(1), torch.zeros(2)]
        dist.all_gather(ragged, torch.full((rank + 1,), 5.0 + rank))
        swapped = [torch.zeros(1), torch.zeros(1)]
        dist.all_to_all(swapped, [torch.tensor([10.0 * n + rank]) for n in range(2)])
        return torch.cat([mean, part, *ragged, *swapped]).tolist()

    results = VirtualRanks(nn.Linear(1, 1), 2).each(work)
    assert results == [[1.5, 1, 5, 6, 6, 0, 1], [1.5, 21, 5, 6, 6, 10, 11]]


@pytest.mark.parametrize(
    "name, call",
    [
        ("send", lambda: dist.send(torch.ones(1), 1)),
        ("recv", lambda: dist.recv(torch.ones(1), 1)),
        ("new_group", lambda: dist.new_group([0])),
        ("monitored_barrier", dist.monitored_barrier),
    ],
)
def test_anything_else_is_refused_by_name(name, call):
    error = error_of(VirtualRanks(nn.Linear(1, 1), 2).each, lambda model: call())
    assert f"torch.distributed's {name}." in error and "VIRTUAL_RANKS_AS processes" in error
    assert not dist.is_initialized()


def test_a_name_scope_stays_in_its_rank_and_only_rank_0_logs():
    events = pytest.importorskip("detectron2.utils.events")

    def work(model):
        with events.get_event_storage().name_scope(f"rank{dist.get_rank()}"):
            dist.barrier()
            events.get_event_storage().put_scalar("inner", dist.get_rank())
        with events.EventStorage():
            dist.barrier()

    with events.EventStorage() as storage:
        VirtualRanks(nn.Linear(1, 1), 3).each(work)
        storage.put_scalar("later", 1)
    assert storage.latest() == {"rank0/inner": (0, 0), "later": (1, 0)}
