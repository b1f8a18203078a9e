"""A copy of the model for each hosted virtual rank, with shared parameters and its own state."""

import copy
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError, describe


def _mark(value: Any, depth: int = 4) -> Any:
    """What changes when ``value`` is replaced or written to, or something inside it is."""
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, float):
        return value.hex()  # NaN must equal itself
    if isinstance(value, nn.Module | nn.Parameter | type | ModuleType) or depth == 0:
        return id(value)
    if isinstance(value, dict):
        return [(key, _mark(item, depth - 1)) for key, item in value.items()]
    if isinstance(value, list | tuple | set):
        return [_mark(item, depth - 1) for item in value]
    if isinstance(value, Tensor):
        return id(value), value._version
    return id(value), _mark(getattr(value, "__dict__", None), depth)


def _joined(buffers: list[Tensor]) -> Tensor:
    return torch.cat([buffer.detach().reshape(-1) for buffer in buffers])


def _is_like(value: object, other: Tensor) -> bool:
    return isinstance(value, Tensor) and (value.dtype, value.device) == (other.dtype, other.device)


def _marks(holder: dict[str, Any]) -> dict[str, Any]:
    return {name: _mark(value) for name, value in holder.items() if name != "_buffers"}


class Replicas:
    """The first replica is the model itself.

    What changes in a replica while the ranks run is that rank's own, like a real rank's. What
    changes in the model between runs, such as its mode or a loaded buffer, is copied to all.
    """

    def __init__(self, model: nn.Module, count: int) -> None:
        self.models = [model]
        self._twins: list[dict[int, Any]] = [{} for _ in range(count - 1)]  # by the module's id
        self._noted: list[tuple[nn.Module, list[dict[str, Any]], Any]] = []
        self._noted_values: list[tuple[list[tuple[nn.Module, str]], Tensor]] = []
        self._names: dict[object, str] = {}
        self.models += [self._copy(model, twins) for twins in self._twins]
        self.note_state()

    def name_of(self, module: object) -> str:
        if module not in self._names:
            self._names = {m: name for model in self.models for name, m in model.named_modules()}
        return self._names.get(module, type(module).__name__)

    def _memo(self, twins: dict[int, Any]) -> dict[int, Any]:
        """Tells `copy.deepcopy` to share the parameters and to reuse the modules it has copied."""
        memo = {**twins, **{id(p): p for p in self.models[0].parameters()}}
        for module in self.models[0].modules():
            for value in vars(module).values():
                if isinstance(value, Tensor) and not value.is_leaf:  # which deepcopy refuses
                    memo[id(value)] = value.detach()
        return memo

    def _copy(self, value: Any, twins: dict[int, Any]) -> Any:
        memo = self._memo(twins)
        try:
            result = copy.deepcopy(value, memo)
        except Exception as error:
            raise InputError(
                f"Each virtual rank needs a copy of the model, and copy.deepcopy failed with "
                f"{describe(error)}. Take that object out of the model."
            ) from error
        known = {id(m): memo[id(m)] for m in self.models[0].modules() if id(m) in memo}
        twins.clear()
        twins.update(known)
        return result

    def note_state(self) -> None:
        """Call this after a run."""
        self._noted = [
            # The values are kept too, so that no new object can take the id of an old one.
            (m, [_marks(vars(m)), _marks(m._buffers)], [*vars(m).values(), *m._buffers.values()])
            for m in (self.models[0].modules() if self._twins else ())
        ]
        kinds: dict[Any, list[tuple[nn.Module, str]]] = {}
        for module, _, _ in self._noted:
            for name, buffer in module.named_buffers(recurse=False):
                twins = (getattr(twins.get(id(module)), name, None) for twins in self._twins)
                if all(twin is not None and twin.shape == buffer.shape for twin in twins):
                    kinds.setdefault((buffer.dtype, buffer.device), []).append((module, name))
        self._noted_values = [
            (places, _joined([getattr(*place) for place in places])) for places in kinds.values()
        ]

    def copy_changes(self) -> None:
        """Call this before a run."""
        self._copy_unmarked_writes()
        self._copy_marked_changes()

    def _copy_unmarked_writes(self) -> None:
        """Writing through ``.data`` changes no mark. This finds it without a host sync."""
        for places, old in self._noted_values:
            if not all(_is_like(getattr(*place, None), old) for place in places):
                continue
            if (new := _joined([getattr(*place) for place in places])).shape != old.shape:
                continue
            written = new != old
            for twins in self._twins:
                own = [getattr(twins[id(module)], name).detach() for module, name in places]
                parts = new.where(written, _joined(own)).split([b.numel() for b in own])
                torch._foreach_copy_(own, [part.view_as(b) for part, b in zip(parts, own)])

    def _copy_marked_changes(self) -> None:
        changes = []
        for module, noted, _ in self._noted:
            for is_buffer, (holder, old) in enumerate(zip((vars(module), module._buffers), noted)):
                if (new := _marks(holder)) != old:
                    names = [n for n in new if n not in old or new[n] != old[n]]
                    changed = {name: holder[name] for name in names}
                    changes.append((id(module), is_buffer, changed, old.keys() - new.keys()))
        for twins in self._twins if changes else ():
            targets = [twins.get(module_id) for module_id, *_ in changes]
            for twin, (_, is_buffer, changed, removed) in zip(targets, self._copy(changes, twins)):
                if twin is not None:
                    holder = twin._buffers if is_buffer else vars(twin)
                    holder.update(changed)
                    for name in removed:
                        holder.pop(name, None)
