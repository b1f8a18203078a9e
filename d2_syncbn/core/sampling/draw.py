"""Drawing an epoch from someone else's sampler, as a function of a seed and nothing else."""

import copy
import itertools
import random
from collections.abc import Iterable, Iterator, Sized
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils import data

from ..errors import InputError
from .seeds import derive_seed, seeded_rng

_KNOWN_TO_BE_SEEDABLE = (
    data.SequentialSampler,
    data.RandomSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
)
_DATA_ATTRIBUTES = ("data_source", "dataset")  # large, and never reordered by a sampler


def _parts(sampler: object, seen: set[int] | None = None) -> Iterator[Any]:
    """The sampler and the samplers nested in it, as far as they have attributes."""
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
    marks = ({"num_replicas", "rank"}, {"_world_size", "_rank"}, {"world_size", "rank"})
    return any(mark <= vars(part).keys() for part in _parts(sampler) for mark in marks)


def check_sampler(sampler: Any) -> None:
    """Refuse a sampler whose epochs would not be the same on all ranks."""
    name = type(sampler).__name__
    if shards_itself(sampler):
        raise InputError(
            f"{name} already shards its indices between ranks, and sharding twice would lose "
            "data. Wrap a sampler over the whole data set, such as RandomSampler."
        )
    if not isinstance(sampler, Sized):
        raise InputError(f"{name} has no len(). Pass a sized sampler or a sequence.")
    if isinstance(sampler, set | frozenset):
        raise InputError("A set's order can differ between processes. Pass sorted(items).")
    if len(sampler) == 0:
        raise InputError(f"The {name} is empty. Check the data set that it was built from.")
    if type(sampler) in (*_KNOWN_TO_BE_SEEDABLE, range, list, tuple, np.ndarray, torch.Tensor):
        return

    def probe() -> str:
        with drawing(sampler, seed=0, epoch=getattr(sampler, "epoch", 0)) as items:
            return repr(list(itertools.islice(items, 256)))

    first = probe()
    if any(probe() != first for _ in range(24 if len(sampler) < 256 else 1)):
        raise InputError(
            f"{name} gave different orders under one seed, so its randomness cannot be seeded and "
            "ranks would draw different epochs. Let it use the global generator of torch, NumPy "
            "or random, or one that it holds as an attribute; if it counts epochs, give it "
            "set_epoch()."
        )


def _stand_in(value: Any, seed: int) -> Any:
    """A seeded twin of a generator, or a copy of a container that may be shuffled in place."""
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


@contextmanager
def _in_epoch(sampler: Any, seed: int, epoch: int, *, keep_assigned: bool) -> Iterator[None]:
    """Seed all that the sampler may draw from and tell it the epoch; undo the seeding on exit."""

    def put_back(attributes: dict[str, Any], name: str, value: Any, twin: Any) -> None:
        if not keep_assigned or attributes.get(name) is twin:
            attributes[name] = value

    with ExitStack() as stack:
        stack.enter_context(seeded_rng(derive_seed(seed, epoch)))
        for number, part in enumerate(list(_parts(sampler))):
            for name, value in list(vars(part).items()):
                if name in _DATA_ATTRIBUTES:
                    continue
                twin = _stand_in(value, derive_seed(seed, epoch, number, name))
                if twin is not value:
                    vars(part)[name] = twin
                    stack.callback(put_back, vars(part), name, value, twin)
        if hasattr(sampler, "set_epoch"):
            sampler.set_epoch(epoch)
        yield


def forward_epoch(sampler: Any, *, seed: int, epoch: int) -> None:
    """Call the sampler's ``set_epoch``, which may shuffle, or change its length."""
    if hasattr(sampler, "set_epoch"):
        with _in_epoch(sampler, seed, epoch, keep_assigned=True):
            pass


@contextmanager
def drawing(sampler: Any, *, seed: int, epoch: int) -> Iterator[Iterator[Any]]:
    """Give an iterator over one epoch, to be used up inside the block.

    The global generators and the sampler's own are left as they were.
    """
    with _in_epoch(sampler, seed, epoch, keep_assigned=False):
        yield iter(sampler)


def draw_chunks(sampler: Any, *, seed: int, epoch: int, size: int) -> Iterator[list[Any]]:
    """One epoch in lists of ``size`` items. The caller must not draw random numbers meanwhile."""
    count = 0
    with drawing(sampler, seed=seed, epoch=epoch) as items:
        expected = len(sampler)
        while count <= expected and (chunk := list(itertools.islice(items, size))):
            count += len(chunk)
            yield chunk
    if count != expected:
        raise InputError(
            f"{type(sampler).__name__} has len() {expected} but yielded "
            f"{count if count < expected else 'more'} items. Make its __len__ match its __iter__."
        )
