"""The layer under torch's other machinery, against plain BN in float64 on the pooled batch."""

import copy
from functools import partial

import pytest
import torch
from bn_steps import Operators, prepared, sample, step, uneven
from ranks import run_ranks
from reference import identical
from torch import nn
from torch.func import functional_call
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from d2_syncbn import SyncBatchNorm, convert_sync_batchnorm, new_sync_group
from d2_syncbn.core.batch_norm.replay import replay_contexts

FORMS = ("NCHW", "channels_last", "(N, C)")


def critic(form="NCHW", **options):
    torch.manual_seed(0)
    flat = form == "(N, C)"
    linear = nn.Linear if flat else partial(nn.Conv2d, kernel_size=2)
    norm = partial(nn.BatchNorm1d if flat else nn.BatchNorm2d, **options)
    layers = [linear(3, 4), prepared(norm(4)), nn.LeakyReLU(), linear(4, 5), norm(5), nn.Tanh()]
    return nn.Sequential(*layers, linear(5, 1)).double()


def batches(sizes, form="NCHW"):
    x = sample(1, (sum(sizes), 3) if form == "(N, C)" else (sum(sizes), 3, 5, 6))
    if form == "channels_last":
        x = x.contiguous(memory_format=torch.channels_last)
    return x.split(sizes)


def penalty_gradients(model, x):
    x = x.clone().requires_grad_()
    y = model(x)
    (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    loss = slope.square().sum() + y.square().sum()
    return torch.autograd.grad(loss, list(model.parameters()), allow_unused=True)


def transformed_gradients(model, x):
    def loss(parameters, buffers):
        def output(x, buffers):
            return functional_call(model, (parameters, buffers), x).sum()

        return torch.func.grad(output)(x, buffers).square().sum()

    parameters = {name: p.detach() for name, p in model.named_parameters()}
    return list(torch.func.grad(loss)(parameters, dict(model.named_buffers())).values())


DERIVATIVES = (penalty_gradients, transformed_gradients)


def _derivatives(rank, sizes, device):
    results = []
    for form in FORMS:
        for derivative in DERIVATIVES:
            model = convert_sync_batchnorm(critic(form)).to(device)
            values = derivative(model, batches(sizes, form)[rank].to(device))
            results.append(([value.cpu() for value in values], model.cpu().state_dict()))
    return results


@pytest.mark.parametrize("sizes", [[6], [4, 0, 3]])
def test_second_derivatives_and_torch_func(sizes, device):
    if len(sizes) == 1:
        by_rank = [_derivatives(0, sizes, device)]
    else:
        by_rank = run_ranks(len(sizes), _derivatives, sizes, device, device=device)
    cases = [(form, derivative) for form in FORMS for derivative in DERIVATIVES]
    for (form, derivative), results in zip(cases, zip(*by_rank), strict=True):
        plain = critic(form)
        expected = derivative(plain, torch.cat(batches(sizes, form)))
        actual = [sum(parts) for parts in zip(*(values for values, _ in results))]
        assert_close(actual, list(expected), atol=1e-7, rtol=1e-7)
        assert_close(results[-1][1], plain.state_dict())


def test_a_second_derivative_in_float32(device):
    (x,), model = batches([6], "(N, C)"), convert_sync_batchnorm(critic("(N, C)"))
    actual = penalty_gradients(model.to(device, torch.float32), x.to(device, torch.float32))
    expected = penalty_gradients(critic("(N, C)"), x)
    assert_close(actual, expected, atol=1e-3, rtol=1e-3, check_dtype=False, check_device=False)


def _compiled(rank, sizes, fullgraph, device):
    torch.compiler.reset()
    model, x = convert_sync_batchnorm(critic()).to(device), batches(sizes)[rank]
    compiled = torch.compile(model, backend="aot_eager", fullgraph=fullgraph)
    return step(model, x, x[:, :1, :2, :3], compiled)


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("sizes", [[8], [0, 8], [3, 5]])
@pytest.mark.slow
def test_compile(sizes, fullgraph, device):
    results = run_ranks(len(sizes), _compiled, sizes, fullgraph, device, device=device, timeout=90)
    x = torch.cat(batches(sizes))
    actual = {key: torch.cat([r[key] for r in results]) for key in ("y", "dx")}
    actual["dparameters"] = [sum(part) for part in zip(*(r["dparameters"] for r in results))]
    assert_close({**actual, "running": results[0]["running"]}, step(critic(), x, x[:, :1, :2, :3]))


def _one_graph_in_groups(rank, weighting):
    torch.compiler.reset()
    group = new_sync_group(ranks=[[0, 2], [1, 3]])
    eager = prepared(SyncBatchNorm(3, process_group=group, weighting=weighting)).double()
    traced = copy.deepcopy(eager)
    compiled = torch.compile(traced, backend="aot_eager", fullgraph=True)
    for sizes in ([2, 3, 4, 5], [6, 2, 3, 7]):  # the second makes the shapes symbolic
        x = batches(sizes)[rank]
        results = step(traced, x, x.square(), compiled), step(eager, x, x.square())
    return results


@pytest.mark.parametrize("weighting", ["elements", "ranks"])
@pytest.mark.slow
def test_one_graph_keeps_the_groups_and_the_weighting(weighting):
    for compiled, eager in run_ranks(4, _one_graph_in_groups, weighting, timeout=120):
        assert_close(compiled, eager)


def _checkpointed(rank, sizes, device):
    x, outcomes = batches(sizes)[rank].float(), []
    replayed = {"use_reentrant": False, "context_fn": partial(replay_contexts, [])}
    for options in (None, {"use_reentrant": False}, {"use_reentrant": True}, replayed):
        model = convert_sync_batchnorm(critic()).to(device, torch.float32)
        call = model if options is None else partial(checkpoint, model, **options)
        with Operators() as operators, torch.backends.cudnn.flags(True, deterministic=True):
            result = step(model, x, x[:, :1, :2, :3], call)
        assert model[1].num_batches_tracked == 1
        outcomes.append((result, sum("c10d" in name for name in operators.names)))
    return outcomes


@pytest.mark.parametrize("sizes", [[6], [4, 3]])
def test_checkpointing_updates_the_statistics_once(sizes, device):
    x = torch.cat(batches(sizes))
    expected = step(critic(), x, x[:, :1, :2, :3])["running"]
    for outcomes in run_ranks(len(sizes), _checkpointed, sizes, device, device=device):
        (plain, *others), collectives = zip(*outcomes)
        assert_close(plain["running"], expected, atol=1e-3, rtol=0, check_dtype=False)
        assert all(identical(result, plain) for result in others)
        assert collectives == ((4, 6, 6, 4) if len(sizes) > 1 else (0, 0, 0, 0))


def _under_ddp(rank, device):
    plain = prepared(SyncBatchNorm(4)).to(device)
    twin, batch = copy.deepcopy(plain), [t.float() for t in uneven(rank)]
    return step(plain, *batch), step(twin, *batch, DistributedDataParallel(twin))


def test_ddp(device):
    results = run_ranks(2, _under_ddp, device, device=device)
    mean_gradients = [(a + b) / 2 for a, b in zip(*(r[0]["dparameters"] for r in results))]
    for plain, under_ddp in results:
        assert_close(under_ddp, {**plain, "dparameters": mean_gradients})
