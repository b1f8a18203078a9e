"""Models with the habits of real ones compute on virtual ranks what they do on real ranks."""

import random
import warnings

import pytest
import torch
import torch.distributed as dist
from habits import HABITS
from ranks import run_ranks
from reference import identical
from torch import nn
from torch.testing import assert_close

from d2_syncbn import PaddedSampler, VirtualRanks
from d2_syncbn.core.sampling.seeds import derive_seed, seed_rng

RANKS, STEPS = 4, 3
DRAWN = [random.Random(seed).choices(sorted(HABITS), k=3) for seed in range(8)]
MODELS = [*([name] for name in HABITS), *DRAWN]


def loss_of(model, batch):
    x = model[0](batch)
    for layer in model[1:]:
        x = layer(x).tanh() + x / 2
    return x.square().mean()


def batch_of(rank, step):
    generator = torch.Generator().manual_seed(10 * step + rank)
    return torch.randn(3, 4, generator=generator, dtype=torch.float64) + rank / 2


def train(names, make_step):
    """Each step's losses by rank, and the state at the end."""
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    model = nn.Sequential(nn.Linear(4, 4), *(HABITS[name]() for name in names))
    step, each = make_step(model)
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.02), []
    for number in range(STEPS):
        optimizer.zero_grad()
        losses.append(step(number))
        optimizer.step()
        for habit in model[1:]:
            habit.between_steps(number)
        each(lambda model, n=number: [habit.on_each_rank(n) for habit in model[1:]])
    return losses, {
        name: value.flatten()[:20].clone() for name, value in model.state_dict().items()
    }


def _on_real_ranks(rank):
    def make_step(model):
        def step(number):
            seed_rng(derive_seed(number, rank))
            (loss := loss_of(model, batch_of(rank, number))).backward()
            for gradient in (p.grad for p in model.parameters() if p.grad is not None):
                dist.all_reduce(gradient.div_(RANKS))
            return {rank: loss.detach()}

        return step, lambda function: function(model)

    warnings.simplefilter("ignore")  # torch 2.14 deprecates its differentiable collectives
    return [train(names, make_step) for names in MODELS]


def _on_virtual_ranks(rank):
    if dist.get_world_size() == 1:
        dist.destroy_process_group()

    def make_step(model):
        ranks = VirtualRanks(model, RANKS)

        def step(number):
            batches = [batch_of(hosted, number) for hosted in ranks.hosted]
            return dict(zip(ranks.hosted, ranks.backward(loss_of, batches, seed=(number,))))

        return step, ranks.each

    warnings.simplefilter("ignore")
    return [train(names, make_step) for names in MODELS]


def joined(by_process):
    """For each model, all ranks' losses and rank 0's state."""
    return [
        ([{k: v for part in step for k, v in part.items()} for step in zip(*losses)], states[0])
        for losses, states in (zip(*model) for model in zip(*by_process))
    ]


@pytest.fixture(scope="module")
def results():
    virtual = [joined(run_ranks(processes, _on_virtual_ranks)) for processes in (1, 2, 3)]
    return list(zip(joined(run_ranks(RANKS, _on_real_ranks)), *virtual))


def test_each_habit_and_drawn_mixes_of_them(results):
    for names, (real, alone, *others) in zip(MODELS, results, strict=True):
        assert_close(alone, real, atol=1e-10, rtol=1e-10, msg=lambda text, n=names: f"{n}: {text}")
        assert identical(others, [alone] * 2), names
        assert len({loss.item() for loss in real[0][-1].values()}) == RANKS


def test_a_frozen_encoder_is_in_memory_once():
    model = HABITS["TeacherOfAHook"]()
    ranks = VirtualRanks(model, 3)
    for step in range(2):
        ranks.backward(lambda model, x: model(x).sum(), [torch.ones(2, 4)] * 3)
        nn.init.normal_(model.student[0].weight)
        model.between_steps(step)
    addresses = ranks.each(lambda model: torch._C._data_address(model.teacher[0].weight))
    assert len(set(addresses)) == 1


def test_a_sampler_must_be_built_inside_the_rank_that_uses_it():
    ranks, outside = VirtualRanks(nn.Linear(1, 1), 2), PaddedSampler(range(4))
    assert ranks.each(lambda _: list(PaddedSampler(range(4)))) == [[0, 2], [1, 3]]
    with pytest.raises(ValueError, match="built outside the virtual ranks"):
        ranks.each(lambda _: list(outside))
