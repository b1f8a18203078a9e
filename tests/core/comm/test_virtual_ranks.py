import copy
import os
import signal
import threading
import time
import traceback
import types
import warnings
import weakref

import pytest
import torch
import torch.distributed as dist
from ranks import error_of, run_ranks
from reference import identical
from torch import nn
from torch.testing import assert_close

from d2_syncbn import SyncBatchNorm, VirtualRanks, convert_sync_batchnorm


def network():
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.Conv2d(3, 6, 3), nn.BatchNorm2d(6), nn.ReLU()),
        *(nn.Conv2d(6, 4, 3), nn.BatchNorm2d(4), nn.Tanh()),
    )


def batch(number, step=0):
    generator = torch.Generator().manual_seed(100 * step + number)
    return torch.randn(1 + number % 3, 3, 7, 9, generator=generator) + number


def cubes(model, x):
    return model(x).pow(3).sum()


def _against_plain_bn(rank, device, count):
    model = convert_sync_batchnorm(network()).to(device, torch.float64)
    ranks = VirtualRanks(model, count)
    losses = ranks.backward(cubes, [batch(n).to(device, torch.float64) for n in ranks.hosted])
    return [loss.item() for loss in losses], [p.grad.cpu() for p in model.parameters()], model.cpu()


@pytest.mark.parametrize("processes", [1, 2])
def test_it_is_plain_bn_on_the_whole_batch(device, processes):
    results = run_ranks(processes, _against_plain_bn, device, 5, device=device)
    plain = network().double()
    outputs = plain(torch.cat([batch(n) for n in range(5)]).double())
    losses = [part.pow(3).sum() for part in outputs.split([len(batch(n)) for n in range(5)])]
    (sum(losses) / 5).backward()
    assert [x for own, _, _ in results for x in own] == pytest.approx([x.item() for x in losses])
    for _, gradients, model in results:
        assert_close(gradients, [p.grad for p in plain.parameters()], atol=1e-10, rtol=1e-10)
        assert_close(model.state_dict(), plain.state_dict(), atol=1e-12, rtol=1e-12)


class Awkward(nn.Module):
    """Local BN, dropout, state in an attribute, unused parameters, and more than one bucket."""

    def __init__(self):
        super().__init__()
        self.body = convert_sync_batchnorm(network()).to(memory_format=torch.channels_last)
        self.local, self.sometimes, self.never = nn.BatchNorm2d(4), nn.Linear(5, 1), nn.Linear(1, 1)
        self.large = nn.Parameter(torch.randn(7_000_001))
        self.other_type = nn.Parameter(torch.ones(3, dtype=torch.float64))
        self.average = 1.0

    def forward(self, x):
        y = self.local(self.body(nn.functional.dropout(x, 0.2)))
        y = nn.functional.dropout(y, 0.2) * self.other_type.sum()
        self.average = 0.5 * self.average + 0.5 * len(x)
        losses = {"a": y.pow(3).mean() / self.average, "b": (self.large[::999] * y.std()).mean()}
        return losses | ({"c": self.sometimes(y.float()).mean()} if len(x) == 2 else {})


def _training(rank, device, count):
    torch.use_deterministic_algorithms(True, warn_only=True)
    model = Awkward().to(device)
    nn.init.normal_(model.sometimes.weight, rank)  # process 0's must win
    ranks, optimizer = VirtualRanks(model, count), torch.optim.SGD(model.parameters(), 0.1, 0.9)
    for step in range(3):
        optimizer.zero_grad()
        before = torch.get_rng_state()
        ranks.backward(Awkward.__call__, [batch(n, step).to(device) for n in ranks.hosted])
        assert torch.equal(before, torch.get_rng_state()) and model.never.weight.grad is None
        assert model.body[0].weight.grad.stride() == model.body[0].weight.stride()
        assert all(p.grad is None or p.grad.data_ptr() % 64 == 0 for p in model.parameters())
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    state = {k: v.cpu() for k, v in model.state_dict().items() if rank == 0 or "local.r" not in k}
    return {name: v.flatten()[::111] if name == "large" else v for name, v in state.items()}


