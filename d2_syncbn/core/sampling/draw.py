"""Drawing an epoch from someone else's sampler, as a function of a seed and nothing else.

Each epoch is drawn from a shallow copy of the sampler that holds freshly seeded generators, while
the global generators are seeded too. So a draw leaves the user's sampler as it was.
"""

import copy
import itertools
import random
from collections import deque
from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils import data

from ..errors import InputError, describe
from .seeds import derive_seed, seeded_rng

_SEQUENCES = (range, list, tuple, np.ndarray, torch.Tensor, data.SequentialSampler)
_TORCH_SAMPLERS = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)
_DATA_ATTRIBUTES = ("data_source", "dataset")  # large, and never reordered by a sampler
# A sampler that keeps both a number of shards and its own shard's index is taken to shard itself.
_SHARD_COUNTS = {"num_replicas", "world_size", "num_processes", "num_shards"}
_SHARD_INDICES = {"rank", "global_rank", "process_index", "shard_id", "shard_index"}


def _parts(sampler: object, seen: set[int] | None = None) -> Iterator[Any]:
    """The sampler and those nested in it.

    A nested sampler's seed comes from its place in this order, so changing it breaks resuming.
    """
    seen = set() if seen is None else seen
    if not hasattr(sampler, "__dict__") or id(sampler) in seen:
        return
    seen.add(id(sampler))
    yield sampler
    for name, value in list(vars(sampler).items()):
        is_data = name in _DATA_ATTRIBUTES or isinstance(value, data.Dataset | torch.Tensor)
        if isinstance(value, Iterable) and not is_data:
            yield from _parts(value, seen)


def shards_itself(sampler: object) -> bool:
    attributes = [{name.lstrip("_") for name in vars(part)} for part in _parts(sampler)]
    return any(names & _SHARD_COUNTS and names & _SHARD_INDICES for names in attributes)


def check_sampler(sampler: Any) -> None:
    """Refuse a sampler whose epochs would not be the same on all ranks."""
    name = type(sampler).__name__
    if shards_itself(sampler):
        raise InputError(
            f"{name} already shards its indices between ranks, and sharding twice would lose "
            "data. Wrap a sampler over the entire data set, such as RandomSampler."
        )
    if not isinstance(sampler, Sized):
        raise InputError(f"{name} has no len(). Pass a sized sampler or a sequence.")
    if isinstance(sampler, set | frozenset):
        raise InputError("A set's order can differ between processes. Pass sorted(items).")
    if len(sampler) == 0:
        raise InputError(f"The {name} is empty. Check the data set that it was built from.")
    if type(sampler) not in _SEQUENCES + _TORCH_SAMPLERS and not _repeats_its_order(sampler):
        raise InputError(
            f"{name} gave different orders under one seed, so its order cannot be seeded and "
            "ranks would draw different epochs. Let it use the global generator of torch, NumPy "
            "or random, or one that it holds as an attribute, and let it keep nothing from one "
            "epoch to the next: if it cycles through endless iterators, create and shuffle those "
            "in __iter__, and if it counts epochs, give it set_epoch()."
        )


def _repeats_its_order(sampler: Any) -> bool:
    """Draw one epoch twice. The second draw starts from any counters that the first advanced."""
    epoch = getattr(sampler, "epoch", 0)
    first = _SeededCopy(sampler, 0, epoch)
    second = _SeededCopy(sampler, 0, epoch)
    with first.in_epoch() as drawn:
        items = iter(drawn)
        head = repr(list(itertools.islice(items, 256)))
        deque(itertools.islice(items, len(drawn)), maxlen=0)  # a counter may advance at the end
    for used, fresh in zip(first.copies.values(), second.copies.values()):
        vars(fresh).update({k: v for k, v in vars(used).items() if isinstance(v, int)})
    with second.in_epoch() as drawn:
        return repr(list(itertools.islice(drawn, 256))) == head


