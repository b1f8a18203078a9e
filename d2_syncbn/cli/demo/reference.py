"""A slow float64 reference for PreciseBN, which shares no arithmetic with the fast path."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from ...core.batch_norm.kinds import live_bn_layers, running_stats
from ...core.batch_norm.moments import distance
from ...core.comm.collectives import all_gather_objects


class InputReference:
    """The statistics of all that reaches a model's BN layers, on all ranks, while it watches."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._sums: dict[str, Tensor] = {}  # of the 0th, 1st and 2nd powers

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as stack:
            for name, layer in live_bn_layers(self._model).items():
                stack.callback(layer.register_forward_pre_hook(partial(self._add, name)).remove)
            yield

    def _add(self, name: str, layer: nn.Module, args: tuple[Tensor, ...]) -> None:
        x = args[0].detach().transpose(0, 1).flatten(1).double()
        sums = torch.stack([x.new_full((len(x),), x.shape[1]), x.sum(1), x.square().sum(1)])
        self._sums[name] = sums.cpu() + self._sums.get(name, 0)

    def errors(self) -> dict[str, tuple[float, float]]:
        """Each layer's `distance` from the reference, on the worst rank. All ranks must call."""
        gathered = all_gather_objects(self._sums)
        stats, mine = running_stats(self._model), {}
        for name in self._sums:
            count, total, squares = torch.stack([sums[name] for sums in gathered]).sum(0)
            mean = total / count
            own_mean, own_var = (buffer.cpu() for buffer in stats[name])
            mine[name] = distance(own_mean, own_var, mean, squares / count - mean.square())
        ranks = all_gather_objects(mine)
        return {n: (max(r[n][0] for r in ranks), max(r[n][1] for r in ranks)) for n in mine}
