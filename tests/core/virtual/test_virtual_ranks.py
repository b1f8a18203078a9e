import copy
import os
import signal
import threading
import time
import traceback
import weakref

import pytest
import torch
import torch.distributed as dist
from ranks import error_of, run_ranks
from reference import identical
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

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


def _faults(rank, good_steps):
    """After good steps the processes expect a sequence, and no longer ask each other."""
    ranks, errors = VirtualRanks(Branches(), 4), []
    for last in ("a", "ba", "a!b", "ab"):
        for _ in range(good_steps):
            ranks.backward(Branches.__call__, ["ab"] * len(ranks.hosted))
        ranks.model.zero_grad()
        try:
            ranks.backward(Branches.__call__, [last if n == 3 else "ab" for n in ranks.hosted])
            errors.append("no error")
        except Exception:
            errors.append(traceback.format_exc())
            assert all(parameter.grad is None for parameter in ranks.model.parameters())
    return [*errors, error_of(ranks.backward, Branches.__call__, ["ab"] * (1 + rank))]


@pytest.mark.parametrize("processes, good_steps", [(1, 0), (2, 0), (2, 2), (4, 2)])
def test_a_fault_in_one_rank_ends_all_and_is_named(processes, good_steps):
    results = run_ranks(processes, _faults, good_steps)
    for skipped, swapped, raised, afterwards, too_few in results:
        assert "0, 1, 2 is in the forward of 'b'" in skipped
        assert "rank 3 is in the backward of 'a'" in skipped
        assert "rank 3 is in the forward of 'b'" in swapped
        assert "ZeroDivisionError" in raised and afterwards == "no error"
        assert "Pass one for each rank" in too_few
    assert "x * (1 / 0)" in results[-1][2]


class Wandering(nn.Module):
    """Its last parameter fills a bucket, which is complete early only on ranks that use it."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.branches, self.large = Branches(), nn.Linear(7_000_000, 1, bias=False)

    def forward(self, names, uses_large):
        loss = self.branches(names)
        return loss * self.large.weight[0, ::1000].sum() if uses_large else loss


def _wandering(rank):
    ranks, gradients, collectives = VirtualRanks(Wandering(), 2), [], []
    steps = [("ab", 2)] * 3 + [("ab", 1), ("ab", 2), ("ab", 2), ("aba", 2), ("b", 0), ("ab", 2)]
    for names, users in steps:
        ranks.model.zero_grad()
        with CountCollectives() as counter:
            ranks.backward(lambda model, n: model(names, n < users), ranks.hosted)  # noqa: B023
        collectives.append(counter.count)
        gradients.append(
            [
                p.grad if p.grad is None else p.grad[..., :9999].clone()
                for p in ranks.model.parameters()
            ]
        )
    return gradients, collectives


class CountCollectives(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func.namespace == "c10d"
        return func(*args, **(kwargs or {}))


def test_a_step_may_depart_from_the_one_before_and_a_repeated_one_asks_once():
    [(expected, _)] = run_ranks(1, _wandering)
    for gradients, collectives in run_ranks(2, _wandering):
        assert identical(gradients, expected)
        layers, buckets = 2 * 2, 2 * 2
        assert collectives[0] > 2 * layers + buckets and collectives[2] == layers + buckets + 1
        assert collectives[3] > collectives[2] + 1  # the late bucket went again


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
    assert len(started) == 2 and not started & threads()


def _own_group(rank):
    group = dist.new_group()

    def loss_fn(model, names):
        dist.all_reduce(torch.ones(1), group=group)
        return model(names)

    ranks = VirtualRanks(Branches(), 3)
    return error_of(ranks.backward, loss_fn, ["ab"] * len(ranks.hosted))


def test_a_collective_on_a_group_of_processes_is_refused():
    for error in run_ranks(2, _own_group):
        assert "made outside it" in error and "VIRTUAL_RANKS_AS processes" in error


def test_each_runs_as_every_rank_and_backward_returns_pairs():
    ranks = VirtualRanks(nn.Linear(1, 1), 3)
    assert ranks.each(lambda model: (dist.get_rank(), dist.get_world_size())) == [
        (n, 3) for n in range(3)
    ]
    assert not dist.is_initialized()
    pairs = ranks.backward(lambda m, n: (m.bias.sum(), {"twice": 2 * m.bias, "n": n}), range(3))
    assert [extra["n"] for _, extra in pairs] == [0, 1, 2]
    assert not any(loss.requires_grad or extra["twice"].requires_grad for loss, extra in pairs)
    assert "would not average" in error_of(ranks.each, lambda m: m.bias.sum().backward())


def test_an_object_that_cannot_be_copied_is_named():
    model = network()
    model[1].lock = threading.Lock()
    error = error_of(VirtualRanks, model, 2)
    assert "own copy of 1," in error and "VIRTUAL_RANKS_AS processes" in error


def test_running_out_of_memory_says_what_helps():
    def loss_fn(model, x):
        raise torch.cuda.OutOfMemoryError("Tried to allocate 2 GiB")

    error = error_of(VirtualRanks(network(), 3).backward, loss_fn, range(3))
    assert error.startswith("OutOfMemoryError: Tried") and "hosts 3 virtual ranks" in error
    assert "SOLVER.RECOMPUTE" in error


def _refusals(rank):
    wrapped = nn.parallel.DistributedDataParallel(network())
    tied = nn.SyncBatchNorm(2, process_group=dist.new_group())
    cases = [(network(), 1), (network(), 2 + rank), (wrapped, 2), (tied, 2)]
    return [error_of(VirtualRanks, *case) for case in cases]


def test_what_cannot_work_is_refused_on_every_process():
    causes = ["2 processes", "different counts", "plain model", "processes, not virtual ranks"]
    for errors in run_ranks(2, _refusals):
        assert all(cause in error for cause, error in zip(causes, errors)), errors
