"""The one exchange of a training step: the ranks' losses, and which synced layers they called."""

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.comm import collectives as comm
from ..core.errors import InputError

_MAX_LOSSES = 60  # more than these, or losses whose names differ between ranks, travel pickled


class Diverged(InputError, FloatingPointError):
    """The loss is not finite. detectron2's trainers raise a ``FloatingPointError`` for that."""


class StepReport(NamedTuple):
    """One rank's step.

    Ranks that call different layers of one width pool unrelated statistics, and no collective
    fails. Comparing their ``calls`` finds that at no cost on the device.
    """

    losses: Mapping[str, Tensor]
    data_time: float
    calls: Sequence[tuple[str, tuple[int, ...]]] = ()  # each layer's name, and its group's ranks


def mean_over_ranks(
    reports: Mapping[int, StepReport], rank_count: int, iteration: int
) -> dict[str, float]:
    """The scalars to log. It costs one host sync and one collective. Every rank must call this.

    Args:
        reports: by rank, for the ranks that this process runs.
    """
    mine = _as_floats(reports)
    table = torch.zeros(rank_count, 4 + _MAX_LOSSES, dtype=torch.float64)
    for rank, (losses, data_time, calls) in reports.items():
        groups = sorted({ranks for _, ranks in calls if len(ranks) != 1})
        names = [name for name, ranks in calls if len(ranks) != 1]
        row = [data_time, *map(comm.checksum, (list(losses), groups, names)), *mine[rank].values()]
        table[rank, : len(row)] = torch.tensor(row[: table.shape[1]], dtype=table.dtype)
    rows = comm.all_reduce_host(table).tolist()
    data_times, loss_names, group_sums, call_sums = list(zip(*rows))[:4]
    for rank in range(rank_count):  # ranks of the same groups must have called the same layers
        if call_sums[rank] != call_sums[first := group_sums.index(group_sums[rank])]:
            called = _gather({n: [name for name, _ in r.calls] for n, r in reports.items()})
            pairs = itertools.zip_longest(called[first], called[rank], fillvalue="no layer")
            layers = next(pair for pair in pairs if pair[0] != pair[1])
            places = (f"the forward of {name!r} at iteration {iteration}" for name in layers)
            raise comm.error_for(list(map(comm.Whereabouts, (first, rank), places)))
    own_names = next(iter(mine.values()))
    if len(set(loss_names)) == 1 and len(own_names) <= _MAX_LOSSES:
        by_rank = [dict(zip(own_names, row[4:])) for row in rows]
    else:
        by_rank = _gather(mine)
    for rank, own in enumerate(by_rank):
        if not math.isfinite(sum(own.values())):
            raise Diverged(
                f"The loss is not finite at iteration {iteration} on rank {rank}: {own}. Lower "
                "SOLVER.BASE_LR, or check the data."
            )
    all_names = dict.fromkeys(itertools.chain(*by_rank))
    means = {name: fmean(own.get(name, 0.0) for own in by_rank) for name in all_names}
    return {"data_time": max(data_times), **means, "total_loss": sum(means.values())}


def _as_floats(reports: Mapping[int, StepReport]) -> dict[int, dict[str, float]]:
    """With one read from each device, since a model may return a CPU scalar among GPU losses."""
    by_device = defaultdict(list)
    for loss in (loss for report in reports.values() for loss in report.losses.values()):
        by_device[loss.device].append(loss.detach().reshape(()))
    values = {device: iter(torch.stack(found).tolist()) for device, found in by_device.items()}
    return {
        rank: {name: next(values[loss.device]) for name, loss in report.losses.items()}
        for rank, report in reports.items()
    }


def _gather(by_rank: Mapping[int, Any]) -> list[Any]:
    return [value for part in comm.all_gather_objects(list(by_rank.values())) for value in part]
