import copy
import io
import pickle
import random
import time

import pytest
import torch
import torch.distributed as dist
from ranks import error_of, run_ranks
from reference import columns, identical
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from d2_syncbn import SyncBatchNorm, debug_sync_batchnorm, new_sync_group

TOLERANCE = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}


def sample(seed, shape, dtype=torch.float64):
    generator = torch.Generator().manual_seed(seed)
    return (torch.randn(shape, generator=generator) * (1 + seed % 3) + seed % 2).to(dtype)


def prepared(layer):
    for seed, parameter in enumerate(layer.parameters()):
        parameter.data.copy_(sample(seed, parameter.shape))
    return layer


def step(layer, x, grad, call=None):
    x = x.clone().requires_grad_()
    layer.zero_grad()
    y = (layer if call is None else call)(x)
    y.backward(grad)
    return {
        "y": y.detach(),
        "dx": x.grad,
        "dparameters": [p.grad.clone() for p in layer.parameters()],
        "running": [b.clone() for b in (layer.running_mean, layer.running_var) if b is not None],
    }


def _uneven(rank):
    shape = (2 + rank, 4, 3 + rank, 7 - rank)
    return sample(rank, shape), sample(10 + rank, shape)


def _two_steps(rank, options, group_size):
    layer = prepared(SyncBatchNorm(4, process_group=new_sync_group(group_size), **options).double())
    x, grad = _uneven(rank)
    step(layer, 2 * x, grad)
    return step(layer, x, grad)


@pytest.mark.parametrize(
    "world, size, options",
    [
        (4, 2, {}),
        (3, 3, {"momentum": None}),
        (2, 2, {"affine": False}),
        (2, 2, {"track_running_stats": False}),
    ],
)
def test_each_group_equals_one_process_on_its_joined_data(world, size, options):
    results = run_ranks(world, _two_steps, options, size)
    for start in range(0, world, size):
        group, data = results[start : start + size], map(_uneven, range(start, start + size))
        x, grad = (torch.cat(list(map(columns, part)), 1).T for part in zip(*data))
        plain = prepared(nn.BatchNorm1d(4, **options).double())
        step(plain, 2 * x, grad)
        actual = {key: torch.cat([columns(r[key]) for r in group], 1).T for key in ("y", "dx")}
        actual["dparameters"] = [sum(part) for part in zip(*(r["dparameters"] for r in group))]
        actual["running"] = group[0]["running"]
        assert_close(actual, step(plain, x, grad), atol=1e-9, rtol=0)
        assert identical(group[0]["running"], group[-1]["running"])
    assert world == size or not identical(results[0]["running"], results[-1]["running"])


def _beside_naive(rank):
    from detectron2.layers import NaiveSyncBatchNorm

    return [
        [step(prepared(layer.double()), *_uneven(rank)) for layer in pair]
        for pair in (
            (SyncBatchNorm(4, weighting="ranks"), NaiveSyncBatchNorm(4)),
            (SyncBatchNorm(4, weighting="samples"), NaiveSyncBatchNorm(4, stats_mode="N")),
        )
    ]


def test_ranks_and_samples_equal_detectron2s_naive_layers():
    for pairs in run_ranks(3, _beside_naive):
        for ours, naive in pairs:
            assert_close(ours, naive, atol=1e-9, rtol=0)


def random_case(seed, world):
    rng = random.Random(seed)
    dims, dtype = rng.randrange(4), rng.choice(list(TOLERANCE))
    shapes = [
        (rng.choice([0, 3, 4, 17]), 5, *(rng.randint(1, 6) for _ in range(dims)))
        for _ in range(world)
    ]
    data = [[sample(seed + r + k, s, dtype) for k in (0, 50)] for r, s in enumerate(shapes)]
    if rng.random() < 0.5:
        data = [[x.movedim(1, -1).contiguous().movedim(-1, 1), grad] for x, grad in data]
    return data, dtype, rng.choice(["elements", "ranks", "samples"])


