import hashlib
import itertools
import pickle
import random
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from ranks import run_ranks
from reference import identical
from torch.utils import data

from d2_syncbn import PaddedSampler


def joined(shards):
    return [item for row in zip(*shards) for item in row]


@given(st.integers(1, 90), st.integers(1, 9), st.integers(1, 5), st.booleans())
def test_the_union_is_the_draw_plus_the_least_padding(size, world, batch, drop_last):
    items, unit = [f"item{n % 7}" for n in range(size)], world * batch
    if drop_last and size < unit:
        with pytest.raises(ValueError, match="leaves nothing"):
            PaddedSampler(items, world, 0, batch_size=batch, drop_last=True)
        return
    options = {"batch_size": batch, "drop_last": drop_last}
    samplers = [PaddedSampler(items, world, rank, **options) for rank in range(world)]
    shards = [list(sampler) for sampler in samplers]
    total = size - size % unit if drop_last else size + -size % unit
    assert (
        [len(shard) for shard in shards] == [len(s) for s in samplers] == [total // world] * world
    )
    assert joined(shards) == list(itertools.islice(itertools.cycle(items), total))
    real = [
        x for s, shard in zip(samplers, shards) for n, x in enumerate(shard) if not s.is_padding(n)
    ]
    assert Counter(real) == Counter(items[:total])


def test_ignite_1191_100_weighted_samples_on_8_ranks():
    inner = data.WeightedRandomSampler(torch.arange(1.0, 101.0), 100)
    shards = [list(PaddedSampler(inner, 8, rank)) for rank in range(8)]
    draw = list(PaddedSampler(inner, 1, 0))
    assert [len(shard) for shard in shards] == [13] * 8
    assert Counter(joined(shards)) == Counter(draw + draw[:4])


class Shuffler:
    def __init__(self, kind, seed):
        self.kind, self.order = kind, list(range(50))
        self.numpy, self.legacy = np.random.default_rng(seed), np.random.RandomState(seed)
        self.python = random.Random(seed)

    def __len__(self):
        return 50

    def __iter__(self):
        sources = {"np": np.random, "random": random, "entropy": np.random.default_rng()}
        (sources.get(self.kind) or getattr(self, self.kind)).shuffle(self.order)
        return iter(self.order)


class ShufflesInSetEpoch(Shuffler):
    def set_epoch(self, epoch):
        super().__iter__()

    def __iter__(self):
        return iter(self.order)


def _epochs(rank):
    random.seed(rank)
    np.random.seed(rank)
    own = torch.Generator().manual_seed(rank)
    inners = [Shuffler(kind, rank) for kind in ("np", "random", "numpy", "legacy", "python")]
    inners += [ShufflesInSetEpoch(kind, rank) for kind in ("np", "numpy")]
    inners += [data.RandomSampler(range(50)), data.RandomSampler(range(50), generator=own)]
    inners.append(data.BatchSampler(data.RandomSampler(range(50), generator=own), 1, False))

    def states():
        numpy = np.random.get_state()[1].tolist()
        return random.getstate(), numpy, torch.get_rng_state(), own.get_state()

    before, results = states(), []
    for inner in inners:
        sampler, epochs = PaddedSampler(inner), []
        for epoch in (0, 1, 0):
            sampler.set_epoch(epoch)
            epochs.append(np.ravel(list(sampler)).tolist())
        results.append(epochs)
    assert identical(states(), before)
    return results


def test_all_ranks_draw_one_epoch_whatever_their_seeds():
    for by_rank in zip(*run_ranks(2, _epochs)):
        first, second, again = (joined(shards) for shards in zip(*by_rank))
        assert sorted(first) == sorted(second) == list(range(50))
        assert first == again != second


def order_digest(make_sampler):
    own = torch.Generator()
    inners = [Shuffler(kind, 0) for kind in ("np", "random", "numpy", "legacy", "python")]
    inners += [ShufflesInSetEpoch(kind, 0) for kind in ("np", "numpy")]
    inners.append(data.BatchSampler(Shuffler("python", 0), 5, False))
    inners.append(data.BatchSampler(data.SubsetRandomSampler(range(50), own), 5, False))
    inners += [Shrinking(), data.BatchSampler(Shrinking(), 5, False)]
    orders = []
    for inner in inners:
        sampler = make_sampler(inner, 2, 1)
        state = {"version": 1, "seed": 9, "epoch": 0, "size": len(inner), "consumed": 4}
        sampler.load_state_dict(state)
        orders.append(list(sampler))
        sampler.set_epoch(3)
        orders.append(list(sampler))
    return hashlib.sha256(repr(orders).encode()).hexdigest()[:16]


def test_saved_states_give_the_orders_of_the_first_release():
    assert order_digest(PaddedSampler) == "7228782e36108f98"


class Shrinking(Shuffler):
    def __init__(self):
        super().__init__("python", 0)

    def set_epoch(self, epoch):
        self.epoch, self.order = epoch, list(range(50 - 10 * epoch))

    def __len__(self):
        return len(self.order)


def test_set_epoch_may_change_the_length():
    inner = Shrinking()
    sampler = PaddedSampler(inner)
    sampler.set_epoch(2)
    assert inner.epoch == 2
    assert len(sampler) == 30
    assert sorted(sampler) == list(range(30))
    with pytest.raises(ValueError, match=r"has len\(\) 30, but epoch 0 has 50"):
        list(PaddedSampler(inner))


def test_a_sampler_is_probed_twice_and_never_changed():
    unchanged = []

    class Watched(Shuffler):
        def __iter__(self):
            unchanged.append(all(vars(inner)[name] is value for name, value in before.items()))
            return super().__iter__()

    inner = Watched("python", 0)
    before, pickled = dict(vars(inner)), pickle.dumps(vars(inner))
    list(PaddedSampler(inner))
    assert unchanged == [True] * 3
    assert pickle.dumps(vars(inner)) == pickled


def _use(rank, fresh, loaded):
    return list(fresh), len(fresh), fresh.total_size, list(loaded)


def test_a_sampler_made_before_the_process_group_shards_itself():
    fresh, loaded = PaddedSampler(range(6)), PaddedSampler(range(6))
    loaded.load_state_dict(PaddedSampler(range(6), 2, 0).state_dict(consumed=1))
    assert run_ranks(2, _use, fresh, loaded) == [
        ([0, 2, 4], 3, 6, [2, 4]),
        ([1, 3, 5], 3, 6, [3, 5]),
    ]


def test_set_epoch_is_forwarded():
    class Rotating(list):
        def set_epoch(self, epoch):
            self[:] = np.roll(range(4), epoch).tolist()

    sampler = PaddedSampler(Rotating(range(4)))
    sampler.set_epoch(1)
    assert list(sampler) == [3, 0, 1, 2]


@pytest.mark.parametrize("workers", [0, 1])
def test_resume_in_mid_epoch(workers):
    def make(seed):
        return PaddedSampler(data.RandomSampler(range(41)), 2, 1, seed=seed, batch_size=2)

    sampler = make(5)
    sampler.set_epoch(3)
    whole = list(sampler)
    loader = iter(data.DataLoader(range(41), 2, sampler=sampler, num_workers=workers))
    head = [*next(loader).tolist(), *next(loader).tolist()]
    resumed = make(0)
    resumed.load_state_dict(sampler.state_dict(consumed=4) if workers else sampler.state_dict())
    resumed.set_epoch(3)
    assert head + list(resumed) == whole == list(resumed)
    with pytest.raises(ValueError, match="format version 2"):
        resumed.load_state_dict({**sampler.state_dict(), "version": 2})


class WrongLength:
    def __init__(self, items):
        self.items = items

    def __len__(self):
        return 5

    def __iter__(self):
        return iter(self.items)


class CountsEpochs(WrongLength):
    passes = 0

    def __iter__(self):
        yield from np.roll(self.items, self.passes).tolist()
        self.passes += 1


class Cycle:
    """An endless iterator, as class-aware samplers have one for each class."""

    def __init__(self, items):
        self.items, self.left = list(items), []

    def __iter__(self):
        return self

    def __next__(self):
        self.left = self.left or random.sample(self.items, len(self.items))
        return self.left.pop()


class ClassAware:
    def __init__(self):
        self.cycles = self.new_cycles()

    def new_cycles(self):
        return [Cycle(range(3)), Cycle(range(3, 40))]

    def __len__(self):
        return 20

    def __iter__(self):
        return (next(self.cycles[n % 2]) for n in range(20))


class AsAdvised(ClassAware):
    def __iter__(self):
        self.cycles = self.new_cycles()
        return super().__iter__()


def test_the_advice_for_a_sampler_of_endless_iterators_works():
    with pytest.raises(ValueError, match="create and shuffle those in __iter__"):
        PaddedSampler(ClassAware())
    seen = set()
    for epoch in range(30):
        samplers = [PaddedSampler(AsAdvised(), 2, 0), PaddedSampler(AsAdvised(), 2, 1)]
        samplers.append(PaddedSampler(AsAdvised(), 1, 0))
        for sampler in samplers:
            sampler.set_epoch(epoch)
        *shards, whole = map(list, samplers)
        assert joined(shards) == whole
        seen.update(whole)
    assert seen == set(range(40))


class Uncopyable(WrongLength):
    def __reduce_ex__(self, protocol):
        raise TypeError("it holds a connection")


@pytest.mark.parametrize(
    "arguments, cause",
    [
        (([],), "empty"),
        (([1], 2, 2), "rank is 2"),
        ((iter([1]),), "no len"),
        ((WrongLength(range(4)),), "yielded 4"),
        ((WrongLength(range(10**12)),), "yielded more"),
        ((data.DistributedSampler(range(9), 2, 0),), "already shards"),
        ((Shuffler("entropy", 0),), "cannot be seeded"),
        ((data.BatchSampler(CountsEpochs(range(5)), 1, False),), "if it counts epochs"),
        ((PaddedSampler(range(9), 2, 0),), "already shards"),
        ((Uncopyable(range(5)),), "__copy__"),
    ],
)
def test_bad_samplers_are_refused(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        list(PaddedSampler(*arguments))


def test_detectron2s_samplers_are_refused():
    pytest.importorskip("detectron2")
    from detectron2.data.samplers import InferenceSampler, TrainingSampler

    for sampler in (TrainingSampler(4), InferenceSampler(4)):
        with pytest.raises(ValueError, match="already shards"):
            PaddedSampler(sampler)


@pytest.mark.parametrize("has_generator", [False, True])
def test_torchs_plain_shuffle_gives_what_its_own_iterator_would(has_generator):
    def share(kind):
        source = kind(range(9001), generator=torch.Generator() if has_generator else None)
        sampler = PaddedSampler(source, 4, 3, batch_size=2, seed=5)
        sampler.set_epoch(2)
        return list(sampler)

    assert share(data.RandomSampler) == share(type("Iterated", (data.RandomSampler,), {}))
