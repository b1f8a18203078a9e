"""Recording the inputs of a model's BN layers during forwards that leave no trace."""

import sys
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
    has_base,
    has_known_forward,
    is_synced,
    live_bn_layers,
    weighting_of,
)
from ..batch_norm.layer import rank_weight
from ..batch_norm.moments import Moments, channel_moments, merge, pool, stats_dtype
from ..comm.collectives import get_world_size
from ..sampling.seeds import preserved_rng


class Recorder:
    """Accumulates the moments of what reaches each live BN layer on this rank.

    A layer would compute those same moments again to normalise its batch. So while we record,
    each layer of a known kind runs in eval mode, with the batch's statistics put in place of its
    running ones. Its output is its training output, at half the work. For synced layers this also
    lets us do the pooling, in which a rank can have no weight or no input, on any device.
    """

    def __init__(self, model: nn.Module, *, sync: bool) -> None:
        self._model, self._sync = model, sync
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
            stack.enter_context(preserved_rng(device=True))
            stack.enter_context(_preserved_buffers(self._model))
            if "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance"):
                stack.enter_context(torch.compiler.set_stance("force_eager"))  # run our hooks
            for module in self._model.modules():
                self._attach(module, stack)
            yield

    def _attach(self, module: nn.Module, stack: ExitStack) -> None:
        def restore(attribute: str) -> None:
            stack.callback(setattr, module, attribute, getattr(module, attribute))

        if isinstance(module, DistributedDataParallel):
            restore("require_forward_param_sync")
            module.require_forward_param_sync = False  # or a forward would broadcast buffers
        elif has_base(module, "CycleBatchNormList"):
            restore("_pos")
        elif has_base(module, "DenseDetector"):
            # detectron2's dense detectors keep this moving average outside their buffers.
            if hasattr(module, "loss_normalizer"):
                restore("loss_normalizer")
            else:
                stack.callback(vars(module).pop, "loss_normalizer", None)
        elif isinstance(module, BatchNorm) and module.training:
            driven = has_known_forward(module)
            if driven:
                for attribute in ("training", "running_mean", "running_var"):
                    restore(attribute)
                module.training = False
            hook = partial(self._before_forward, driven=driven)
            stack.callback(module.register_forward_pre_hook(hook, with_kwargs=True).remove)

    def _before_forward(
        self, layer: BatchNorm, args: tuple[Any, ...], kwargs: dict[str, Any], *, driven: bool
    ) -> None:
        x = args[0] if args else next(iter(kwargs.values()))
        moments = channel_moments(x)
        if self._counts and layer in self._recorded:
            self._record(layer, moments)
        if not driven:
            return
        if self._sync and is_synced(layer) and get_world_size(group_of(layer)) > 1:
            weight = rank_weight(x, weighting_of(layer)) if self._counts else 0
            moments = moments._replace(weight=torch.full_like(moments.weight, weight))
            moments = pool(moments, group_of(layer), layer)
        dtype = stats_dtype(x) if layer.weight is None else layer.weight.dtype
        layer.running_mean, layer.running_var = moments.mean.to(dtype), moments.var.to(dtype)

    def _record(self, layer: BatchNorm, moments: Moments) -> None:
        self._calls[layer] += 1
        if self._calls[layer] > 1:
            self.reused.add(layer)
        finite = moments.is_finite()
        moments = Moments(*(part.where(finite, 0.0) for part in moments))
        self.non_finite[layer] = (~finite).long() + self.non_finite.get(layer, 0)
        if layer in self.moments:
            moments = merge(self.moments[layer], moments)
        self.moments[layer] = moments


@contextmanager
def _preserved_buffers(model: nn.Module) -> Iterator[None]:
    """Put back every buffer, as the same object: spectral norm and observers change theirs too."""
    saved = [
        (module, name, buffer, buffer.clone())
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
    ]
    try:
        yield
    finally:
        for module, name, buffer, old in saved:
            setattr(module, name, buffer)
            if not torch.equal(buffer, old):
                buffer.resize_as_(old).copy_(old)