def _random_cases(rank, seeds):
    results = []
    for seed in seeds:
        data, dtype, weighting = random_case(seed, dist.get_world_size())
        layer = SyncBatchNorm(5, weighting=weighting).to(torch.promote_types(dtype, torch.float32))
        results.append(step(prepared(layer), *data[rank]))
    return results


def _by_autograd(data, weighting):
    """The definition, in float64."""
    weight, bias = prepared(nn.BatchNorm1d(5).double()).parameters()
    xs = [columns(x).requires_grad_() for x, _ in data]
    sizes = {"elements": lambda x: x.numel(), "ranks": lambda x: len(x) > 0, "samples": len}
    weights = [sizes[weighting](x) for x, _ in data]
    shares = [(w / sum(weights), x) for w, x in zip(weights, xs) if w]
    mean = sum(share * x.mean(1, keepdim=True) for share, x in shares)
    var = sum(share * (x - mean).square().mean(1, keepdim=True) for share, x in shares)
    ys = [(x - mean) / (var + 1e-5).sqrt() * weight[:, None] + bias[:, None] for x in xs]
    sum((y * columns(grad)).sum() for y, (_, grad) in zip(ys, data)).backward()
    return ys, [x.grad for x in xs], [weight.grad, bias.grad], 0.1 * mean.flatten()


def test_property_shapes_dtypes_weightings_and_empty_ranks():
    seeds, all_empty = range(120), 0
    for seed, results in zip(seeds, zip(*run_ranks(2, _random_cases, seeds))):
        data, dtype, weighting = random_case(seed, 2)
        if not any(len(x) for x, _ in data):
            all_empty += 1
            assert identical(
                [t.float() for t in results[0]["running"]], [torch.zeros(5), torch.ones(5)]
            )
            assert not results[0]["dparameters"][0].any()
            continue
        ys, dxs, dparameters, mean = _by_autograd(data, weighting)
        close = {"atol": TOLERANCE[dtype], "rtol": TOLERANCE[dtype], "check_dtype": False}
        for result, y, dx, (x, _) in zip(results, ys, dxs, data):
            assert_close([columns(result["y"]), columns(result["dx"])], [y, dx], **close)
            assert_close(result["running"][0].double(), mean, atol=1e-5, rtol=0)
            assert result["y"].dtype == dtype
            if x.dim() > 3 and x.movedim(1, -1).is_contiguous():
                assert result["y"].movedim(1, -1).is_contiguous()
        assert_close(
            [sum(p) for p in zip(*(r["dparameters"] for r in results))], dparameters, **close
        )
    assert all_empty


@pytest.mark.parametrize("weighting", ["elements", "ranks", "samples"])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_without_a_process_group_it_is_plain_bn(weighting, layout):
    x, grad = (t.contiguous(memory_format=layout) for t in _uneven(1))
    ours = prepared(SyncBatchNorm(4, weighting=weighting).double())
    plain = prepared(nn.BatchNorm2d(4).double())
    for training in (True, False):
        actual, expected = (step(layer.train(training), x, grad) for layer in (ours, plain))
        assert_close(actual, expected, atol=1e-9, rtol=0)
    assert_close(ours.state_dict(), plain.state_dict())


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(str(func))
        return func(*args, **(kwargs or {}))


def _operators(rank):
    x, recorded = _uneven(rank)[0].float().requires_grad_(), []
    alone = SyncBatchNorm(4, process_group=new_sync_group(1))
    for layer in (SyncBatchNorm(4, momentum=None), SyncBatchNorm(4).eval(), alone):
        with Operators() as forward:
            y = layer(x)
        with Operators() as backward:
            y.sum().backward()
        recorded += [forward.names, backward.names]
    return recorded


def test_one_collective_each_way_and_no_host_sync():
    for recorded in run_ranks(2, _operators):
        assert [sum("c10d" in name for name in names) for names in recorded] == [1, 1, 0, 0, 0, 0]
        syncs = (
            "_local_scalar_dense",
            "item",
            "nonzero",
            "masked_select",
            "index.",
            "equal",
            "lift",
        )
        assert not [name for names in recorded for name in names if any(s in name for s in syncs)]


