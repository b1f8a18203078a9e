"""Mapping the virtual GPU indices that the command sees to the real GPUs, and back.

The command's GPU n is the real GPU n modulo their number, or the CPU if there is none. In each
process, a real GPU has one main virtual index, which is nearly always the only one that the process
uses. Storages that the command has put under any other index carry a tag.
"""

import gc
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

from .visible import VisibleDevices


class UsageStrength(IntEnum):
    """How strongly a use of a virtual index shows that it is this process's main GPU."""

    NONE = 0
    TENSOR = 1
    MODULE = 2
    SET_DEVICE = 3


class _Thread(threading.local):
    current: int | None = 0  # the command's current device; None while torch has chosen one


def storage_of(tensor: Tensor) -> Any:
    """The tensor's storage, or None if it has none, as a sparse one does not."""
    with suppress(RuntimeError):
        return tensor.untyped_storage()
    return None


def as_device(named: Any) -> torch.device | None:
    """The GPU that a number, a name or a device stands for. None for all else."""
    if isinstance(named, int) and not isinstance(named, bool):
        return torch.device("cuda", named) if named >= 0 else None
    if isinstance(named, str) and named.startswith("cuda"):
        return torch.device(named)
    return named if isinstance(named, torch.device) and named.type == "cuda" else None


class DeviceMap:
    """Translates between virtual and real devices in one process.

    Attributes:
        tags: the virtual index of each storage that is not under its real GPU's main one.
        on_move: called with a real GPU, its old main index, and the new one.
    """

    def __init__(self, visible: VisibleDevices) -> None:
        self.visible = visible
        self.thread = _Thread()
        self.tags: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self.on_move: Callable[[int, int, int], None] = lambda real, old, new: None
        self._main_indices: dict[int, int] = {}
        self._claims: dict[int, UsageStrength] = {}
        self._real_current = torch.cuda.current_device

    def real(self, named: Any) -> Any:
        """The real form of a device, its name or a GPU's number. Dynamo can trace this."""
        device = as_device(named)
        count = self.visible.real_count
        if device is None:
            return named
        if device.index is not None and device.index >= self.visible.count:
            raise RuntimeError(
                f"The command uses GPU {device.index}, and `d2-syncbn run` shows it "
                f"{self.visible.count}. Give --num-ranks the number that it was written for."
            )
        if not count:
            return "cpu" if isinstance(named, str) else torch.device("cpu")
        if device.index is None:
            return named
        if isinstance(named, int):
            return named % count
        real = torch.device("cuda", device.index % count)
        return str(real) if isinstance(named, str) else real

    def main_index(self, real: int) -> int:
        """The virtual index that tensors on a real GPU report, unless they have a tag."""
        return self._main_indices.get(real, real)

    def is_main_index(self, number: int) -> bool:
        count = self.visible.real_count
        return count > 0 and self.main_index(number % count) == number

    def to_virtual(self, real: Any) -> Any:
        """A real device, a GPU's number or a list of those, as the command would name it."""
        if isinstance(real, list):
            return list(map(self.to_virtual, real))
        gpu = as_device(real)
        if gpu is None or gpu.index is None:
            return real
        number = self.main_index(gpu.index)
        return number if isinstance(real, int) else torch.device("cuda", number)

    def current(self) -> int:
        """The virtual index of this thread's current device."""
        chosen = self.thread.current
        count = self.visible.real_count
        if not count:
            return chosen or 0
        real = self._real_current()
        in_backward = torch._C._current_graph_task_id() != -1  # whose threads torch has set up
        return (
            self.main_index(real)
            if chosen is None or chosen % count != real or in_backward
            else chosen
        )

    def number(self, device: torch.device) -> int:
        return self.current() if device.index is None else device.index

    def number_of(self, tensor: Tensor) -> int | None:
        """The virtual index of the tensor's GPU, or None if the command sees it on the CPU."""
        tag = self.tag_of(tensor)
        if tag is not None or not tensor.is_cuda:
            return tag
        return self.main_index(tensor.get_device())

    def tag_of(self, tensor: Tensor) -> int | None:
        storage = storage_of(tensor) if self.tags else None
        return None if storage is None else self.tags.get(storage)

    def tag(self, storage: Any, number: int | None) -> None:
        """Record a storage's virtual index, unless it is its real GPU's main one."""
        if storage is None:
            return
        if number is None or self.is_main_index(number):
            self.tags.pop(storage, None)
        else:
            self.tags[storage] = number

    def set_main_index(self, number: int, claim: UsageStrength) -> None:
        """Make ``number`` its real GPU's main index, unless a stronger use has set another."""
        count = self.visible.real_count
        if not count:
            return
        real = number % count
        if claim is not UsageStrength.SET_DEVICE and claim <= self._claims.get(
            real, UsageStrength.NONE
        ):
            return
        self._claims[real] = claim
        old = self.main_index(real)
        if old != number:
            torch.cuda.init()
            storages = self._numbers_on(real)
            self._main_indices[real] = number
            for storage, of_storage in storages:
                self.tag(storage, of_storage)
            self.on_move(real, old, number)

    def _numbers_on(self, real: int) -> list[tuple[Any, int | None]]:
        if not torch.cuda.memory_stats_as_nested_dict(real)["allocated_bytes"]["all"]["current"]:
            return []
        with torch._C.DisableTorchFunction():
            tensors = [found for found in gc.get_objects() if issubclass(type(found), Tensor)]
            tensors = [found for found in tensors if found.is_cuda and found.get_device() == real]
            return [(storage_of(tensor), self.number_of(tensor)) for tensor in tensors]
