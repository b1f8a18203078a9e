"""The exact backend, against float64 and against the order that it promises."""

import random

import pytest
import torch
import torch.distributed as dist
from ranks import run_ranks
from reference import identical
from torch import nn
from torch.testing import assert_close

from d2_syncbn.core.comm.collectives import is_exact
from d2_syncbn.core.exact.install import use_exact_backend
from d2_syncbn.core.exact.tree import mean_of

RANKS = 5
KINDS = ["all_reduce", "reduce", "reduce_scatter", "all_gather", "gather", "scatter", "broadcast"]
KINDS += ["all_to_all"]
SHAPES = [(), (0,), (1,), (7,), (3, 5), (2, 3, 4), (300_001,)]
DTYPES = [torch.float32, torch.float32, torch.float64, torch.bfloat16, torch.int64]
GROUPS = [tuple(range(RANKS)), (0, 2, 3), (1, 4)]


def drawn_cases(seed, count, groups):
    rng = random.Random(seed)
    options = (KINDS, SHAPES, DTYPES, ["SUM", "SUM", "AVG", "MAX"], groups, [False, True])
    return [(number, *map(rng.choice, options)) for number in range(count)]


def values_of(case, rank, part=0):
    """Of very different sizes, so that the order of a sum shows in its bits."""
    number, _, shape, dtype, _, _, is_strided = case
    generator = torch.Generator().manual_seed(1000 * number + 10 * rank + part)
    values = torch.randn(shape, generator=generator, dtype=torch.float64) * 10.0 ** (rank % 3 + 1)
    values = values.to(dtype)
    return values.transpose(0, -1) if is_strided and shape else values


def perform(case, device, group):
    _, kind, _, _, op, members, _ = case
    rank, op, root = dist.get_rank(), getattr(dist.ReduceOp, op), members[-1]
    own = values_of(case, rank).to(device)
    parts = [values_of(case, rank, n).to(device) for n in range(len(members))]
    if kind == "all_reduce":
        dist.all_reduce(own, op, group)
    elif kind == "reduce":
        dist.reduce(own, root, op, group)
    elif kind == "reduce_scatter":
        dist.reduce_scatter(own, parts, op, group)
    elif kind == "broadcast":
        dist.broadcast(own, root, group)
    elif kind == "scatter":
        dist.scatter(own, parts if rank == root else None, root, group)
    elif kind == "gather":
        dist.gather(own, parts if rank == root else None, root, group)
        return torch.stack(parts).cpu() if rank == root else None
    else:
        outputs = [torch.empty_like(own) for _ in members]
        getattr(dist, kind)(outputs, own if kind == "all_gather" else parts, group)
        return torch.stack(outputs).cpu()
    return own.cpu()


def in_pairs(rows):
    """Neighbours are added until one is left, which is another way to write the promised tree."""
    while len(rows) > 1:
        rows = [sum(rows[n + 1 : n + 2], rows[n]) for n in range(0, len(rows), 2)]
    return rows[0]


def check(case, rank, actual):
    _, kind, _, dtype, op, members, _ = case
    place, root = members.index(rank), members[-1]
    part = place if kind in ("reduce_scatter", "scatter", "all_to_all") else 0
    rows = [values_of(case, member, part) for member in members]
    if kind in ("broadcast", "scatter"):
        assert identical(actual, rows[-1])
    elif "reduce" not in kind:
        assert identical(actual, torch.stack(rows) if kind != "gather" or rank == root else None)
    elif kind == "reduce" and rank != root:
        assert identical(actual, rows[place])
    else:
        wide = torch.stack(rows).double()
        expected = {"SUM": wide.sum(0), "AVG": wide.mean(0), "MAX": wide.amax(0)}[op]
        error = 2e4 * torch.finfo(dtype).eps if dtype.is_floating_point else float(op == "AVG")
        assert_close(actual.double(), expected, atol=error, rtol=0)
        assert op != "SUM" or identical(actual, in_pairs(rows))


def _on_processes(rank, cases, device):
    use_exact_backend()
    groups = {members: dist.new_group(members) for members in sorted({c[5] for c in cases})}
    assert is_exact(dist.group.WORLD)
    assert all(is_exact(g) for m, g in groups.items() if rank in m)
    return [perform(case, device, groups[case[5]]) if rank in case[5] else None for case in cases]


@pytest.mark.parametrize("ranks", [2, RANKS])
def test_drawn_collectives_shapes_and_groups(device, ranks):
    """With two GPUs, two ranks are carried by NCCL, and five share the GPUs."""
    cases = drawn_cases(ranks, 120, GROUPS if ranks == RANKS else [(0, 1)])
    for rank, results in enumerate(run_ranks(ranks, _on_processes, cases, device, device=device)):
        for case, actual in zip(cases, results):
            if rank in case[5]:
                check(case, rank, actual)


def _the_rest(rank, device):
    use_exact_backend()
    own = torch.full((2,), float(rank), device=device)
    if rank == 0:
        dist.send(own + 7, 1)
    else:
        dist.recv(own, 0)
    ragged = [torch.empty(n + 1, device=device) for n in range(2)]
    dist.all_gather(ragged, torch.full((rank + 1,), float(rank), device=device))
    objects = [None, None]
    dist.all_gather_object(objects, "x" * rank)
    dist.barrier()
    return own.tolist(), torch.cat(ragged).tolist(), objects


def test_send_recv_ragged_gathers_and_objects(device):
    first, second = run_ranks(2, _the_rest, device, device=device)
    assert first == ([0, 0], [0, 1, 1], ["", "x"])
    assert second == ([7, 7], *first[1:])


def network(device):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 9), nn.BatchNorm1d(9), nn.Linear(9, 1)).to(device).double()


def batch(rank):
    return torch.randn(4, 3, generator=torch.Generator().manual_seed(rank)).double() + rank


def _wrapped(rank, device, wrapper):
    use_exact_backend()
    model = network(device)
    model = nn.SyncBatchNorm.convert_sync_batchnorm(model) if device == "cuda" else model.eval()
    if wrapper == "FSDP":
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        fully_shard(model, mesh=init_device_mesh(device, (3,)))
    else:
        model = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    model(batch(rank).to(device)).pow(3).sum().backward()
    return [getattr(p.grad, "full_tensor", p.grad.clone)().cpu() for p in model.parameters()]


@pytest.mark.parametrize("wrapper", ["DDP", "FSDP"])
def test_torchs_wrappers_and_its_sync_bn_run_on_it(device, wrapper):
    if wrapper == "FSDP" and torch.__version__ < "2.7":
        pytest.skip("this torch is too old for FSDP")
    plain = network("cpu").train(device == "cuda")
    (plain(torch.cat([batch(rank) for rank in range(3)])).pow(3).sum() / 3).backward()
    for gradients in run_ranks(3, _wrapped, device, wrapper, device=device):
        assert_close(gradients, [p.grad for p in plain.parameters()])


@pytest.mark.parametrize("count", [3, 6, 12])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_mean_in_half_precision_is_rounded_once(count, dtype):
    total = torch.arange(1, 200).to(dtype)
    assert torch.equal(mean_of(total, count), (total.double() / count).to(dtype))
