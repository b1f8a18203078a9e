import torch.distributed as dist
from ranks import error_of, run_ranks

from d2_syncbn import new_sync_group


def _groups(rank):
    groups = [new_sync_group(), new_sync_group(2), new_sync_group(ranks=[[3, 0], [1, 2]])]
    count = dist.get_pg_count()
    assert new_sync_group(ranks=[[2, 3], [0, 1]]) is groups[1]
    assert dist.get_pg_count() == count
    return [dist.get_process_group_ranks(group) for group in groups]


def test_groups_by_size_and_by_ranks_are_cached():
    results = run_ranks(4, _groups)
    assert results[0] == [[0, 1, 2, 3], [0, 1], [0, 3]]
    assert results[2] == [[0, 1, 2, 3], [2, 3], [1, 2]]


def _errors(rank):
    return [
        error_of(new_sync_group, 3),
        error_of(new_sync_group, ranks=[[0, 1], [1, 2, 3]]),
        error_of(new_sync_group, ranks=[[0, 1], [2]]),
        error_of(new_sync_group, 4 if rank == 2 else 2),
        error_of(new_sync_group, 3 if rank == 1 else 2),
        error_of(new_sync_group, ranks=[0, 1, 2, 3]),
    ]


def test_bad_arguments_give_an_error_on_every_rank():
    causes = ["1, 2, 4", "overlapping ranks: 1", "missing ranks: 3", "different arguments"]
    for errors in run_ranks(4, _errors):
        for error, cause in zip(errors, [*causes, "does not divide", "one list of ranks"]):
            assert "InputError" in error
            assert cause in error


def test_without_a_process_group():
    assert new_sync_group() is None
    assert "does not divide 1" in error_of(new_sync_group, 2)
