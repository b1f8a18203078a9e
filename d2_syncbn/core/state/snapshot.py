"""Remembering a model's state and putting it back."""

import operator
import pickle
import types
import weakref
from collections import OrderedDict, deque
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..origin import module_of
from .definition import GENERATORS, attributes_of, is_shared, is_wrappers_own
from .values import copy_of, overwrite, pickled, unequal

_ATOMS = {type(None), bool, int, float, str, bytes, torch.dtype, torch.device, torch.Size}
_HOLLOW = {dict, OrderedDict, set, list}  # most of a module's containers are empty ones of these
# The insides of these packages' objects mirror threads, processes and files, which cannot go back.
_LIVE = ("torch.utils.data", "threading", "queue", "multiprocessing", "_io", "logging")


class Attribute(str):
    """A step of a path that names an attribute. Any other step is a key or an index."""


def follow(value: Any, path: tuple[Any, ...]) -> Any:
    """What is at ``path`` in ``value``, or None."""
    try:
        for step in path:
            value = getattr(value, step) if type(step) is Attribute else value[step]
    except (LookupError, AttributeError, TypeError):
        return None
    return value


def replace_at(root: Any, path: tuple[Any, ...], value: Any) -> None:
    parent = follow(root, path[:-1])
    step = path[-1]
    if isinstance(parent, tuple):
        items = [*parent[:step], value, *parent[step + 1 :]]
        replace_at(root, path[:-1], getattr(parent, "_make", tuple)(items))
    elif type(step) is Attribute and parent is not None:
        setattr(parent, step, value)
    elif parent is not None:
        parent[step] = value


class Part(NamedTuple):
    """One object of the state that can change, and what it held when the snapshot was taken."""

    path: tuple[Any, ...]
    value: Any
    old: Any  # a shallow copy, or for an object that we cannot look into its pickle
    version: int = 0  # how often a tensor had been written to

    def has_changed(self) -> bool:
        """Whether a change shows without reading a tensor's values."""
        value = self.value
        old = self.old
        if type(old) is tuple:  # it was empty
            return bool(value)
        if isinstance(value, dict | list | deque | set):
            if len(value) != len(old):
                return True
            if isinstance(value, dict):
                same_values = all(map(operator.is_, value.values(), old.values()))
                return not same_values or value.keys() != old.keys()
            return value != old if isinstance(value, set) else any(map(operator.is_not, value, old))
        if isinstance(value, Tensor):
            return self.version != _version_of(value)
        if isinstance(value, np.ndarray):
            return (value.shape, value.tobytes()) != (old.shape, old.tobytes())
        return pickled(value) != old


def _version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


class Snapshot:
    """The state of a model at one moment.

    The state is kept by slot. A slot is an attribute of a module or a parameter, which is its
    ``__dict__`` unless TorchScript has compiled it.
    """

    def __init__(self, model: nn.Module) -> None:
        self._slots: dict[tuple[int, str], tuple[Any, str]] = {}  # each one's owner and name
        self._root: dict[tuple[int, str], Any] = {}  # each one's value, where paths start
        self._parts: list[Part] = []  # parents come before their children
        self._seen: set[int] = set()
        self._visit(model, ())

    def _changes(self) -> list[Part]:
        """The parts that have changed. This costs at most one host sync for each device."""
        changed = [part.has_changed() for part in self._parts]
        # A write through ``data`` leaves a tensor's version as it was.
        unsure = [n for n, part in enumerate(self._parts) if isinstance(part.old, Tensor)]
        unsure = [n for n in unsure if not changed[n]]
        pairs = [(self._parts[n].value, self._parts[n].old) for n in unsure]
        for n, differs in zip(unsure, unequal(pairs)):
            changed[n] = differs
        return [part for part, has_changed in zip(self._parts, changed) if has_changed]

    def restore(self) -> None:
        """Give the model back the state that it had, in the same objects where that is possible."""
        for key, (owner, name) in self._slots.items():
            if name != "__dict__":
                setattr(owner, name, self._root[key])
        for part in self._changes():
            if isinstance(part.value, GENERATORS):
                overwrite(part.value, pickle.loads(part.old))
            elif part.old is not None and not isinstance(part.old, bytes):
                overwrite(part.value, part.old)
        # An opaque object is restored by replacing it, so look up the one that the model holds now.
        for part in self._parts:
            if isinstance(part.old, bytes) and pickled(follow(self._root, part.path)) != part.old:
                replace_at(self._root, part.path, pickle.loads(part.old))

    def _add_slot(self, owner: Any, name: str) -> None:
        key = (id(owner), name)
        if key not in self._slots:
            self._root[key] = getattr(owner, name)
            self._slots[key] = owner, name
            self._visit(self._root[key], (key,))

    def _visit(self, value: Any, path: tuple[Any, ...]) -> None:
        if is_shared(value):
            self._visit_shared(value, path)
        elif isinstance(value, Tensor):
            self._parts.append(Part(path, value, copy_of(value), _version_of(value)))
        elif isinstance(value, np.ndarray):
            self._parts.append(Part(path, value, value.copy()))
        elif isinstance(value, GENERATORS):
            self._parts.append(Part(path, value, pickled(value)))
        elif isinstance(value, types.MethodType | partial) or id(value) in self._seen:
            return
        elif isinstance(value, dict | list | deque | set | tuple):
            self._visit_container(value, path)
        elif module_of(type(value)).startswith(_LIVE):
            return
        elif hasattr(value, "__dict__"):
            self._seen.add(id(value))
            self._visit(vars(value), (*path, Attribute("__dict__")))
        else:
            self._parts.append(Part(path, value, pickled(value)))

    def _visit_container(self, value: Any, path: tuple[Any, ...]) -> None:
        self._seen.add(id(value))
        is_dict = isinstance(value, dict)
        if is_dict:
            self._parts.append(Part(path, value, dict(value)))
        elif isinstance(value, set):
            self._parts.append(Part(path, value, set(value)))
        elif not isinstance(value, tuple):
            self._parts.append(Part(path, value, list(value)))
        for key, item in value.items() if is_dict else enumerate(value):
            kind = type(item)
            if kind in _HOLLOW and not item:
                self._parts.append(Part((*path, key), item, ()))
            elif kind not in _ATOMS and not (kind is tuple and _ATOMS.issuperset(map(type, item))):
                self._visit(item, (*path, key))

    def _visit_shared(self, value: Any, path: tuple[Any, ...]) -> None:
        if id(value) in self._seen or type(value) in weakref.ProxyTypes:
            return
        self._seen.add(id(value))
        if is_wrappers_own(value):
            for child in value.children() if isinstance(value, nn.Module) else ():
                self._visit_shared(child, path)
        elif isinstance(value, nn.Parameter):
            if vars(value):
                self._add_slot(value, "__dict__")
        elif isinstance(value, torch.jit.ScriptModule):
            for name in attributes_of(value):
                self._add_slot(value, name)
            for child in value.children():
                self._visit_shared(child, path)
        elif isinstance(value, nn.Module):
            self._add_slot(value, "__dict__")
