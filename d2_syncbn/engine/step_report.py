"""The one exchange of a training step: the ranks' losses, and which synced layers they called."""

import itertools
import math
import zlib
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn

from ..core.batch_norm.layer import SyncBatchNorm
from ..core.comm.collectives import all_gather_objects, all_reduce_host, get_world_size
from ..core.errors import InputError

_MAX_LOSSES = 60  # more than these, or losses whose names differ between ranks, travel pickled


class Diverged(InputError, FloatingPointError):
    """The loss is not finite. detectron2's trainers raise a ``FloatingPointError`` for that."""


class LayerCalls(ExitStack):
    """Notes, while it is entered, the synced layers that communicate, in the order of their calls.

    Ranks that call different layers of one width pool unrelated statistics, and no collective
    fails. Comparing these notes finds that at no cost on the device.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.names: list[str] = []
        self.groups: set[tuple[int, ...]] = set()
        for name, layer in model.named_modules() if get_world_size() > 1 else ():
            if isinstance(layer, SyncBatchNorm) and layer.training:
                ranks = layer._group.ranks or ()
                if len(ranks) != 1:
                    self.groups.add(ranks)
                    note = lambda *_, name=name: self.names.append(name)  # noqa: E731
                    self.enter_context(layer.register_forward_pre_hook(note))


@dataclass(frozen=True)
class StepReport:
    """One rank's step."""

    losses: Mapping[str, Tensor]
    layers: Sequence[str] = ()
    groups: Any = ()  # ranks that are in the same groups must have called the same layers


def _checksum(value: object) -> int:
    return zlib.crc32(repr(value).encode())


def mean_over_ranks(
    reports: Mapping[int, StepReport], rank_count: int, data_time: float, iteration: int
) -> dict[str, float]:
    """The scalars to log. It costs one host sync and one collective. Every rank must call this.

    Args:
        reports: by rank, for the ranks that this process runs.
    """
    tensors = [loss.detach().reshape(()) for r in reports.values() for loss in r.losses.values()]
    values = iter(torch.stack(tensors).tolist())
    mine = {rank: {name: next(values) for name in r.losses} for rank, r in reports.items()}
    table = torch.zeros(rank_count, 4 + _MAX_LOSSES, dtype=torch.float64)
    for rank, report in reports.items():
        checksums = map(_checksum, (list(report.losses), sorted(report.groups), report.layers))
        row = [data_time, *checksums, *mine[rank].values()][: table.shape[1]]
        table[rank, : len(row)] = torch.tensor(row, dtype=table.dtype)
    rows = all_reduce_host(table).tolist()
    data_times, loss_names, groups, layers = list(zip(*rows))[:4]

    for rank in range(rank_count):
        if layers[rank] != layers[first := groups.index(groups[rank])]:
            called = _gather({number: report.layers for number, report in reports.items()})
            raise RuntimeError(_different_layers(first, rank, called, iteration))
    names = next(iter(mine.values()))
    if len(set(loss_names)) == 1 and len(names) <= _MAX_LOSSES:
        losses = [dict(zip(names, row[4:])) for row in rows]
    else:
        losses = _gather(mine)
    for rank, own in enumerate(losses):
        if not math.isfinite(sum(own.values())):
            raise Diverged(
                f"The loss is not finite at iteration {iteration} on rank {rank}: {own}. Lower "
                "SOLVER.BASE_LR, or check the data."
            )
    names = dict.fromkeys(itertools.chain(*losses), 0.0)
    means = {name: fmean(own.get(name, 0.0) for own in losses) for name in names}
    return {"data_time": max(data_times), **means, "total_loss": sum(means.values())}


def _gather(by_rank: Mapping[int, Any]) -> list[Any]:
    return [value for part in all_gather_objects(list(by_rank.values())) for value in part]


def _different_layers(a: int, b: int, called: Sequence[Sequence[str]], iteration: int) -> str:
    pairs = itertools.zip_longest(called[a], called[b], fillvalue="none")
    first, second = next(pair for pair in pairs if pair[0] != pair[1])
    return (
        f"At iteration {iteration}, rank {a} called the synced layer {first!r} where rank {b} "
        f"called {second!r}, so unrelated statistics were pooled. All ranks of a group must call "
        "its layers in the same order. Give a layer an empty batch where a rank has no data."
    )
