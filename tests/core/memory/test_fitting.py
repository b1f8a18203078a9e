"""Four ranks on a simulated card that is too small for them give the bits of a large one."""

from functools import cache, partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from on_a_card import LARGE, Counts, counts, images, network, on_card, train
from ranks import run_ranks
from reference import identical
from torch import nn
from torch.utils.checkpoint import checkpoint_sequential

from d2_syncbn import convert_sync_batchnorm, update_bn_stats
from d2_syncbn.core.memory import host
from d2_syncbn.core.memory.out_of_memory import add_out_of_memory_advice

pytestmark = [pytest.mark.gpu, pytest.mark.simulated]
on_a_large_card = cache(partial(on_card, LARGE))


def steps_on(share, *args):
    """The costs of all ranks' steps, on that share of what the ranks take on a large card."""
    expected, peak = on_a_large_card(train, *args)
    results, _ = on_card(share * peak, train, *args)
    assert identical([weights for weights, _ in results], [weights for weights, _ in expected])
    return [step for _, steps in results for step in steps], peak / len(results)


def test_with_local_bn_the_ranks_take_turns_and_copy_no_activation():
    steps, _ = steps_on(0.33, "local")
    assert all(step.turns and step.emptied <= 4 and not step.offloaded for step in steps)


@pytest.mark.parametrize("kind, share", [("normalised", 0.35), ("synced", 0.4)])
def test_ranks_that_meet_in_mid_step_offload_only_what_does_not_fit(kind, share):
    tight, need = steps_on(share, kind)
    assert all(step.offloaded and step.emptied <= 4 for step in tight)
    wider, _ = steps_on(0.8, kind)
    assert 0 < wider[-1].offloaded < 0.45 * need < tight[-1].offloaded


@pytest.mark.parametrize("kind", ["local", "normalised", "synced"])
def test_when_all_fits_nothing_is_paid(kind):
    steps, _ = steps_on(1.5, kind)  # the first step is taken in turns, to learn that
    assert not any(step.emptied or step.offloaded for step in steps)
    assert not any(step.turns for step in steps[1::3] + steps[2::3])


@pytest.mark.parametrize("kind, share", [("local", 0.35), ("synced", 0.45)])
def test_images_that_grow_after_all_had_fitted(kind, share):
    steps, _ = steps_on(share, kind, 0, (16, 16, 16, 48, 32, 48))
    assert steps[2] == Counts(0, 0, 0) != steps[5]


class Scratch(nn.Linear):
    """Takes that much memory for a moment, and saves nothing for backward."""

    def __init__(self, size):
        super().__init__(1, 1)
        self.size = size

    def forward(self, x):
        torch.empty(self.size, dtype=torch.uint8, device="cuda")
        dist.barrier()
        return x


def _first_forward(rank, sizes):
    return nn.Sequential(*map(Scratch, sizes)).cuda()(rank)


def test_waiting_ranks_leave_room_for_a_layer_that_none_has_run_yet():
    """After the first layer, the four caches leave 34 MiB to a rank that needs 40."""
    results, _ = on_card(100 << 20, _first_forward, [22 << 20, 40 << 20])
    assert results == [0, 1, 2, 3]


class Checkpointed(nn.Module):
    def __init__(self, layers, is_reentrant, segments=17):
        super().__init__()
        self.layers = layers
        self.is_reentrant = is_reentrant
        self.segments = segments

    def forward(self, x):
        x = self.layers[0](x)
        return checkpoint_sequential(
            self.layers[1:], self.segments, x, use_reentrant=self.is_reentrant
        )


def compiled(model):
    return torch.compile(model, backend="aot_eager", fullgraph=True)


@pytest.mark.parametrize(
    "prepare",
    [partial(Checkpointed, is_reentrant=False), partial(Checkpointed, is_reentrant=True), compiled],
    ids=["checkpoint", "reentrant", "compiled"],
)
def test_a_scripts_own_ways_to_save_activations(prepare):
    steps, _ = steps_on(0.7, "normalised", 3, None, prepare)
    assert steps[-1].offloaded


def test_a_checkpoint_around_synced_layers_fits_twice_a_ranks_need():
    steps_on(0.5, "synced", 3, None, partial(Checkpointed, is_reentrant=False, segments=3))


def _without_gradients(rank):
    model = convert_sync_batchnorm(network()[:10])
    torch.manual_seed(rank)
    update_bn_stats(model, [images(side=96).cpu() for _ in range(3)], None, forward=_on_gpu)
    with torch.no_grad():
        outputs = [model.eval()(images(side=96)).sum().item() for _ in range(3)]
    return outputs, model[1].running_var.cpu(), counts()


