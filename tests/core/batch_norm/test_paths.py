"""The layer against float64, on the path that the device takes.

That is the Triton kernels on a GPU or with TRITON_INTERPRET=1, and otherwise the portable path.
"""

import os
import random
import warnings
from importlib.util import find_spec

import pytest
import torch
import torch.distributed as dist
from bn_steps import prepared, sample, step, uneven
from ranks import error_of, run_ranks
from reference import columns, identical, pooled, record_inputs, statistics, worst_error
from torch import nn
from torch.testing import assert_close

from d2_syncbn import SyncBatchNorm, new_sync_group, update_bn_stats
from d2_syncbn.core.batch_norm import paths
from d2_syncbn.core.batch_norm.fused import Fused

TOLERANCE = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
LAYOUTS = [torch.contiguous_format, torch.channels_last]


@pytest.fixture
def kernel_device(device):
    if device == "cpu" and not INTERPRETED:
        pytest.skip("needs Triton's interpreter")
    if find_spec("triton") is None:
        pytest.skip("needs Triton")
    return device


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_the_kernels_pass_their_check_and_are_chosen(kernel_device, dtype):
    assert isinstance(paths.choose_path(torch.ones(2, 3, dtype=dtype, device=kernel_device)), Fused)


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


def _random_cases(rank, seeds, device):
    results = []
    for seed in seeds:
        data, dtype, weighting = random_case(seed, dist.get_world_size())
        layer = SyncBatchNorm(5, weighting=weighting)
        layer.to(device, torch.promote_types(dtype, torch.float32))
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


def test_property_shapes_dtypes_weightings_and_empty_ranks(device):
    seeds, all_empty = range(50 if INTERPRETED else 120), 0
    by_rank = run_ranks(2, _random_cases, seeds, device, device=device)
    for seed, results in zip(seeds, zip(*by_rank)):
        data, dtype, weighting = random_case(seed, 2)
        if not any(len(x) for x, _ in data):
            all_empty += 1
            assert identical(
                [t.float() for t in results[0]["running"]], [torch.zeros(5), torch.ones(5)]
            )
            assert not results[0]["dparameters"][0].any()
            continue
        assert identical(results[0]["running"], results[1]["running"])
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


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "shape, options",
    [
        ((5, 70, 9, 11), {}),
        ((2, 1100, 2, 2), {"momentum": None}),
        ((5, 3, 1, 1), {"affine": False}),
        ((2, 1, 7, 16), {"track_running_stats": False}),
    ],
)
def test_one_rank_equals_plain_bn_in_float64(device, shape, options, layout):
    x, grad = sample(1, shape).contiguous(memory_format=layout), sample(2, shape)
    ours = prepared(SyncBatchNorm(shape[1], **options)).to(device)
    plain = prepared(nn.BatchNorm2d(shape[1], **options).double())
    for scale in (2, 1):
        actual, expected = step(ours, scale * x.float(), grad.float()), step(plain, scale * x, grad)
        assert_close(actual, expected, atol=1e-4, rtol=1e-5, check_dtype=False)
    assert options.get("track_running_stats") is False or ours.num_batches_tracked == 2


def test_input_in_neither_layout(device):
    x, grad = sample(1, (3, 4, 6, 10)), sample(2, (3, 4, 5, 6))
    ours, plain = prepared(SyncBatchNorm(4)).to(device), prepared(nn.BatchNorm2d(4).double())
    actual = step(ours, x.float(), grad.float(), lambda x: ours(x.mT[:, :, ::2]))
    expected = step(plain, x, grad, lambda x: plain(x.mT[:, :, ::2]))
    assert_close(actual, expected, atol=1e-4, rtol=0, check_dtype=False)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_long_sum_with_a_large_mean_stays_accurate(device, layout):
    x = (sample(0, (2, 2, 101, 103)) + 1000).float()
    x[0, :, :3] += 5  # the first tile is not typical of the rest
    layer = SyncBatchNorm(2, momentum=1.0).to(device)
    update_bn_stats(layer, [x.to(device, memory_format=layout)], 1)
    var, mean = torch.var_mean(columns(x), 1, correction=0)
    assert_close(layer.running_mean.cpu().double(), mean, atol=0, rtol=5e-7)
    assert_close(layer.running_var.cpu().double(), var, atol=0, rtol=5e-5)


@pytest.mark.parametrize("name", ["weight", "bias", "running_mean", "running_var"])
def test_a_tensor_of_the_wrong_size_is_refused(device, name):
    layer = SyncBatchNorm(4).to(device)
    getattr(layer, name).data = torch.ones(3, device=device)
    with pytest.raises(RuntimeError, match=r"4.*3|3.*4"):
        layer(torch.randn(2, 4, 3, 3, device=device))


