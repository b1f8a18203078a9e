"""Finding the BN layers whose statistics differ between ranks."""

import hashlib
from dataclasses import dataclass

import torch
from torch import nn

from ..batch_norm.kinds import is_sharded, running_stats, unwrap
from ..batch_norm.moments import distance
from ..comm.collectives import (
    all_gather_objects,
    all_reduce_host,
    first_disagreement,
    get_world_size,
)
from ..errors import InputError, format_list
from ..state.values import bytes_of


def digest_of(tensor: torch.Tensor) -> bytes:
    return hashlib.blake2b(bytes_of(tensor), digest_size=16).digest()


@dataclass(frozen=True)
class BNAudit:
    """The result of `audit_bn`. It prints as a table."""

    num_layers: int
    world_size: int
    # For each layer that differs, the largest gap between two ranks: of a mean in units of sigma,
    # and of a variance relative to the smaller one.
    spread: dict[str, tuple[float, float]]
    # The trainable parameters that differ, as they do when gradients are not averaged.
    differing_parameters: tuple[str, ...] = ()

    @property
    def identical(self) -> bool:
        """Whether all ranks have the same running statistics."""
        return not self.spread

    @property
    def differing_layers(self) -> list[str]:
        return list(self.spread)

    @property
    def max_spread(self) -> tuple[float, float]:
        means, variances = zip((0.0, 0.0), *self.spread.values())
        return max(means), max(variances)

    def __str__(self) -> str:
        if self.world_size == 1:
            return "BN audit: there is one rank, so nothing can differ."
        counts = f"{len(self.spread)} of {self.num_layers}"
        head = f"BN audit: {counts} layers differ between {self.world_size} ranks."
        names = self.differing_parameters
        if names:
            head += f" {len(names)} trainable parameters differ: {format_list(names, 3)}."
        if self.identical:
            return head
        width = max(len(name) for name in ("layer", *self.spread))
        rows = [f"{name:{width}}  {m:12.2e}  {v:14.2e}" for name, (m, v) in self.spread.items()]
        return "\n".join([head, f"{'layer':{width}}  mean (sigma)  var (relative)", *rows])


def differing_parameters(model: nn.Module) -> tuple[str, ...]:
    """The trainable parameters whose bits differ between ranks. Every rank must call this."""
    mine = {}
    if get_world_size() > 1 and not is_sharded(model):
        parameters = unwrap(model).named_parameters()
        mine = {name: digest_of(p) for name, p in parameters if p.requires_grad}
    ranks = all_gather_objects(mine)
    return tuple(name for name in mine if any(other.get(name) != mine[name] for other in ranks))


def audit_bn(model: nn.Module) -> BNAudit:
    """Compare running statistics and parameters between ranks, bit for bit. All must call this."""
    stats = {
        name: torch.stack([mean.detach().cpu().double(), var.detach().cpu().double()])
        for name, (mean, var) in running_stats(model).items()
    }
    layouts = all_gather_objects([(name, pair.shape) for name, pair in stats.items()])
    other = first_disagreement(layouts)
    if other is not None:
        raise InputError(
            f"Ranks 0 and {other} have different BN layers. Pass the same model on every rank."
        )
    digests = all_gather_objects({name: digest_of(pair) for name, pair in stats.items()})
    differing = [name for name in stats if any(d[name] != digests[0][name] for d in digests)]
    spread = _spread({name: stats[name] for name in differing}) if differing else {}
    return BNAudit(len(stats), get_world_size(), spread, differing_parameters(model))


def _spread(stats: dict[str, torch.Tensor]) -> dict[str, tuple[float, float]]:
    """`BNAudit.spread`, from each layer's (2, C) mean and variance. Every rank must call this."""
    flat = torch.cat(list(stats.values()), dim=1)
    # The largest of the negated values is the smallest value, so one collective finds both.
    own = torch.stack([flat, -flat]).nan_to_num(torch.inf, torch.inf, -torch.inf)
    extremes = all_reduce_host(own, "MAX")
    widths = [pair.shape[1] for pair in stats.values()]
    spread = {}
    for name, (high, negated_low) in zip(stats, extremes.split(widths, dim=2)):
        spread[name] = distance(*high, *-negated_low)
    return spread