def _stand_in(value: Any, seed: int) -> Any:
    """A seeded generator in place of a generator, and a copy in place of a list, array or dict."""
    if isinstance(value, torch.Generator):
        return torch.Generator(value.device).manual_seed(seed)
    if isinstance(value, np.random.Generator):
        return np.random.default_rng(seed)
    if isinstance(value, np.random.RandomState):
        return np.random.RandomState(seed % 2**32)
    if type(value) is random.Random:
        return random.Random(seed)
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, list):
        nested = bool(value) and isinstance(value[0], list | np.ndarray)
        return [copy.copy(item) for item in value] if nested else copy.copy(value)
    if isinstance(value, dict):
        twin = copy.copy(value)
        twin.update({k: copy.copy(v) for k, v in value.items() if isinstance(v, list | np.ndarray)})
        return twin
    return value


def _copy(part: Any) -> Any:
    try:
        return copy.copy(part)
    except (TypeError, RecursionError) as error:
        raise InputError(
            f"Epochs are drawn from a copy of the sampler, and copy.copy fails on its "
            f"{type(part).__name__} ({describe(error)}). Give that class a __copy__ method."
        ) from None


class _SeededCopy:
    """Shallow copies of a sampler and those nested in it, with generators seeded for one epoch."""

    def __init__(self, sampler: Any, seed: int, epoch: int) -> None:
        self._seed = seed
        self._epoch = epoch
        parts = list(_parts(sampler))
        # Iterables without a length, such as open files, are shared with the original.
        self.copies = {id(part): _copy(part) for part in parts if isinstance(part, Sized)}
        self._sampler = self.copies.get(id(sampler), sampler)
        for number, part in enumerate(parts):
            for name, value in vars(part).items():
                if id(part) in self.copies and name not in _DATA_ATTRIBUTES:
                    value = _stand_in(value, derive_seed(seed, epoch, number, name))
                    vars(self.copies[id(part)])[name] = self.copies.get(id(value), value)

    @contextmanager
    def in_epoch(self) -> Iterator[Any]:
        """Give the copy after its ``set_epoch``. The global generators are seeded in the block."""
        with seeded_rng(derive_seed(self._seed, self._epoch)):
            if hasattr(self._sampler, "set_epoch"):
                self._sampler.set_epoch(self._epoch)
            yield self._sampler


def forward_epoch(sampler: Any, *, seed: int, epoch: int) -> None:
    """Give the sampler the attributes that its ``set_epoch`` assigns, such as a new length.

    It runs on a copy, because a shuffle in place would make later epochs depend on this one.
    """
    if not hasattr(sampler, "set_epoch"):
        return
    seeded = _SeededCopy(sampler, seed, epoch)
    originals = {id(p): p for p in _parts(sampler)}
    before = {key: dict(vars(part)) for key, part in seeded.copies.items()}
    with seeded.in_epoch():
        for key, part in seeded.copies.items():
            for name, value in vars(part).items():
                if name not in before[key] or value is not before[key][name]:
                    vars(originals[key])[name] = value


def draw_chunks(sampler: Any, *, seed: int, epoch: int, size: int) -> Iterator[list[Any]]:
    """One epoch in lists of ``size`` items. The caller must not draw random numbers meanwhile."""
    count = 0
    with _SeededCopy(sampler, seed, epoch).in_epoch() as drawn:
        items = iter(drawn)
        expected = len(drawn)
        while count <= expected:
            chunk = list(itertools.islice(items, size))
            if not chunk:
                break
            count += len(chunk)
            yield chunk
    if count != expected:
        raise InputError(
            f"{type(sampler).__name__} has len() {expected} but yielded "
            f"{count if count < expected else 'more'} items. Make its __len__ match its __iter__."
        )


def draw_permutation(sampler: Any, *, seed: int, epoch: int) -> np.ndarray | None:
    """The epoch of torch's plain ``RandomSampler`` as an array, and None for any other sampler.

    That sampler makes a list of all its indices, of which a rank needs only its own.
    """
    is_plain = type(sampler) is data.RandomSampler and not sampler.replacement
    if not is_plain or len(sampler) != len(sampler.data_source):
        return None
    with _SeededCopy(sampler, seed, epoch).in_epoch() as drawn:
        generator = drawn.generator
        if generator is None:
            own_seed = int(torch.empty((), dtype=torch.int64).random_())
            generator = torch.Generator().manual_seed(own_seed)
        return torch.randperm(len(sampler), generator=generator).numpy()