def _non_finite(rank, device):
    layers = [SyncBatchNorm(4), SyncBatchNorm(4, process_group=new_sync_group(1))]
    x = uneven(rank)[0].float()
    if rank == 1:
        x[0, 0, 0, 0] = torch.inf
    for layer in layers:
        layer.to(device)(x.to(device))
    return [identical(m.cpu().state_dict(), SyncBatchNorm(4).state_dict()) for m in layers]


def test_a_non_finite_batch_leaves_its_groups_statistics_alone(device):
    assert run_ranks(2, _non_finite, device, device=device) == [[True, False], [True, True]]


def _precise_bn(rank, device):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.SyncBatchNorm(8), nn.Dropout(), SyncBatchNorm(8))
    seen = record_inputs(model.to(device))
    data = [torch.randn(2, 3, 12 + n, 14 - 5 * rank).to(device) + rank + n for n in range(3)]
    data[1][0, 0, 0, 0] = torch.nan
    generators = torch.cuda if device == "cuda" else torch
    state = generators.get_rng_state()
    with pytest.warns(UserWarning, match="not finite"):
        report = update_bn_stats(model, data, 3)
    assert torch.equal(state, generators.get_rng_state())
    assert report.non_finite == {"1": 2, "3": 2}
    return statistics(model.cpu()), {name: [x.cpu() for x in xs[::2]] for name, xs in seen.items()}


def test_precise_bn(device):
    (first, seen), (second, other) = run_ranks(2, _precise_bn, device, device=device)
    assert identical(first, second)
    assert worst_error(first, pooled([seen, other])) < 1e-5


class _Wrong(paths.Fallback):
    def input_gradient(self, *args):
        return super().input_gradient(*args) * 1.01


@pytest.mark.parametrize(
    "path, cause", [(_Wrong(), "not close"), (Fused(None), "no attribute 'sum_powers'")]
)
def test_a_path_that_is_wrong_or_cannot_run_is_replaced_with_a_warning(device, path, cause):
    state = torch.get_rng_state()
    with pytest.warns(UserWarning, match=f"failed their check.*{cause}"):
        assert paths.checked(path, torch.device(device), torch.float32) is paths.FALLBACK
    assert torch.equal(state, torch.get_rng_state())


def _one_rank_falls_back(rank, device):
    x, grad = (t.float().to(device) for t in uneven(rank))
    if rank == 1:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            paths.chosen[x.device, x.dtype] = paths.checked(_Wrong(), x.device, x.dtype)
    before = type(paths.choose_path(x))
    result = step(prepared(SyncBatchNorm(4)).to(device), x, grad)
    return (before, type(paths.choose_path(x))), result


def test_a_group_falls_back_together(kernel_device):
    results = run_ranks(2, _one_rank_falls_back, kernel_device, device=kernel_device)
    assert [kinds for kinds, _ in results] == [(Fused, paths.Fallback), (paths.Fallback,) * 2]
    x, grad = (torch.cat(list(map(columns, part)), 1).T for part in zip(uneven(0), uneven(1)))
    expected = step(prepared(nn.BatchNorm1d(4).double()), x, grad)
    for key in ("y", "dx"):
        actual = torch.cat([columns(result[key]) for _, result in results], 1).T
        assert_close(actual, expected[key], atol=1e-4, rtol=0)
    assert identical(results[0][1]["running"], results[1][1]["running"])


class _FailingLater:
    """The real kernels, of which one stops compiling after the check."""

    broken = None

    def __getattr__(self, name):
        from d2_syncbn.core.batch_norm import kernels

        return None if name == self.broken else getattr(kernels, name)


def _a_variant_fails(rank, device):
    x = uneven(rank)[0].float().to(device)
    kernels = _FailingLater()
    paths.chosen[x.device, x.dtype] = paths.checked(Fused(kernels), x.device, x.dtype)
    kernels.broken = "finish"
    in_use = paths.kernels_in_use()
    with paths.pinned("torch"):
        assert not isinstance(paths.choose_path(x), Fused)
        assert paths.kernels_in_use() == "torch"
    return in_use, error_of(SyncBatchNorm(4).to(device), x)


def test_a_kernel_that_fails_in_mid_run_is_an_error_with_a_way_out(kernel_device):
    [(in_use, error)] = run_ranks(1, _a_variant_fails, kernel_device, device=kernel_device)
    assert in_use == "triton"
    assert "set MODEL.SYNC_BN.KERNELS to 'torch'" in error


def _pinned_to_triton(rank, device):
    x = torch.ones(2, 3, device=device)
    paths.chosen[x.device, x.dtype] = paths.FALLBACK  # as after a failed check
    with paths.pinned("triton"):
        return error_of(SyncBatchNorm(3).to(device), x)


def test_pinned_kernels_do_not_fall_back(kernel_device):
    [error] = run_ranks(1, _pinned_to_triton, kernel_device, device=kernel_device)
    assert "KERNELS is 'triton'" in error