def _on_gpu(model, batch):
    model(batch.cuda())


def test_precise_bn_and_evaluation_fit_too():
    expected, peak = on_card(LARGE, _without_gradients)
    results, _ = on_card(0.5 * peak, _without_gradients)
    assert identical([result[:2] for result in results], [result[:2] for result in expected])
    assert all(result[2].turns for result in results)


class Spectral(nn.Conv2d):
    """Spectral norm as most GANs have it."""

    def __init__(self):
        super().__init__(8, 8, 3, padding=1)
        self.u = nn.Parameter(torch.randn(8), requires_grad=False)

    def forward(self, x):
        matrix = self.weight.flatten(1)
        self.u.data = F.normalize(matrix.data @ (matrix.data.T @ self.u.data), dim=0)
        return self._conv_forward(x, self.weight / (self.u @ matrix).norm(), self.bias).tanh()


class Meeting(nn.Module):
    def forward(self, x):
        dist.barrier()
        return x.sin()


class Gathering(nn.Conv2d):
    def __init__(self):
        super().__init__(8, 8, 3, padding=1)
        self.layer = Meeting()

    def forward(self, x):
        parts = [torch.empty_like(x) for _ in range(4)]
        handle = dist.all_gather(parts, x, group=self.group, async_op=True)
        y = self.layer(x)
        handle.wait()
        return super().forward(y) + sum(parts)


def _two_forwards(rank, kind):
    torch.manual_seed(0)
    Gathering.group = dist.new_group()
    model = nn.Sequential(nn.Conv2d(3, 8, 1), *(kind() for _ in range(12))).cuda()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    torch.manual_seed(rank)
    for _ in range(2):
        optimizer.zero_grad()
        loss = model(images()).mean() + model(images()).square().mean()
        dist.all_reduce(loss.detach().clone())
        loss.backward()
        optimizer.step()
    return [parameter.detach().cpu() for parameter in model.parameters()], counts().offloaded


@pytest.mark.parametrize("kind", [Spectral, Gathering])
def test_a_gan_and_an_asynchronous_gather_give_plain_autograds_bits(kind):
    expected = [weights for weights, _ in run_ranks(4, _two_forwards, kind, device="cuda")]
    on_large, peak = on_card(LARGE, _two_forwards, kind)
    on_small, _ = on_card(0.5 * peak, _two_forwards, kind)
    assert identical([weights for weights, _ in on_large], expected)
    assert identical([weights for weights, _ in on_small], expected)
    assert all(offloaded for _, offloaded in on_small)


def _skipped_steps(rank):
    """A gradient scaler does not call the optimizer while the gradients overflow."""
    model = nn.parallel.DistributedDataParallel(network())
    turns = []
    for _ in range(4):
        model(images()).sum().backward()
        turns.append(counts().turns)
    return turns


def test_ranks_leave_their_first_turns_without_an_optimizers_step():
    for turns in on_card(LARGE, _skipped_steps)[0]:
        assert turns[1:] == [turns[0]] * 3


def _without_modules(rank):
    try:
        weight = torch.randn(3, 3, 1, 1, device="cuda", requires_grad=True)
        x = images()
        for _ in range(99):
            x = F.conv2d(x, weight)
    except torch.cuda.OutOfMemoryError as error:
        add_out_of_memory_advice(error)
        return str(error)


def test_a_model_without_module_calls_is_told_why_it_does_not_fit():
    for error in on_card(4 << 20, _without_modules)[0]:
        assert "4 ranks share this GPU" in error
        assert "only when they call an nn.Module" in error


def _failing(rank, spare):
    host.SPARE = spare
    try:
        train(rank, "synced")
    except Exception as error:
        add_out_of_memory_advice(error)
        raise SystemExit(str(error)) from None
    dist.barrier()


@pytest.mark.parametrize(
    "share, spare, message",
    [
        (0.02, 0, r"4 ranks share this GPU.* leave [\d.]+ GiB.* Use more GPUs"),
        (0.4, 1 << 50, r"host's memory is too small for activations.* GiB is left"),
    ],
    ids=["card", "host"],
)
def test_too_little_memory_ends_the_run_with_the_figures(share, spare, message):
    _, peak = on_a_large_card(train, "synced")
    with pytest.raises(AssertionError, match=message):
        on_card(share * peak, _failing, spare, timeout=30)