def test_any_number_of_processes_gives_the_same_bits(device):
    [expected] = run_ranks(1, _training, device, 7, device=device)
    for processes in (2, 3):
        for state in run_ranks(processes, _training, device, 7, device=device):
            assert identical(state, {name: expected[name] for name in state})
    assert not identical(run_ranks(1, _training, device, 6, device=device)[0], expected)


def test_each_rank_has_its_own_state_and_random_numbers():
    model = nn.Sequential(nn.Linear(1, 1), SyncBatchNorm(1))
    model.seen, drawn = [], []

    def loss_fn(replica, value):
        replica.seen.append(value)
        first = torch.rand(1)
        loss = replica(torch.randn(2, 1)).sum()
        drawn.append((list(replica.seen), first.item(), torch.rand(1).item()))
        return loss

    ranks = VirtualRanks(model, 2)
    for seed in (None, None, (5, 0), (5, 0)):
        ranks.backward(loss_fn, "ab", seed=seed)
    assert [seen for seen, _, _ in drawn[2:4]] == [["a", "a"], ["b", "b"]]
    assert len({x for _, *pair in drawn[:6] for x in pair}) == 12
    assert [row[1:] for row in drawn[4:6]] == [row[1:] for row in drawn[6:]]


def test_changes_to_the_model_reach_every_replica():
    model = convert_sync_batchnorm(network())
    ranks, data = VirtualRanks(model, 3), [batch(n) for n in range(3)]
    ranks.backward(cubes, data)
    model.eval().zero_grad()
    model[1].running_mean.fill_(2)
    model[4].eps, model[5] = 0.5, nn.Conv2d(4, 2, 1)
    model[0].register_forward_hook(lambda module, args, output: 2 * output)
    plain = copy.deepcopy(model)
    expected = torch.stack([cubes(plain, x) for x in data])
    (2 * expected.mean()).backward()
    for _ in range(2):  # gradients accumulate, as with Tensor.backward
        assert_close(torch.stack(ranks.backward(cubes, data)), expected)
    assert_close([p.grad for p in model.parameters()], [p.grad for p in plain.parameters()])


def test_changes_inside_an_attribute_and_through_data_reach_every_replica():
    model = nn.Linear(1, 1)
    model.options, seen = types.SimpleNamespace(limits=[[1]]), []
    model.register_buffer("teacher", torch.zeros(2))

    def loss_fn(replica, number):
        replica.teacher[0] += number
        seen.append((replica.options.limits[0][0], replica.teacher.tolist()))
        return replica.bias.sum()

    ranks = VirtualRanks(model, 2)
    ranks.backward(loss_fn, [1, 2])
    model.options.limits[0][0], model.teacher.data[1] = 5, 7
    ranks.backward(loss_fn, [1, 2])
    assert seen[2:] == [(5, [2, 7]), (5, [4, 7])]


