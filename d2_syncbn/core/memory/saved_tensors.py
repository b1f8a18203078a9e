"""Finding the tensors that autograd has saved for backward, and that nothing else holds.

Only those may get saved-tensor hooks. With hooks, the backward sees another tensor object, and so
would miss a later ``x.data = ...``, an attribute or a ``grad`` of one that the script still has.
"""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import _CheckpointFrame

Node = Any
Slot = Any  # torch's SavedTensor. It is valid only while its node lives.

_SavedTensor: Any = torch._C._autograd.SavedTensor
# Before torch 2.8, only reading a slot shows whether it has hooks.
_SHOWS_HOOKS = hasattr(_SavedTensor, "unpack_hook")


class _Holders(NamedTuple):
    """The references to a tensor, apart from those of autograd's slots."""

    native: int
    python: int


@cache
def _slot_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def _nodes_behind(roots: Sequence[Node]) -> list[Node]:
    """The autograd nodes behind the roots, the oldest first."""
    seen = set(roots)
    left = list(seen)
    while left:
        for node, _ in left.pop().next_functions:
            if node is not None and node not in seen:
                seen.add(node)
                left.append(node)
    return sorted(seen, key=lambda node: node._sequence_nr())


def _slots_of(node: Node) -> Iterator[tuple[str, tuple[Slot, ...]]]:
    kind: Any = type(node)
    for name in _slot_names(kind):
        with suppress(RuntimeError):  # the backward has freed them
            slots = getattr(node, name)
            yield name, slots if isinstance(slots, tuple) else (slots,)


def _saved_in(node: Node, own_hook: object) -> Iterator[tuple[Slot, Any]]:
    """The tensors in a node's slots, without those that the backward has freed or would refuse."""
    for name, slots in _slots_of(node):
        hooks = [getattr(slot, "unpack_hook", None) for slot in slots]
        if None not in hooks or any(hook not in (None, own_hook) for hook in hooks):
            continue
        is_custom = name == "_raw_saved_tensors" and hasattr(type(node), "saved_tensors")
        with suppress(RuntimeError):
            tensors = getattr(node, "saved_tensors" if is_custom else name.removeprefix("_raw"))
            tensors = tensors if isinstance(tensors, tuple) else (tensors,)
            for hook, slot, tensor in zip(hooks, slots, tensors):
                if hook is None:
                    yield slot, tensor


def _checkpoints_of(node: Node) -> Iterator[Any]:
    """The frames of non-reentrant checkpoints, which keep their inputs outside the graph."""
    for _, slots in _slots_of(node):
        for slot in slots:
            for cell in getattr(getattr(slot, "unpack_hook", None), "__closure__", None) or ():
                with suppress(ValueError):  # the cell is empty
                    if isinstance(cell.cell_contents, _CheckpointFrame):
                        yield cell.cell_contents


def _saved_behind(roots: Sequence[Node], own_hook: object) -> Iterator[tuple[Slot, Any]]:
    frames: set[Any] = set()
    for node in _nodes_behind(roots):
        yield from _saved_in(node, own_hook)
        for frame in set(_checkpoints_of(node)) - frames:
            frames.add(frame)
            saver = getattr(getattr(frame, "input_saver", None), "grad_fn", None)
            yield from () if saver is None else _saved_in(saver, own_hook)
            for slot in getattr(frame, "saved_args", ()):  # where a newer torch has them
                if isinstance(slot, _SavedTensor) and slot.unpack_hook is None:
                    with suppress(RuntimeError):
                        yield slot, slot.unpack()


def _slots_with_holders(
    roots: Sequence[Node], is_wanted: Callable[[Tensor], bool], own_hook: object
) -> list[tuple[int, list[Slot], _Holders]]:
    """The id of each saved tensor, its slots, and its other holders."""
    tensors: dict[int, Any] = {}
    slots: dict[int, list[Slot]] = defaultdict(list)
    for slot, tensor in _saved_behind(roots, own_hook):
        if type(tensor) is Tensor and not vars(tensor) and is_wanted(tensor):
            tensors[id(tensor)] = tensor
            slots[id(tensor)].append(slot)
        del tensor  # the last one would seem to have one more holder
    found = []
    for key, own in slots.items():
        holders = _Holders(tensors[key]._use_count() - len(own), sys.getrefcount(tensors[key]))
        found.append((key, own, holders))
    return found


def _count_for_probe() -> _Holders:
    probe = (torch.ones(2, device="cpu", requires_grad=True) + 1).sin()
    [(_, _, holders)] = _slots_with_holders([probe.grad_fn], lambda tensor: True, None)
    return holders


@cache
def _no_holders() -> _Holders:
    """The counts of a tensor that only autograd holds, which differ between versions of torch."""
    with ThreadPoolExecutor(1) as pool:  # a new thread has none of the script's modes and hooks
        return pool.submit(_count_for_probe).result()


def hook_unshared(
    roots: Sequence[Tensor],
    is_wanted: Callable[[Tensor], bool],
    pack: Callable[[Tensor], Any],
    unpack: Callable[[Any], Tensor],
) -> None:
    """Put the hooks on each wanted tensor that only autograd holds, in the graphs of ``roots``.

    No backward may run in another thread meanwhile. ``roots`` itself does not count as a holder.
    """
    nodes = [root.grad_fn for root in roots if root.grad_fn is not None]
    running = torch._C._current_autograd_node()
    nodes += [] if running is None else [running]
    in_roots = set(map(id, roots))
    # Reading a slot of a checkpoint would recompute it. That needs default hooks, so it fails here.
    guard = nullcontext() if _SHOWS_HOOKS else torch.autograd.graph.disable_saved_tensors_hooks("")
    found = []
    with suppress(RuntimeError), guard:
        found = _slots_with_holders(nodes, is_wanted, unpack)
    unshared = _no_holders()
    for key, slots, holders in found:
        python = holders.python - (key in in_roots)
        if holders.native <= unshared.native and python <= unshared.python:
            for slot in slots:
                with suppress(RuntimeError):  # it has hooks already
                    slot.register_hooks(pack, unpack)
