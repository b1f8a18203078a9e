"""Four ranks on a simulated card that is too small for them give the bits of a large one."""

from functools import cache, partial

import pytest
import torch
import torch.distributed as dist
from on_a_card import LARGE, Counts, counts, images, network, on_card, train
from ranks import error_of
from reference import identical
from torch import nn
from torch.utils.checkpoint import checkpoint_sequential

from d2_syncbn import convert_sync_batchnorm, update_bn_stats
from d2_syncbn.core.memory import host
from d2_syncbn.core.memory.running_out import add_advice
from d2_syncbn.core.memory.sharing import current_card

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
    assert all(step.turns and step.emptied <= 4 and not step.parked for step in steps)


@pytest.mark.parametrize("kind, share", [("normalised", 0.35), ("synced", 0.4)])
def test_ranks_that_meet_in_mid_step_park_only_what_does_not_fit(kind, share):
    tight, need = steps_on(share, kind)
    assert all(step.parked and step.emptied <= 4 for step in tight)
    wider, _ = steps_on(0.8, kind)
    assert 0 < wider[-1].parked < 0.45 * need < tight[-1].parked


@pytest.mark.parametrize("kind", ["local", "normalised", "synced"])
def test_when_all_fits_nothing_is_paid(kind):
    steps, _ = steps_on(1.5, kind)  # the first step is taken in turns, to learn that
    assert not any(step.emptied or step.parked for step in steps)
    assert not any(step.turns for step in steps[1::3] + steps[2::3])


@pytest.mark.parametrize("kind, share", [("local", 0.35), ("synced", 0.45)])
def test_images_that_grow_after_all_had_fitted(kind, share):
    steps, _ = steps_on(share, kind, 0, (16, 16, 16, 48, 32, 48))
    assert steps[2] == Counts(0, 0, 0) != steps[5]


class Checkpointed(nn.Module):
    def __init__(self, layers, is_reentrant):
        super().__init__()
        self.layers = layers
        self.is_reentrant = is_reentrant

    def forward(self, x):
        x = self.layers[0](x)
        return checkpoint_sequential(self.layers[1:], 17, x, use_reentrant=self.is_reentrant)


def compiled(model):
    return torch.compile(model, backend="aot_eager", fullgraph=True)


@pytest.mark.parametrize(
    "prepare",
    [partial(Checkpointed, is_reentrant=False), partial(Checkpointed, is_reentrant=True), compiled],
    ids=["checkpoint", "reentrant", "compiled"],
)
def test_a_scripts_own_ways_to_save_activations(prepare):
    steps, _ = steps_on(0.7, "normalised", 3, None, prepare)
    assert steps[-1].parked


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


class Overwriting(nn.Module):
    def forward(self, x):
        y = x.exp()
        y += 1
        return y


def _writes_in_place(rank):
    model = nn.parallel.DistributedDataParallel(nn.Sequential(network()[:-3], Overwriting()))
    return error_of(model(images()).sum().backward), current_card().may_park()


def test_autograd_still_notices_a_write_to_a_saved_tensor():
    _, peak = on_a_large_card(train, "local")
    for error, has_hooks in on_card(0.5 * peak, _writes_in_place)[0]:
        assert has_hooks and "modified by an inplace operation" in error


def _failing(rank, spare):
    host.SPARE = spare
    try:
        train(rank, "synced")
    except Exception as error:
        add_advice(error)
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
