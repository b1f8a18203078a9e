"""Measuring what a model's BN layers normalise, at the batch-norm operator."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode

from ..batch_norm.functions import normalize_differentiably
from ..batch_norm.kinds import group_of, is_synced, live_bn_layers, weighting_of
from ..batch_norm.layer import rank_weight, sum_message
from ..batch_norm.moments import stats_dtype
from ..batch_norm.paths import PORTABLE, choose_path
from ..comm.collectives import get_world_size, sum_over
from ..errors import InputError, format_list
from ..sampling.seeds import on_device_of, preserved_rng
from ..state.snapshot import Snapshot
from .statistics import LayerStatistics, StatisticsTable
from .synced_layers import calling_the_operator, current_synced_layer


class BatchNormCall(NamedTuple):
    """The arguments of ``F.batch_norm``."""

    input: Tensor
    running_mean: Tensor | None
    running_var: Tensor | None
    weight: Tensor | None = None
    bias: Tensor | None = None
    training: bool = False
    momentum: float = 0.1
    eps: float = 1e-5


_TORCH_ORDER = (
    "input",
    "weight",
    "bias",
    "running_mean",
    "running_var",
    *BatchNormCall._fields[5:],
)


def _parse_call(func: Any, args: Any, kwargs: dict[str, Any]) -> BatchNormCall:
    if func is F.batch_norm:
        return BatchNormCall(*args, **kwargs)
    given = dict(zip(_TORCH_ORDER, args), **kwargs)
    return BatchNormCall(**{name: given[name] for name in _TORCH_ORDER})


class Recorder(TorchFunctionMode):
    """Accumulates on this rank the moments of all that would update a BN layer's statistics.

    The operator would compute those same moments again, so the recorder normalises the batch in
    its place. That gives the training output at half the work, and leaves the buffers as they are.
    It also pools for the synced layers, so that a rank can have no weight in their statistics.

    Args:
        sync: False lets synced layers normalise by this rank's batch.
    """

    def __init__(self, model: nn.Module, *, sync: bool) -> None:
        super().__init__()
        self._model = model
        self._sync = sync
        self.layers = live_bn_layers(model)
        self.statistics = StatisticsTable(self.layers)
        self.reused: set[LayerStatistics] = set()
        self._calls: Counter[LayerStatistics] = Counter()
        self._has_weight = True

    def begin_batch(self, *, has_weight: bool) -> None:
        """A batch without weight is only there to keep this rank's collectives in step."""
        self._calls.clear()
        self._has_weight = has_weight

    def check_all_updates_seen(self) -> None:
        names = self.statistics.changed_layers()
        if names:
            listed = format_list(f"{name} ({type(self.layers[name]).__name__})" for name in names)
            raise InputError(
                f"PreciseBN cannot see what {listed} normalises, since such a layer updates its "
                "running statistics by itself. Let it pass them to F.batch_norm or to the forward "
                "of its base class, use d2_syncbn.SyncBatchNorm, or put it in eval mode."
            )

    @contextmanager
    def attached(self) -> Iterator[None]:
        """Prepare the model for forwards under this mode, and put its state back afterwards."""
        with ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            stack.enter_context(on_device_of(self._model))
            stack.enter_context(preserved_rng(device=True))
            stack.callback(Snapshot(self._model).restore)
            if hasattr(torch.compiler, "set_stance"):
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            for module in self._model.modules():
                if isinstance(module, DistributedDataParallel):
                    module.require_forward_param_sync = False  # or it would broadcast buffers
                elif module.training and is_synced(module):
                    stack.enter_context(calling_the_operator(module))
            yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.batch_norm or func is torch.batch_norm:
            output = self._batch_norm(_parse_call(func, args, kwargs))
            if output is not None:
                return output
        return func(*args, **kwargs)

    @torch.compiler.disable
    def _batch_norm(self, call: BatchNormCall) -> Tensor | None:
        """The call's output in training, or None if it is none of our business."""
        synced_layer = current_synced_layer()
        if not call.training and synced_layer is None:
            return None
        x = call.input
        found = self.statistics.find(call.running_mean, call.running_var)
        if found is None and synced_layer is None:
            return None
        if call.running_mean is not None and x.shape[1:2] != call.running_mean.shape:
            return None  # torch has the error for that
        path = choose_path(x)
        weighting = "elements" if synced_layer is None else weighting_of(synced_layer)
        local = path.measure(x, rank_weight(x, weighting) if self._has_weight else 0)
        if found is not None and self._has_weight:
            statistics, channels = found
            statistics.add(channels, path, local)
            self._calls[statistics] += 1
            if self._calls[statistics] > 1:
                self.reused.add(statistics)
        sums = None
        reduce = None
        if synced_layer is not None and self._sync:
            group = group_of(synced_layer)
            if get_world_size(group) > 1:
                sums = sum_message(path.message(local), synced_layer, group)
                reduce = partial(sum_over, group=group)
        stats = path.finish(local, sums, stats_dtype(x), None)
        if torch.is_grad_enabled():  # the forward takes gradients of its own
            return normalize_differentiably(x, call.weight, call.bias, stats, call.eps, reduce)
        return PORTABLE.normalize(x, stats, call.weight, call.bias, call.eps)
