"""What a rank's own state of a model is, and finding what has changed in it.

It is all that the model's modules hold, however deeply, apart from what `is_shared` lists: buffers,
frozen parameters, attributes, hooks, and the variables that those hooks close over.
"""

import io
import logging
import operator
import pickle
import random
import types
import weakref
from collections import Counter, OrderedDict, deque
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

_LARGE = 1 << 14  # values; smaller tensors are copied at once, since lazy copies cannot be resized
_ATOMS = {type(None), bool, int, float, str, bytes, torch.dtype, torch.device, torch.Size}
_HOLLOW = {dict, OrderedDict, set, list}  # most of a module's containers are empty ones of these
_CODE = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType, logging.Logger)
_GLOBAL_GENERATORS = (torch.default_generator, np.random.mtrand._rand, random.seed.__self__)  # type: ignore[attr-defined]
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


def is_shared(value: object) -> bool:
    """Whether all ranks have this very object: modules, trainable parameters and code."""
    if type(value) in weakref.ProxyTypes or isinstance(value, (nn.Module, *_CODE)):
        return True
    if isinstance(value, nn.Parameter):
        return value.requires_grad
    generators = (*_GLOBAL_GENERATORS, *torch.cuda.default_generators)
    return isinstance(value, _GENERATORS) and any(value is known for known in generators)


def attributes_of(module: Any) -> dict[str, Any]:
    """A module's ``__dict__``, or a copy of what TorchScript keeps in its place."""
    if not isinstance(module, torch.jit.ScriptModule):
        return vars(module)
    return {name: getattr(module, name) for name in module._concrete_type.get_attributes()}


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


def copy_of(tensor: Tensor) -> Tensor:
    """A detached copy. That of a large tensor shares its memory until either is written to."""
    if tensor.numel() >= _LARGE and _is_plain(tensor) and tensor.untyped_storage().resizable():
        with suppress(RuntimeError):  # torch did not allocate the memory
            return torch._lazy_clone(tensor.detach())
    return tensor.detach().clone()


def _is_plain(tensor: Tensor) -> bool:
    is_dense = tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_meta)
    return is_dense and type(tensor) in (Tensor, nn.Parameter)


def are_equal(a: Any, b: Any) -> bool:
    """Whether two tensors or two arrays have the same values. NaN equals itself here."""
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    if isinstance(a, np.ndarray):
        return a.tobytes() == b.tobytes()
    if not _is_plain(a):
        return True  # a write to it is still found by its version counter
    if a.device != b.device:
        return False
    if a.numel() >= _LARGE and torch._C._data_address(a) == torch._C._data_address(b):  # type: ignore[attr-defined]
        return True
    return torch.equal(a, b) or (a.is_floating_point() and torch.allclose(a, b, 0, 0, True))


def _generator(device: torch.device, state: np.ndarray) -> torch.Generator:
    return torch.Generator(device).set_state(torch.from_numpy(state))


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Generator):  # its own pickle holds an address, which varies
            return _generator, (value.device, value.get_state().numpy())
        return NotImplemented


def pickled(value: object) -> bytes | None:
    """Bytes that change when ``value`` does, or None if it cannot be pickled."""
    with suppress(Exception):
        _Pickler(buffer := io.BytesIO()).dump(value)
        return buffer.getvalue()
    return None


class Part(NamedTuple):
    """One object of the state that can change, and what it held when the snapshot was taken."""

    path: tuple[Any, ...]
    value: Any
    old: Any  # a shallow copy, or for an object that we cannot look into its pickle
    version: Any = None  # of a tensor

    def has_changed(self) -> bool:
        value, old = self.value, self.old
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
            if old is None or self.version[1] != value.requires_grad:
                return self.version[1] != value.requires_grad
            return self.version != _version_of(value) or not are_equal(value, old)
        return not are_equal(value, old) if isinstance(value, np.ndarray) else pickled(value) != old


def _version_of(tensor: Tensor) -> tuple[int, bool]:
    return 0 if tensor.is_inference() else tensor._version, tensor.requires_grad


