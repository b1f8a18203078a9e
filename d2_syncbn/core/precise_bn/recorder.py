"""Recording the inputs of a model's BN layers, in forwards that change none of its state."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..batch_norm.kinds import (
    BatchNorm,
    group_of,
    has_known_forward,
    is_synced,
    live_bn_layers,
    weighting_of,
)
from ..batch_norm.layer import rank_weight, sum_message
from ..batch_norm.moments import Moments, stats_dtype
from ..batch_norm.paths import choose_path
from ..batch_norm.portable import Local, Portable
from ..comm.collectives import get_world_size
from ..sampling.seeds import on_device_of, preserved_rng
from ..state.snapshot import Snapshot


class Recorder:
    """Accumulates the moments of what reaches each live BN layer on this rank.

    A layer would compute those same moments again to normalise its batch. So while we record,
    each layer of a known kind runs in eval mode, with the batch's statistics put in place of its
    running ones. Its output is its training output, at half the work. For synced layers this also
    lets us do the pooling, in which a rank can have no weight or no input, on any device.
    """

    def __init__(self, model: nn.Module, *, sync: bool) -> None:
        self._model = model
        self._sync = sync
        self.layers = live_bn_layers(model)
        self.moments: dict[nn.Module, Moments] = {}
        self.non_finite: dict[nn.Module, Tensor] = {}  # calls left out
        self.reused: set[nn.Module] = set()
        self._recorded = set(self.layers.values())
        self._calls: Counter[nn.Module] = Counter()
        self._counts = True

    def begin_batch(self, *, counts: bool) -> None:
        """A batch that does not count is only there to keep this rank's collectives in step."""
        self._calls.clear()
        self._counts = counts

    @contextmanager
    def attached(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            stack.enter_context(on_device_of(self._model))
            stack.enter_context(preserved_rng(device=True))
            stack.callback(Snapshot(self._model).restore)
            if hasattr(torch.compiler, "set_stance"):
                stack.enter_context(torch.compiler.set_stance("force_eager"))  # run our hooks
            for module in self._model.modules():
                self._attach(module, stack)
            yield

    def _attach(self, module: nn.Module, stack: ExitStack) -> None:
        if isinstance(module, DistributedDataParallel):
            module.require_forward_param_sync = False  # or a forward would broadcast buffers
        elif isinstance(module, BatchNorm) and module.training:
            driven = has_known_forward(module)
            module.training = not driven
            hook = partial(self._before_forward, driven=driven)
            stack.callback(module.register_forward_pre_hook(hook, with_kwargs=True).remove)

    @torch.compiler.disable
    def _before_forward(
        self, layer: BatchNorm, args: tuple[Any, ...], kwargs: dict[str, Any], *, driven: bool
    ) -> None:
        x = args[0] if args else next(iter(kwargs.values()))
        path = choose_path(x)
        sums = None
        synced = self._sync and is_synced(layer) and get_world_size(group_of(layer)) > 1
        local = path.measure(x, rank_weight(x, weighting_of(layer)) if self._counts else 0)
        if self._counts and layer in self._recorded:
            self._record(layer, path, local)
        if not driven:
            return
        if synced:
            sums = sum_message(path.message(local), layer, group_of(layer))
        mean, var, _ = path.finish(local, sums, stats_dtype(x), None)
        dtype = mean.dtype if layer.weight is None else layer.weight.dtype
        layer.running_mean = mean.to(dtype)
        layer.running_var = var.to(dtype)

    def _record(self, layer: BatchNorm, path: Portable, local: Local) -> None:
        self._calls[layer] += 1
        if self._calls[layer] > 1:
            self.reused.add(layer)
        if layer not in self.moments:
            self.moments[layer] = Moments.empty(len(local.mean), local.mean.device)
            self.non_finite[layer] = local.mean.new_zeros((), dtype=torch.int64)
        path.accumulate(self.moments[layer], self.non_finite[layer], local)