def _non_finite(rank):
    layers = [SyncBatchNorm(4), SyncBatchNorm(4, process_group=new_sync_group(1))]
    x = _uneven(rank)[0].float()
    if rank == 1:
        x[0, 0, 0, 0] = torch.inf
    for layer in layers:
        layer(x)
    return [identical(layer.state_dict(), SyncBatchNorm(4).state_dict()) for layer in layers]


def test_a_non_finite_batch_leaves_its_groups_statistics_alone():
    assert run_ranks(2, _non_finite) == [[True, False], [True, True]]


def _copies(rank):
    group = [dist.new_group([0, 1]), dist.new_group([2])][rank // 2]
    layer, file = prepared(SyncBatchNorm(4, process_group=group).double()), io.BytesIO()
    torch.save(layer, file)
    file.seek(0)
    with Operators() as loading:
        copies = [copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))]
        copies.append(torch.load(file, weights_only=False))
    assert not any("c10d" in name for name in loading.names)
    assert all(twin.process_group is group for twin in copies)
    return [step(twin, *_uneven(rank)) for twin in (layer, *copies)], pickle.dumps(layer)


def test_copies_keep_their_group():
    results = run_ranks(3, _copies)
    for (original, *copies), _ in results:
        assert all(identical(twin, original) for twin in copies)
    assert pickle.loads(results[0][1])(_uneven(0)[0]).isfinite().all()  # with no group at all


def _wrapped(rank):
    def fresh():
        return prepared(SyncBatchNorm(4).double())

    x, grad = _uneven(rank)
    plain, under_ddp, recomputed, compiled = fresh(), fresh(), fresh(), fresh()
    return (
        step(plain, x, grad),
        step(under_ddp, x, grad, DistributedDataParallel(under_ddp)),
        step(recomputed, x, grad, lambda x: checkpoint(recomputed, x, use_reentrant=False)),
        step(compiled, x, grad, torch.compile(compiled, backend="aot_eager")),
    )


def test_ddp_activation_checkpointing_and_compile():
    results = run_ranks(2, _wrapped)
    mean_gradients = [(a + b) / 2 for a, b in zip(*(r[0]["dparameters"] for r in results))]
    for plain, under_ddp, recomputed, compiled in results:
        assert_close(under_ddp, {**plain, "dparameters": mean_gradients})
        assert_close({**recomputed, "running": None}, {**plain, "running": None})
        assert_close(compiled, plain)


def _skipping(rank, skipped):
    model = nn.ModuleDict({"box": SyncBatchNorm(4), "mask": SyncBatchNorm(4)}).double()
    debug_sync_batchnorm(model, timeout=3)
    model["mask"](model["box"](_uneven(rank)[0])).sum().backward()  # in step: no complaint
    assert copy.deepcopy(model)["box"].eval()(_uneven(rank)[0]).isfinite().all()

    def run():
        x = _uneven(rank)[0]
        if rank == 1 and skipped == "all":
            return time.sleep(4)
        for name, layer in model.items():
            x = x if rank == 1 and name == skipped else layer(x)
        x.sum().backward()

    return error_of(run)


def test_debug_switch_names_the_layers():
    for error in run_ranks(2, _skipping, "box"):
        assert "rank 0 is in the forward of 'box'; rank 1 is in the forward of 'mask'" in error
    for error in run_ranks(2, _skipping, "mask"):
        assert "rank 0 is in the forward of 'mask'; rank 1 is in the backward of 'box'" in error
    assert "waited in the forward of 'box'" in run_ranks(2, _skipping, "all")[0]


def test_bad_arguments():
    assert "elements, ranks, samples" in error_of(SyncBatchNorm, 4, weighting="pixels")
    assert "2 to 5 dimensions" in error_of(SyncBatchNorm(4), torch.ones(4))
    assert "4 channels" in error_of(SyncBatchNorm(4), torch.ones(2, 3))