class Positioned(nn.Module):
    """The gradient of ``position`` is a view of the one that the BN layer's backward reads."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.position = network()[:2], nn.Parameter(torch.randn(6, 5, 7))

    def forward(self, x):
        return self.body(x) + self.position[None]


def test_adding_gradients_overwrites_none_that_is_still_in_use():
    plain, data = Positioned().double(), [batch(n).double() for n in (0, 3)]
    model = convert_sync_batchnorm(copy.deepcopy(plain))
    VirtualRanks(model, 2).backward(cubes, data)
    (cubes(plain, torch.cat(data)) / 2).backward()
    assert_close([p.grad for p in model.parameters()], [p.grad for p in plain.parameters()])


def test_the_callers_autocast_applies(device):
    ranks = VirtualRanks(convert_sync_batchnorm(network()).to(device), 2)
    with torch.autocast(device, torch.bfloat16):
        losses = ranks.backward(
            lambda m, x: m(x)[0, 0, 0, 0], [batch(n).to(device) for n in (0, 1)]
        )
    assert [loss.dtype for loss in losses] == [torch.bfloat16] * 2


def test_without_synced_layers_only_one_ranks_activations_live():
    outputs, alive = [], []

    def loss_fn(replica, x):
        alive.append(sum(reference() is not None for reference in outputs))
        outputs.append(weakref.ref(y := replica(x)))
        return y.pow(3).sum()

    VirtualRanks(network(), 4).backward(loss_fn, [batch(n) for n in range(4)])
    assert alive == [0, 0, 0, 0]


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = SyncBatchNorm(2), SyncBatchNorm(2)

    def forward(self, names):
        x = torch.randn(3, 2, requires_grad=True)
        for name in names:
            x = self.get_submodule(name)(x) if name != "!" else x * (1 / 0)
        return x.pow(3).sum()


def _faults(rank):
    ranks, errors = VirtualRanks(Branches(), 4), []
    for last in ("a", "ba", "a!b", "ab"):
        names = [last if n == 3 else "ab" for n in ranks.hosted]
        try:
            ranks.backward(Branches.__call__, names)
            errors.append("no error")
        except Exception:
            errors.append(traceback.format_exc())
    return [*errors, error_of(ranks.backward, Branches.__call__, ["ab"] * (1 + rank))]


@pytest.mark.parametrize("processes", [1, 2, 4])
def test_a_fault_in_one_rank_ends_all_and_is_named(processes):
    results = run_ranks(processes, _faults)
    for skipped, swapped, raised, afterwards, too_few in results:
        assert "0, 1, 2 is at the forward of 'b'" in skipped
        assert "rank 3 is at the backward of 'a'" in skipped
        assert "rank 3 is at the forward of 'b'" in swapped
        assert "ZeroDivisionError" in raised and afterwards == "no error"
        assert "Pass one for each rank" in too_few
    assert "x * (1 / 0)" in results[-1][2]


def _interrupted(rank):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    ranks, unwound = VirtualRanks(Branches(), 3), []

    def loss_fn(replica, number):
        try:
            loss = replica("a")
            if number == 1:
                os.kill(os.getpid(), signal.SIGINT)
                time.sleep(0.2)
            return loss + replica("b")
        except BaseException:
            unwound.append(number)
            raise

    with pytest.raises(KeyboardInterrupt):
        ranks.backward(loss_fn, range(3))
    ranks.backward(Branches.__call__, ["ab"] * 3)
    return sorted(unwound)


def test_ctrl_c_unwinds_every_rank():
    assert run_ranks(1, _interrupted) == [[0, 1, 2]]


def test_the_threads_end_with_the_object():
    def threads():
        return {t for t in threading.enumerate() if t.name.startswith("virtual rank")}

    before, ranks = threads(), VirtualRanks(Branches(), 3)
    ranks.backward(Branches.__call__, ["ab"] * 3)
    started = threads() - before
    del ranks
    for thread in started:
        thread.join(10)
    assert len(started) == 3 and not started & threads()


def _own_collective(rank, count):
    def loss_fn(replica, names):
        dist.all_reduce(torch.ones(1))
        return replica(names)

    ranks = VirtualRanks(Branches(), count)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        error = error_of(ranks.backward, loss_fn, ["ab"] * len(ranks.hosted))
    return error, " ".join(str(warning.message) for warning in caught)


def test_a_models_own_collective_is_reported():
    for error, warning in run_ranks(2, _own_collective, 4):
        assert error == "no error" and "collective of its own" in warning
    for error, _ in run_ranks(2, _own_collective, 3):
        assert "divides 3" in error


def _refusals(rank):
    wrapped = nn.parallel.DistributedDataParallel(network())
    cases = [(network(), 1), (network(), 2 + rank), (wrapped, 2), (nn.SyncBatchNorm(2), 2)]
    return [error_of(VirtualRanks, *case) for case in cases]


def test_what_cannot_work_is_refused_on_every_process():
    causes = ["2 processes", "different counts", "plain model", "convert_sync_batchnorm"]
    for errors in run_ranks(2, _refusals):
        assert all(cause in error for cause, error in zip(causes, errors)), errors
