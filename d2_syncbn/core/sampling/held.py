"""Seeding the random generators that an object holds, as albumentations' transforms do."""

import copy
import gc
import random
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from ..state.definition import GENERATORS
from ..state.values import overwrite
from .seeds import derive_seed

_MAX_ITEMS = 1000  # a longer container holds data
_ENTRY_POINTS = ("__call__", "__getitem__")
_SKIPPED = (type, ModuleType, FrameType, Iterator, random.SystemRandom)


def _held_by(value: Any) -> list[Any]:
    kind = type(value)
    if kind is FunctionType:
        names = value.__code__.co_names
        used = [value.__globals__[name] for name in names if name in value.__globals__]
        return [value.__closure__, value.__defaults__, value.__kwdefaults__, *used]
    if issubclass(kind, dict | list | tuple | set) and len(value) > _MAX_ITEMS:
        return []
    methods = [vars(base).get(name) for base in kind.__mro__ for name in _ENTRY_POINTS]
    return [*gc.get_referents(value), *methods]


def held_generators(*roots: Any) -> list[Any]:
    """Those on the CPU in attributes, containers, closures and the globals that functions name."""
    found = []
    seen = {}  # it keeps the objects alive, so that no id is used again
    left = deque(roots)
    while left:
        value = left.popleft()
        kind = type(value)
        if id(value) in seen or issubclass(kind, _SKIPPED):
            continue
        seen[id(value)] = value
        if not issubclass(kind, GENERATORS):
            left += _held_by(value)
        elif not isinstance(value, torch.Generator) or value.device.type == "cpu":
            found.append(value)
    return found


def seed_held(generators: Sequence[Any], seed: int) -> None:
    for number, generator in enumerate(generators):
        own = derive_seed(seed, "held", number)
        if isinstance(generator, torch.Generator):
            generator.manual_seed(own)
        elif isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(own).state
        else:
            generator.seed(own % 2**32)


@contextmanager
def preserved(generators: Sequence[Any]) -> Iterator[None]:
    """Put their states back on exit, since other code may draw from them too."""
    # A deep copy of Python's generator would visit each of its 625 numbers.
    copies = [
        copy.copy(g) if isinstance(g, random.Random) else copy.deepcopy(g) for g in generators
    ]
    try:
        yield
    finally:
        for generator, before in zip(generators, copies):
            overwrite(generator, before)
