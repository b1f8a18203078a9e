"""Noticing ranks that meet in different layers, from the message that the layers send anyway.

Two layers of one width send messages of one size, so no collective fails when they meet. Each rank
therefore appends its layer's mark, and the group's sum of the marks must be a multiple of its own.
"""

from collections import deque
from collections.abc import Callable
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from ..comm.collectives import checksum, get_rank


class Identity(NamedTuple):
    """What tells a layer from the others of its rank, and is the same on all ranks."""

    name: str
    is_serial: bool = False  # whether it only says how many layers were built before


class _Serials:
    built: ClassVar[int] = 0


def next_identity() -> Identity:
    """For a new layer, which does not know its name in the model."""
    _Serials.built += 1
    return Identity(f"SyncBatchNorm number {_Serials.built}", is_serial=True)


@lru_cache(maxsize=4096)
def _mark(values: tuple[int, int], device: torch.device) -> Tensor:
    """Made on the device, since a copy from the host would wait for it."""
    return torch.cat([torch.full((1,), n, dtype=torch.float64, device=device) for n in values])


class _Meeting(NamedTuple):
    identity: Identity
    expected: list[int]
    sums: Tensor  # on the host, where they arrive some time after their copy has started
    arrival: Any  # a CUDA event, or None

    def check(self) -> None:
        numbering, layer = self.sums.tolist()
        # Serial numbers mean nothing if the ranks have built different numbers of layers.
        if numbering == self.expected[0] and layer != self.expected[1]:
            _unchecked.clear()
            raise RuntimeError(
                f"Ranks met in different synced layers: rank {get_rank()} is in the forward of "
                f"{self.identity.name!r}, and another rank of its group is not. All ranks must "
                "call the same synced layers in the same order. Give a layer an empty batch where "
                "a rank has no data."
            )


_unchecked: deque[_Meeting] = deque()


def check_meetings() -> None:
    """Check the meetings that the GPU has got through. This never waits for it."""
    while _unchecked and (_unchecked[0].arrival is None or _unchecked[0].arrival.query()):
        _unchecked.popleft().check()


def sum_marked(
    message: Tensor, identity: Identity, size: int, reduce: Callable[[Tensor], Tensor]
) -> Tensor:
    """``reduce(message)`` over ``size`` ranks, with a check that all are in the same layer.

    On a GPU the error comes from a later layer's forward or backward, once the sum has arrived.
    """
    numbering = _Serials.built if identity.is_serial else None
    values = (checksum(numbering), checksum(identity.name))
    sums = reduce(torch.cat([message, _mark(values, message.device)]))
    marks = sums[-2:]
    arrival = None
    if marks.is_cuda and not torch.cuda.is_current_stream_capturing():
        marks = marks.to("cpu", non_blocking=True)
        arrival = torch.cuda.current_stream(message.device).record_event()
    if marks.is_cpu:
        _unchecked.append(_Meeting(identity, [size * value for value in values], marks, arrival))
        check_meetings()
    return sums[:-2]
