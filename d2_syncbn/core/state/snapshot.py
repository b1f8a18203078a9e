"""Remembering a model's state, finding what has changed in it, and putting it back."""

import operator
import pickle
import types
import weakref
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..origin import module_of
from .definition import GENERATORS, attributes_of, is_shared, is_wrappers_own
from .values import copy_of, is_plain, overwrite, pickled, unequal

ATOMS = {type(None), bool, int, float, str, bytes, torch.dtype, torch.device, torch.Size}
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


class _Version(NamedTuple):
    """What tells, without reading a tensor's values, that it has changed."""

    writes: int
    requires_grad: bool


class Part(NamedTuple):
    """One object of the state that can change, and what it held when the snapshot was taken."""

    path: tuple[Any, ...]
    value: Any
    old: Any  # a shallow copy, or for an object that we cannot look into its pickle
    version: Any = None  # a tensor's `_Version`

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
            if old is None:
                return self.version.requires_grad != value.requires_grad
            return self.version != _version_of(value)
        if isinstance(value, np.ndarray):
            return unequal([(value, old)])[0]
        return pickled(value) != old


def _version_of(tensor: Tensor) -> _Version:
    writes = 0 if tensor.is_inference() else tensor._version
    return _Version(writes, tensor.requires_grad)


class Snapshot:
    """The state of a model at one moment.

    The state is kept by slot. A slot is an attribute of an object that all ranks share, such as a
    module's ``__dict__``. Giving each slot another value gives the model another rank's state.

    Args:
        with_hooks: also take in the variables of the model's hooks and stored functions.
        is_read_only: picks the containers and arrays that are shared, and so not looked into.

    Attributes:
        slots: each slot's owner and attribute name, by its key.
        root: each slot's value, by its key. Paths start here.
        shared: the objects that are not part of the state, by their id.
        parts: parents come before their children.
        kinds: the classes of the state's objects, apart from plain data.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        with_hooks: bool = False,
        is_read_only: Callable[[Any], bool] = lambda value: False,
    ) -> None:
        self.slots: dict[tuple[int, str], tuple[Any, str]] = {}
        self.root: dict[tuple[int, str], Any] = {}
        self.shared: dict[int, Any] = {}
        self.parts: list[Part] = []
        self.kinds: set[type] = set()
        self._is_read_only = is_read_only
        self._seen: set[int] = set()
        self._callables: list[tuple[Any, tuple[Any, ...]]] = []
        self._visit(model, (), True)
        if with_hooks:
            for function, path in self._callables:  # last, as they may refer to the modules' state
                self._visit_callable(function, path)

    def changes(self) -> list[Part]:
        """The parts that have changed. This costs at most one host sync for each device."""
        changed = [part.has_changed() for part in self.parts]
        # A write through ``data`` leaves a tensor's version as it was.
        unsure = [n for n, part in enumerate(self.parts) if isinstance(part.old, Tensor)]
        unsure = [n for n in unsure if not changed[n]]
        pairs = [(self.parts[n].value, self.parts[n].old) for n in unsure]
        for n, differs in zip(unsure, unequal(pairs)):
            changed[n] = differs
        return [part for part, has_changed in zip(self.parts, changed) if has_changed]

    def restore(self) -> None:
        """Give the model back the state that it had, in the same objects where that is possible."""
        for key, (owner, name) in self.slots.items():
            if name != "__dict__":
                setattr(owner, name, self.root[key])
        for part in self.changes():
            if isinstance(part.value, GENERATORS):
                overwrite(part.value, pickle.loads(part.old))
            elif part.old is not None and not isinstance(part.old, bytes):
                overwrite(part.value, part.old)
        # An opaque object is restored by replacing it, so look up the one that the model holds now.
        for part in self.parts:
            if isinstance(part.old, bytes) and pickled(follow(self.root, part.path)) != part.old:
                replace_at(self.root, part.path, pickle.loads(part.old))

    def unique_tensors(self) -> Iterator[Tensor]:
        """The state's plain tensors that share their memory with no other."""
        found = {id(p.value): p.value for p in self.parts if isinstance(p.old, Tensor)}
        tensors = [tensor for tensor in found.values() if is_plain(tensor)]
        counts = Counter(tensor.untyped_storage() for tensor in tensors)
        return (tensor for tensor in tensors if counts[tensor.untyped_storage()] == 1)

    def _add_slot(self, owner: Any, name: str, deep: bool) -> None:
        self.shared[id(owner)] = owner
        key = (id(owner), name)
        if key not in self.slots:
            with suppress(ValueError):  # a closure's variable has no value yet
                self.root[key] = getattr(owner, name)
                self.slots[key] = owner, name
                self._visit(self.root[key], (key,), deep)

    def _visit(self, value: Any, path: tuple[Any, ...], deep: bool) -> None:
        """Without ``deep``, objects other than containers, tensors and generators are shared."""
        self.kinds.add(type(value))
        if is_shared(value):
            self._visit_shared(value, path)
        elif self._is_read_only(value):
            self.shared[id(value)] = value
        elif isinstance(value, Tensor):
            self.parts.append(Part(path, value, copy_of(value), _version_of(value)))
        elif isinstance(value, np.ndarray):
            self.parts.append(Part(path, value, value.copy()))
        elif isinstance(value, GENERATORS):
            self.parts.append(Part(path, value, pickled(value)))
        elif isinstance(value, types.MethodType | partial):
            self._callables.append((value, path))
        elif id(value) in self._seen or id(value) in self.shared:
            return
        elif isinstance(value, dict | list | deque | set | tuple):
            self._visit_container(value, path, deep)
        elif not deep:
            self.shared[id(value)] = value
        elif module_of(type(value)).startswith(_LIVE):
            return
        elif hasattr(value, "__dict__"):
            self._seen.add(id(value))
            self._visit(vars(value), (*path, Attribute("__dict__")), deep)
        else:
            self.parts.append(Part(path, value, pickled(value)))

    def _visit_container(self, value: Any, path: tuple[Any, ...], deep: bool) -> None:
        self._seen.add(id(value))
        is_dict = isinstance(value, dict)
        if is_dict:
            self.parts.append(Part(path, value, dict(value)))
        elif isinstance(value, set):
            self.parts.append(Part(path, value, set(value)))
        elif not isinstance(value, tuple):
            self.parts.append(Part(path, value, list(value)))
        for key, item in value.items() if is_dict else enumerate(value):
            kind = type(item)
            if kind in _HOLLOW and not item:
                self.parts.append(Part((*path, key), item, ()))
            elif kind not in ATOMS and not (kind is tuple and ATOMS.issuperset(map(type, item))):
                self._visit(item, (*path, key), deep)

    def _visit_shared(self, value: Any, path: tuple[Any, ...]) -> None:
        is_new = id(value) not in self.shared
        self.shared[id(value)] = value
        if type(value) in weakref.ProxyTypes:
            return
        if is_wrappers_own(value):
            if is_new and isinstance(value, nn.Module):
                for child in value.children():
                    self._visit_shared(child, path)
        elif isinstance(value, nn.Parameter):
            self.parts.append(Part(path, value, None, _version_of(value)))  # it may be frozen later
            if vars(value):
                self._add_slot(value, "__dict__", True)
        elif is_new and isinstance(value, torch.jit.ScriptModule):
            for name in attributes_of(value):
                self._add_slot(value, name, True)
            for child in value.children():
                self._visit_shared(child, path)
        elif is_new and isinstance(value, nn.Module):
            self._add_slot(value, "__dict__", True)
        elif is_new and isinstance(value, types.FunctionType):
            self._callables.append((value, path))

    def _visit_callable(self, function: Any, path: tuple[Any, ...]) -> None:
        """Add the variables of a hook or stored function, but not the objects that they lead to."""
        if isinstance(function, partial):
            for name in ("func", "args", "keywords"):
                self._visit(getattr(function, name), (*path, Attribute(name)), False)
        elif isinstance(function, types.MethodType):
            self.shared[id(function.__func__)] = function.__func__
            self._visit_owner(function.__self__, (*path, Attribute("__self__")))
        elif not _is_library(function):
            self._add_slot(function, "__defaults__", False)
            for cell in function.__closure__ or ():
                self._add_slot(cell, "cell_contents", False)
                key = id(cell), "cell_contents"
                self._visit_owner(self.root.get(key), (key,))

    def _visit_owner(self, owner: Any, path: tuple[Any, ...]) -> None:
        if type(owner) not in ATOMS:
            self._visit(owner, path, False)
        is_object = id(owner) in self.shared and not is_shared(owner) and hasattr(owner, "__dict__")
        if is_object and not _is_library(type(owner)):
            self._add_slot(owner, "__dict__", False)


def _is_library(code: Any) -> bool:
    name = getattr(code, "__globals__", {}).get("__name__") or module_of(code)
    return name.partition(".")[0] in ("torch", "d2_syncbn", "builtins", "_io", "threading", "queue")
