import copy
import io
import math
import pickle
import time

import pytest
import torch
import torch.distributed as dist
from bn_steps import Operators, prepared, step, uneven
from ranks import error_of, run_ranks
from reference import columns, identical
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from d2_syncbn import SyncBatchNorm, convert_sync_batchnorm, debug_sync_batchnorm, new_sync_group


def _two_steps(rank, options, group_size):
    layer = prepared(SyncBatchNorm(4, process_group=new_sync_group(group_size), **options).double())
    x, grad = uneven(rank)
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
        group, data = results[start : start + size], map(uneven, range(start, start + size))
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
        [step(prepared(layer.double()), *uneven(rank)) for layer in pair]
        for pair in (
            (SyncBatchNorm(4, weighting="ranks"), NaiveSyncBatchNorm(4)),
            (SyncBatchNorm(4, weighting="samples"), NaiveSyncBatchNorm(4, stats_mode="N")),
        )
    ]


def test_ranks_and_samples_equal_detectron2s_naive_layers():
    pytest.importorskip("detectron2")
    for pairs in run_ranks(3, _beside_naive):
        for ours, naive in pairs:
            assert_close(ours, naive, atol=1e-9, rtol=0)


@pytest.mark.parametrize("weighting", ["elements", "ranks", "samples"])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_without_a_process_group_it_is_plain_bn(weighting, layout):
    x, grad = (t.contiguous(memory_format=layout) for t in uneven(1))
    ours = prepared(SyncBatchNorm(4, weighting=weighting).double())
    plain = prepared(nn.BatchNorm2d(4).double())
    for training in (True, False):
        actual, expected = (step(layer.train(training), x, grad) for layer in (ours, plain))
        assert_close(actual, expected, atol=1e-9, rtol=0)
    assert_close(ours.state_dict(), plain.state_dict())


def _operators(rank):
    x, recorded = uneven(rank)[0].float().requires_grad_(), []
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
    return [step(twin, *uneven(rank)) for twin in (layer, *copies)], pickle.dumps(layer)


def test_copies_keep_their_group():
    results = run_ranks(3, _copies)
    for (original, *copies), _ in results:
        assert all(identical(twin, original) for twin in copies)
    assert pickle.loads(results[0][1])(uneven(0)[0]).isfinite().all()  # with no group at all


def _skipping(rank, skipped):
    model = nn.ModuleDict({"box": SyncBatchNorm(4), "mask": SyncBatchNorm(4)}).double()
    debug_sync_batchnorm(model, timeout=3)
    model["mask"](model["box"](uneven(rank)[0])).sum().backward()  # in step: no complaint
    assert copy.deepcopy(model)["box"].eval()(uneven(rank)[0]).isfinite().all()

    def run():
        x = uneven(rank)[0]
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


def _crossed(rank, device, convert):
    kind = nn.BatchNorm1d if convert else SyncBatchNorm
    model = nn.ModuleDict({"box": kind(4), "mask": kind(4)}).to(device)
    model = convert_sync_batchnorm(model) if convert else model
    x = torch.randn(3, 4, device=device, requires_grad=True)
    model["box"](x).sum().backward()

    def run():
        y = model["mask" if rank else "box"](x)
        y.sum().item()  # on a GPU, the error comes once the host has caught up
        y.sum().backward()

    return error_of(run)


@pytest.mark.parametrize("convert", [False, True])
def test_ranks_in_different_layers_get_an_error_by_default(device, convert):
    errors = run_ranks(2, _crossed, device, convert, device=device)
    assert all("met in different synced layers" in error for error in errors)
    assert not convert or ("'box'" in errors[0] and "'mask'" in errors[1])


def _with_a_model_of_its_own(rank):
    if rank == 0:
        SyncBatchNorm(4)
    return SyncBatchNorm(4)(torch.full((2, 4), float(rank))).mean().item()


def test_layers_that_one_rank_alone_builds_cause_no_false_alarm():
    assert run_ranks(2, _with_a_model_of_its_own) == pytest.approx([-1, 1], abs=1e-4)


def test_bad_arguments():
    assert "elements, ranks, samples" in error_of(SyncBatchNorm, 4, weighting="pixels")
    assert "2 to 5 dimensions" in error_of(SyncBatchNorm(4), torch.ones(4))
    assert "4 channels" in error_of(SyncBatchNorm(4), torch.ones(2, 3))


def test_a_layer_without_a_bias():
    ours, plain = (prepared(m.double()) for m in (SyncBatchNorm(4, bias=False), nn.BatchNorm2d(4)))
    plain.bias.data.zero_()
    x, grad = (t.contiguous(memory_format=torch.channels_last) for t in uneven(1))
    actual, expected = step(ours, x, grad), step(plain, x, grad)
    assert_close(actual, {**expected, "dparameters": expected["dparameters"][:1]})
    ours.reset_parameters()
    assert "bias" not in ours.state_dict()
    assert ours.weight.eq(1).all()


@pytest.mark.parametrize("value", [1.0, 1e18, float("inf"), float("nan")])
def test_a_lone_layer_tracks_alike_whether_or_not_it_is_traced(value):
    """Only an eager layer may read on the host whether its batch is finite."""
    x = value * (1 + torch.rand(4, 3, 5, 5))
    eager = SyncBatchNorm(3)
    traced = SyncBatchNorm(3)
    eager(x)
    make_fx(traced)(x)
    assert_close(eager.state_dict(), traced.state_dict())
    assert eager.num_batches_tracked == math.isfinite(value)