class Snapshot:
    """The state of a model at one moment.

    The state is kept by slot. A slot is an attribute of an object that all ranks share, such as a
    module's ``__dict__``. Giving each slot another value gives the model another rank's state.

    Attributes:
        slots: each slot's owner and attribute name, by its key.
        root: each slot's value, by its key. Paths start here.
        shared: the objects that are not part of the state, by their id.
        parts: parents come before their children.
    """

    def __init__(self, model: nn.Module) -> None:
        self.slots: dict[tuple[int, str], tuple[Any, str]] = {}
        self.root: dict[tuple[int, str], Any] = {}
        self.shared: dict[int, Any] = {}
        self.parts: list[Part] = []
        self._seen: set[int] = set()
        self._callables: list[tuple[Any, tuple[Any, ...]]] = []
        self._visit(model, (), True)
        for function, path in self._callables:  # last, as they may refer to the modules' state
            self._visit_callable(function, path)

    def changes(self) -> list[Part]:
        return [part for part in self.parts if part.has_changed()]

    def unique_tensors(self) -> Iterator[Tensor]:
        """The state's plain tensors that share their memory with no other."""
        found = {id(p.value): p.value for p in self.parts if isinstance(p.old, Tensor)}
        tensors = [tensor for tensor in found.values() if _is_plain(tensor)]
        counts = Counter(tensor.untyped_storage() for tensor in tensors)
        return (tensor for tensor in tensors if counts[tensor.untyped_storage()] == 1)

    def _add_slot(self, owner: Any, name: str, deep: bool) -> None:
        self.shared[id(owner)], key = owner, (id(owner), name)
        if key not in self.slots:
            with suppress(ValueError):  # a closure's variable has no value yet
                self.root[key], self.slots[key] = getattr(owner, name), (owner, name)
                self._visit(self.root[key], (key,), deep)

    def _visit(self, value: Any, path: tuple[Any, ...], deep: bool) -> None:
        """Without ``deep``, objects other than containers, tensors and generators are shared."""
        if is_shared(value):
            self._visit_shared(value, path)
        elif isinstance(value, Tensor):
            self.parts.append(Part(path, value, copy_of(value), _version_of(value)))
        elif isinstance(value, np.ndarray):
            self.parts.append(Part(path, value, value.copy()))
        elif isinstance(value, _GENERATORS):
            self.parts.append(Part(path, value, pickled(value)))
        elif isinstance(value, types.MethodType | partial):
            self._callables.append((value, path))
        elif id(value) in self._seen or id(value) in self.shared:
            return
        elif isinstance(value, dict | list | deque | set | tuple):
            self._visit_container(value, path, deep)
        elif not deep:
            self.shared[id(value)] = value
        elif hasattr(value, "__dict__"):
            self._seen.add(id(value))
            self._visit(vars(value), (*path, Attribute("__dict__")), deep)
        else:
            self.parts.append(Part(path, value, pickled(value)))

    def _visit_container(self, value: Any, path: tuple[Any, ...], deep: bool) -> None:
        self._seen.add(id(value))
        is_dict = isinstance(value, dict)
        if not isinstance(value, tuple):
            old = dict(value) if is_dict else set(value) if isinstance(value, set) else list(value)
            self.parts.append(Part(path, value, old))
        for key, item in value.items() if is_dict else enumerate(value):
            kind = type(item)
            if kind in _HOLLOW and not item:
                self.parts.append(Part((*path, key), item, ()))
            elif kind not in _ATOMS and not (kind is tuple and _ATOMS.issuperset(map(type, item))):
                self._visit(item, (*path, key), deep)

    def _visit_shared(self, value: Any, path: tuple[Any, ...]) -> None:
        is_new, self.shared[id(value)] = id(value) not in self.shared, value
        if type(value) in weakref.ProxyTypes:
            return
        if isinstance(value, nn.Parameter):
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
            self._visit_owner(function.__self__, (*path, Attribute("__self__")))
        elif not _is_library(function):
            self._add_slot(function, "__defaults__", False)
            for cell in function.__closure__ or ():
                self._add_slot(cell, "cell_contents", False)
                key = id(cell), "cell_contents"
                self._visit_owner(self.root.get(key), (key,))

    def _visit_owner(self, owner: Any, path: tuple[Any, ...]) -> None:
        if type(owner) not in _ATOMS:
            self._visit(owner, path, False)
        is_object = id(owner) in self.shared and not is_shared(owner) and hasattr(owner, "__dict__")
        if is_object and not _is_library(type(owner)):
            self._add_slot(owner, "__dict__", False)


def _is_library(code: Any) -> bool:
    name = getattr(code, "__globals__", {}).get("__name__") or code.__module__ or ""
    return name.partition(".")[0] in ("torch", "d2_syncbn", "builtins", "_io", "threading", "queue")


def overwrite(target: Any, new: Any) -> None:
    """Give a container, a tensor or an array the content of ``new``, in place."""
    if isinstance(target, Tensor) and target.shape == new.shape and target.numel() < _LARGE:
        target.detach().copy_(new)  # which keeps its views
    elif isinstance(target, Tensor):
        target.data = copy_of(new)
    elif isinstance(target, np.ndarray):
        target[...] = new
    else:
        target.clear()
        (target.update if isinstance(target, dict | set) else target.extend)(new)
