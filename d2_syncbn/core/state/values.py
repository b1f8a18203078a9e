"""Copying, comparing and overwriting the values of a model's state."""

import io
import pickle
import random
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

LARGE = 1 << 14  # values; smaller tensors are copied at once, since lazy copies cannot be resized
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}  # by their size in bytes

TensorPair = tuple[int, Tensor, Tensor]  # with its place among the pairs


def bytes_of(tensor: Tensor) -> memoryview:
    """A copy of the tensor's bytes. Calling numpy() on the original would make it unresizable."""
    dense = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
    return dense.view(-1).view(torch.uint8).numpy().data


def is_plain(tensor: Tensor) -> bool:
    is_dense = tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_meta)
    return is_dense and type(tensor) in (Tensor, nn.Parameter)


def copy_of(tensor: Tensor) -> Tensor:
    """A detached copy. That of a large tensor shares its memory until either is written to."""
    if tensor.numel() >= LARGE and is_plain(tensor) and tensor.untyped_storage().resizable():
        with suppress(RuntimeError):  # torch did not allocate the memory
            return torch._lazy_clone(tensor.detach())
    return tensor.detach().clone()


def _unpickle_generator(device: torch.device, state: np.ndarray) -> torch.Generator:
    return torch.Generator(device).set_state(torch.from_numpy(state))


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Pickle a generator as its device and state, so that equal ones give equal bytes."""
        if isinstance(value, torch.Generator):  # its own pickle holds an address, which varies
            return _unpickle_generator, (value.device, value.get_state().numpy())
        return NotImplemented


def pickled(value: object) -> bytes | None:
    """Pickle ``value`` in order to compare it later. None if it cannot be pickled."""
    buffer = io.BytesIO()
    with suppress(Exception):
        _Pickler(buffer).dump(value)
        return buffer.getvalue()
    return None


def unequal(pairs: Sequence[tuple[Tensor, Tensor]]) -> list[bool]:
    """Whether the tensors of each pair differ in any bit, with one host sync for each device."""
    results = [(a.shape, a.dtype, a.device) != (b.shape, b.dtype, b.device) for a, b in pairs]
    unsure: dict[torch.device, list[TensorPair]] = defaultdict(list)
    for number, (a, b) in enumerate(pairs):
        if not results[number] and is_plain(a) and a.numel() and not _share_memory(a, b):
            unsure[a.device].append((number, a, b))
    for on_device in unsure.values():
        for number in _unequal_tensors(on_device):
            results[number] = True
    return results


def _share_memory(a: Tensor, b: Tensor) -> bool:
    """Whether one is a lazy copy of the other, and neither has been written to."""
    return a.numel() >= LARGE and torch._C._data_address(a) == torch._C._data_address(b)  # type: ignore[attr-defined]


def as_bytes(tensor: Tensor) -> Tensor:
    """A vector of the tensor's bytes, which is a view if the tensor is contiguous."""
    flat = tensor.detach().resolve_conj().reshape(-1)
    if flat.stride(0) != 1:
        flat = flat.clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8)


def _as_integers(tensor: Tensor) -> Tensor:
    """The tensor's bits in integers of its elements' size, which compare faster than bytes."""
    return as_bytes(tensor).view(_INTEGERS.get(tensor.element_size(), torch.int64))


def _unequal_tensors(pairs: list[TensorPair]) -> list[int]:
    """Small tensors are compared all together, and each large one adds a single flag."""
    small = [pair for pair in pairs if pair[1].numel() < LARGE]
    large = [pair for pair in pairs if pair[1].numel() >= LARGE]
    flags = [(_as_integers(a) != _as_integers(b)).any().view(1) for _, a, b in large]
    if small:
        left = torch.cat([as_bytes(a) for _, a, _ in small])
        right = torch.cat([as_bytes(b) for _, _, b in small])
        flags.append(left != right)
    sizes = [1] * len(large) + [a.nbytes for _, a, _ in small]
    starts = np.cumsum([0, *sizes[:-1]])
    found = np.logical_or.reduceat(torch.cat(flags).cpu().numpy(), starts)
    return [number for (number, _, _), differs in zip(large + small, found) if differs]


def overwrite(target: Any, new: Any) -> None:
    """Give a container, a tensor, an array or a generator the content of ``new``, in place."""
    if isinstance(target, Tensor) and target.shape == new.shape and target.numel() < LARGE:
        target.detach().copy_(new)  # which keeps its views
    elif isinstance(target, Tensor):
        target.data = copy_of(new)
    elif isinstance(target, np.ndarray):
        target[...] = new
    elif isinstance(target, torch.Generator | np.random.RandomState):
        target.set_state(new.get_state())
    elif isinstance(target, np.random.Generator):
        target.bit_generator.state = new.bit_generator.state
    elif isinstance(target, random.Random):
        target.setstate(new.getstate())
    elif isinstance(target, dict):
        target.clear()
        for key in new:  # a Counter's update would add
            target[key] = new[key]
    elif isinstance(target, set):
        target.clear()
        target.update(new)
    else:
        target.clear()
        target.extend(new)
