"""The state of a model that its state dict does not hold, or holds only for rank 0.

That is the numbers and non-persistent buffers that training changes, such as RetinaNet's loss
normaliser, and the buffers that differ between ranks, such as the statistics of local BN.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ...core.comm.collectives import all_gather_objects, broadcast_object, get_rank, get_world_size
from ..parallel import device_of
from ..step import Step


def _unsaved(model: nn.Module) -> dict[str, Any]:
    """Copies of the numbers and the non-persistent buffers, by attribute path."""
    found: dict[str, Any] = {}
    for prefix, module in model.named_modules():
        own = {
            name: value
            for name, value in vars(module).items()
            if (isinstance(value, int | float) and not isinstance(value, bool))
            or (isinstance(value, Tensor) and value.dim() == 0)
        }
        own |= {name: module._buffers.get(name) for name in module._non_persistent_buffers_set}
        found |= {f"{prefix}.{name}".lstrip("."): _copy(value) for name, value in own.items()}
    return found


def _copy(value: Any) -> Any:
    return value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else value


def _differs(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return not torch.equal(a, b)
    return type(a) is not type(b) or a != b


def _buffers_of_rank_0(model: nn.Module) -> dict[str, Tensor]:
    mine = {n: b.cpu().clone() for n, b in model.named_buffers()} if get_rank() == 0 else {}
    return broadcast_object(mine, 0)


@contextmanager
def with_buffers_of_rank_0(model: nn.Module) -> Iterator[None]:
    """Give the model, for a while, the buffers that get saved. Every rank must call this."""
    buffers = dict(model.named_buffers())
    own = {name: buffer.data for name, buffer in buffers.items()}
    try:
        for name, value in _buffers_of_rank_0(model).items():
            buffers[name].data = value.to(own[name].device)
        yield
    finally:
        for name, data in own.items():
            buffers[name].data = data


class RankStates:
    """Build it before training, so that it can tell what has changed."""

    def __init__(self, step: Step) -> None:
        self._step = step
        self.count = step.rank_count
        self._initial = _unsaved(step.module)
        self._gathered: list[dict[str, Any]] = [{} for _ in range(self.count)]

    def gather(self) -> None:
        """Bring `state_dict` up to date. Every rank must call this."""
        self._gathered = self._step.on_each_rank(self._gather)[0]

    def _gather(self, model: nn.Module) -> list[dict[str, Any]]:
        state = self._changed(model)
        if get_world_size() > 1:
            first = _buffers_of_rank_0(model)
            for name, buffer in model.named_buffers():
                if name not in first or not torch.equal(buffer.cpu(), first[name]):
                    state[name] = buffer.to("cpu", copy=True)
        return all_gather_objects(state)

    def _changed(self, model: nn.Module) -> dict[str, Any]:
        now = _unsaved(model)
        return {key: now[key] for key in sorted(now) if _differs(now[key], self._initial.get(key))}

    def state_dict(self) -> list[dict[str, Any]]:
        """Each rank's state by attribute path, as last gathered. Rank 0's own is always current."""
        if get_rank() > 0:
            return self._gathered
        return [self._changed(self._step.module), *self._gathered[1:]]

    def load_state_dict(self, states: Sequence[dict[str, Any]]) -> None:
        """Call this after the model's state dict is loaded. Every rank must call it."""

        def load(model: nn.Module) -> None:
            for path, value in states[get_rank() % len(states)].items():
                prefix, _, name = path.rpartition(".")
                value = value.to(device_of(model), copy=True) if torch.is_tensor(value) else value
                setattr(model.get_submodule(prefix), name, value)

        if states:
            self._step.on_each_rank(load)
        self.gather()
