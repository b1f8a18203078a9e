"""Remembering the state that a model's modules hold themselves, and putting it back."""

import copy
import weakref
from collections import deque
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..origin import module_of, own_type
from .definition import GENERATORS, attributes_of, is_excluded_from_rank_state, is_wrapper_class
from .values import copy_of, is_plain, overwrite, unequal

_ATOMS = {type(None), bool, int, float, str}


def _is_plain_container(value: object) -> bool:
    """A user's subclass of list or dict, such as a data set, is not one."""
    is_standard = module_of(type(value)) in ("builtins", "collections")
    return isinstance(value, tuple) or (
        is_standard and isinstance(value, dict | list | deque | set)
    )


def _refill(container: Any, content: Any) -> None:
    if container or content:  # most of a module's containers are empty
        overwrite(container, content)


class Snapshot:
    """The modules' own state at one moment.

    That is their buffers, their frozen parameters, and their attributes with the plain containers,
    tensors, arrays and generators in them. No other object is read, copied or written, and nor is
    a memory-mapped file.
    """

    def __init__(self, model: nn.Module) -> None:
        self._undo: list[Callable[[], None]] = []
        self._tensors: list[tuple[Tensor, Tensor]] = []  # each with its copy
        self._seen: dict[int, object] = {}  # it keeps the objects alive, so no id is used again
        self._visit(model)

    def restore(self) -> None:
        """Put the state back into the same objects. It costs one host sync for each device."""
        for undo in self._undo:
            undo()
        for (tensor, old), differs in zip(self._tensors, unequal(self._tensors)):
            if differs:
                overwrite(tensor, old)

    def _visit(self, value: Any) -> None:
        if type(value) in _ATOMS or type(value) in weakref.ProxyTypes or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, nn.Module):
            self._visit_module(value)
        elif _is_plain_container(value):
            self._visit_container(value)
        elif is_excluded_from_rank_state(value):
            return
        elif isinstance(value, Tensor):
            if not (_has_external_storage(value) and self._is_mapped(value.data_ptr())):
                self._tensors.append((value, copy_of(value)))
        elif type(value) is np.ndarray and value.flags.writeable:
            if value.flags.owndata or not self._is_mapped(value.ctypes.data):
                self._undo.append(partial(overwrite, value, value.copy()))
        elif type(value) in GENERATORS:
            self._undo.append(partial(overwrite, value, copy.deepcopy(value)))

    def _visit_module(self, module: nn.Module) -> None:
        if isinstance(module, torch.jit.ScriptModule):
            for name, value in attributes_of(module).items():
                self._undo.append(partial(setattr, module, name, value))
                self._visit(value)
        elif not is_wrapper_class(own_type(module)):
            self._visit(vars(module))
        for child in module.children():
            self._visit(child)

    def _visit_container(self, container: Any) -> None:
        is_dict = isinstance(container, dict)
        if not isinstance(container, tuple):
            content = dict(container) if is_dict else list(container)
            self._undo.append(partial(_refill, container, content))
        for item in container.values() if is_dict else container:
            self._visit(item)

    def _is_mapped(self, address: int) -> bool:
        return any(address in mapping for mapping in self._file_mappings)

    @cached_property
    def _file_mappings(self) -> list[range]:
        """The addresses at which a write would reach a file or another process."""
        table = Path("/proc/self/maps")
        mappings = []
        for line in table.read_bytes().splitlines() if table.exists() else ():
            addresses, permissions, *_ = line.split()
            start, end = (int(address, 16) for address in addresses.split(b"-"))
            if permissions.endswith(b"s"):
                mappings.append(range(start, end))
        return mappings


def _has_external_storage(tensor: Tensor) -> bool:
    """Whether NumPy or a file may have given the tensor its memory."""
    if not is_plain(tensor) or not tensor.is_cpu:
        return False
    storage = tensor.untyped_storage()
    if storage.is_shared():  # share_memory_() leaves a module's buffer its own
        return storage.filename is not None
    return not storage.resizable()
