import pytest
import torch
from ranks import error_of, run_ranks
from reference import identical

from d2_syncbn import gather_samples


def result(n):
    return {"boxes": torch.full((n, 4), n), "losses": {"l1": torch.tensor(n / 2)}, "tags": [[], n]}


def _gather(rank):
    from detectron2.structures import Instances

    ids = [[10, 0], [], [torch.tensor(2), 0]][rank]
    mine = {i: result(int(i)) for i in ids}
    instances = gather_samples({f"image{rank}": Instances((4, 5), scores=torch.ones(rank))})
    errors = [
        error_of(gather_samples, mine, expected_ids=[0, 2, 7, 10]),
        error_of(gather_samples, mine, expected_ids=[0, 2]),
        error_of(gather_samples, {0: (lambda: 0) if rank == 2 else 0}),
    ]
    return gather_samples(mine, expected_ids=[10, 2, 0]), list(map(len, instances.values())), errors


def test_structure_is_kept_duplicates_go_and_errors_reach_all_ranks():
    pytest.importorskip("detectron2")
    for gathered, lengths, errors in run_ranks(3, _gather):
        assert identical(gathered, {n: result(n) for n in (0, 2, 10)})
        assert lengths == [0, 1, 2]
        assert "missing ids: 7." in errors[0]
        assert "not in the data set: 10." in errors[1]
        assert "lambda" in errors[2]


class Holder:
    def __init__(self, tensor):
        self.tensor = tensor


def large(rank):
    return torch.arange(1_000_000.0).view(1000, 1000) + rank


def _gather_slices(rank):
    mine = large(rank)
    slices = mine[rank], Holder(mine[:, 7]), mine[5, 5], mine.requires_grad_()[:0]
    return {
        sample: [(t.tolist(), t.untyped_storage().nbytes()) for t in (row, held.tensor, one, none)]
        for sample, (row, held, one, none) in gather_samples({rank: slices}).items()
    }


def test_a_slice_travels_without_the_tensor_that_it_views():
    expected = {
        n: [(t.tolist(), t.nbytes) for t in (full[n], full[:, 7], full[5, 5], full[:0])]
        for n, full in enumerate(map(large, range(2)))
    }
    assert run_ranks(2, _gather_slices) == [expected] * 2


def test_a_sparse_tensor_arrives_as_it_is():
    assert torch.equal(gather_samples({0: torch.eye(3).to_sparse()})[0].to_dense(), torch.eye(3))
