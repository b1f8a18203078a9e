"""Ranks that would draw different epochs get an error, without a collective."""

import torch
import torch.distributed as dist
from ranks import error_of, run_ranks
from torch.utils.data import SubsetRandomSampler

from d2_syncbn import PaddedSampler


def shuffled(seed):
    order = torch.randperm(100, generator=torch.Generator().manual_seed(seed))
    return SubsetRandomSampler(order)


def _in_turn(rank, inner_seed, seed):
    """Rank 0 draws while rank 1 waits, so a collective would hang."""
    sampler = PaddedSampler(shuffled(inner_seed * rank), seed=seed * rank)
    if rank == 1:
        dist.barrier()
    error = error_of(list, sampler)
    if rank == 0:
        dist.barrier()
    return error


def test_a_sampler_that_each_rank_has_built_under_its_own_seed_is_refused():
    _, error = run_ranks(2, _in_turn, 1, 0)
    assert "was built differently on each rank" in error


def test_a_seed_for_each_rank_is_refused():
    _, error = run_ranks(2, _in_turn, 0, 1)
    assert "the same seed on all ranks" in error


def _several_samplers(rank):
    def draw(seed):
        return [int(index) for index in PaddedSampler(shuffled(seed))]

    if rank == 0:
        draw(7)
    dist.barrier()
    return [draw(seed) for seed in (1, 2)]


def test_a_sampler_that_only_one_rank_has_is_compared_with_no_other():
    for first, second in zip(*run_ranks(2, _several_samplers)):
        assert sorted(first + second) == list(range(100))
