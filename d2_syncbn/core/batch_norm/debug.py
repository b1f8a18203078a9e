"""Turning "one rank skipped a synced layer" into an error."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed import ProcessGroup

from ..comm.collectives import all_gather_objects, get_rank, get_world_size
from .kinds import unwrap
from .layer import SyncBatchNorm

_ADVICE = (
    "All ranks of a group must call its layers in the same order. Where a rank has no data for "
    "a layer, pass it an empty batch."
)


def debug_sync_batchnorm(model: nn.Module, *, timeout: float = 60.0) -> None:
    """Make the model's `SyncBatchNorm` layers check that all ranks are in the same layer.

    Every rank must call this. Without the check the fault can be silent: ranks that meet in
    different layers of the same width pool each other's statistics, and training goes on.

    With it they raise an error that names the layers, and so does a rank that waits in a layer
    for over ``timeout`` seconds. The check costs a host exchange before each collective. Copies of
    the model are not checked.
    """
    if get_world_size() == 1:
        return
    layers = {n: m for n, m in unwrap(model).named_modules() if isinstance(m, SyncBatchNorm)}
    world = tuple(range(get_world_size()))
    members = {name: layer._group.ranks or world for name, layer in layers.items()}
    # Groups of their own, so that the check cannot be paired with some other collective.
    groups = {
        ranks: dist.new_group(list(ranks), timedelta(seconds=timeout), backend="gloo")
        for ranks in sorted(set().union(*all_gather_objects(set(members.values()))))
    }
    for name, layer in layers.items():
        layer._monitor = _Monitor(name, members[name], groups[members[name]])


@dataclass
class _Monitor:
    layer: str
    ranks: tuple[int, ...]
    group: ProcessGroup

    def __call__(self, direction: str) -> None:
        here = f"the {direction} of {self.layer!r}"
        try:
            places = all_gather_objects(here, self.group)
        except RuntimeError as error:
            raise RuntimeError(
                f"Rank {get_rank()} waited in {here}, and not all of ranks {list(self.ranks)} "
                f"came. {_ADVICE}"
            ) from error
        if len(set(places)) > 1:
            where = "; ".join(f"rank {r} is in {place}" for r, place in zip(self.ranks, places))
            raise RuntimeError(f"Ranks are in different synced layers: {where}. {_ADVICE}")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()
