"""Batch normalisation over the data of several ranks."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn
from torch.distributed import ProcessGroup

from ..comm.collectives import get_world_size, sum_over
from ..comm.groups import GroupHandle
from ..errors import InputError
from . import in_graph
from .functions import GroupSum, Normalize, normalize_differentiably
from .fused import Fused
from .identity import Identity, check_meetings, next_identity, sum_marked
from .moments import cast, is_channels_last, stats_dtype, values_per_channel
from .paths import agree_on_path, choose_path, is_eager_on_cpu, is_transformed
from .portable import Portable, RunningStats, Statistics
from .replay import is_recomputing, remembered

WEIGHTINGS = ("elements", "ranks", "samples")


def rank_weight(x: Tensor, weighting: str) -> int:
    """How much this rank's batch counts in its group's statistics."""
    if x.numel() == 0:
        return 0
    if weighting == "elements":
        return values_per_channel(x)
    return x.shape[0] if weighting == "samples" else 1


def sum_message(message: Tensor, layer: nn.Module, group: ProcessGroup | None) -> Tensor:
    """The group's sum of the message that a layer sends in its forward."""
    reduce = partial(sum_over, group=group)
    identity = getattr(layer, "_identity", SyncBatchNorm._identity)
    return sum_marked(message, identity, get_world_size(group), reduce)


class AnyDimBatchNorm(nn.BatchNorm2d):
    """Plain batch normalisation of (N, C, ...) input with any number of dimensions.

    The base class is the one that DDP, fvcore and detectron2 all recognise and accept.
    """

    def _check_input_dim(self, input: Tensor) -> None:
        pass  # torch.fx could not trace a check


class SyncBatchNorm(AnyDimBatchNorm):
    """Batch normalisation whose training statistics are pooled over a process group.

    It takes (N, C, ...) input of 2 to 5 dimensions on any device. Shapes may differ between
    ranks, and may be empty. In training every rank of the group must call the layer, which costs
    one collective forward and one backward, and no host sync. Ranks that meet in different layers
    get an error. In eval mode or in a group of one it is plain BN. A batch that is not finite
    leaves the group's running statistics unchanged, and so does a forward that
    `torch.utils.checkpoint` repeats.

    Args:
        process_group: the ranks to pool over. The default is the world.
        weighting: what a rank's batch counts for. ``"elements"``: its N*H*W values, which equals
            BN in one process on all the data. ``"ranks"``: the same as every other rank's, as in
            detectron2's ``naiveSyncBN``. ``"samples"``: its N, as in ``naiveSyncBN_N``. Like
            those two layers, the last two keep a biased running variance.
        bias: False leaves an affine layer with a weight only.

    The other arguments are those of `torch.nn.BatchNorm2d`.
    """

    # What `revert_sync_batchnorm` turns this layer into.
    _plain_type: type[nn.Module] = AnyDimBatchNorm
    _identity = Identity("a layer")  # that of layers which were pickled without one
    # Set by `debug_sync_batchnorm`, and called with the direction before each collective.
    _monitor: Callable[[str], None] | None = None
    # Set by `HookCheck`, and called with each layer that trains.
    _watcher: ClassVar[Callable[["SyncBatchNorm"], None] | None] = None

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: ProcessGroup | None = None,
        *,
        weighting: str = "elements",
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if weighting not in WEIGHTINGS:
            raise InputError(f"weighting is {weighting!r}. Use one of {', '.join(WEIGHTINGS)}.")
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype)
        if not bias:  # torch's own layers take this argument only in recent versions
            self.register_parameter("bias", None)
        self.weighting = weighting
        self._identity = next_identity()
        self.process_group = process_group

    def reset_parameters(self) -> None:
        self.reset_running_stats()
        for parameter, value in ((self.weight, 1.0), (self.bias, 0.0)):
            if parameter is not None:
                nn.init.constant_(parameter, value)

    @property
    def process_group(self) -> ProcessGroup | None:
        return self._group.get()

    @process_group.setter
    def process_group(self, group: ProcessGroup | None) -> None:
        self._group = GroupHandle(group)

    def extra_repr(self) -> str:
        ranks = "" if self._group.ranks is None else f", ranks={list(self._group.ranks)}"
        return f"{super().extra_repr()}, weighting={self.weighting!r}{ranks}"

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2 or input.dim() > 5:
            raise ValueError(f"Expected (N, C, ...) input of 2 to 5 dimensions, got {input.dim()}.")

    def forward(self, input: Tensor) -> Tensor:
        if isinstance(input, fx.Proxy):
            # torch.fx treats its own layers as leaves, and this one becomes a leaf too.
            tracer: Any = input.tracer
            return tracer.create_proxy("call_module", tracer.path_of_module(self), (input,), {})
        return self._finish(self._normalize(input))

    def _finish(self, output: Tensor) -> Tensor:
        """What follows the normalisation."""
        return output

    def _normalize(self, input: Tensor) -> Tensor:
        if not self.training:
            return nn.BatchNorm2d.forward(self, input)
        self._check_input_dim(input)
        if input.shape[1] != self.num_features:
            raise ValueError(f"Expected {self.num_features} channels, got {tuple(input.shape)}.")
        if torch.compiler.is_compiling():
            if not self._is_synced():
                if values_per_channel(input) > 1:
                    return self._forward_alone(input, self._running())
            elif in_graph.is_required() and self._monitor is None:
                return self._forward_in_graph(input)
        return self._forward_eagerly(input)

    # A compiler may drop, repeat or reorder a collective, and differently for each rank's shapes.
    @torch.compiler.disable
    def _forward_eagerly(self, x: Tensor) -> Tensor:
        synced = self._is_synced()
        path = choose_path(x, self._group.ranks)
        weighting = self.weighting if synced else "elements"
        running = None
        if not is_recomputing():
            running = self._running(unbiased=weighting == "elements")
            if SyncBatchNorm._watcher is not None:
                SyncBatchNorm._watcher(self)
        if not synced and values_per_channel(x) > 1:
            inaccurate = x.is_cpu and is_channels_last(x)
            if is_transformed() or not (inaccurate or isinstance(path, Fused)):
                return self._forward_alone(x, running)
        path, stats = remembered(partial(self._pool, x, path, weighting, synced, running))
        reduce = partial(self._sum, "backward") if synced else None
        if is_transformed():
            return normalize_differentiably(x, self.weight, self.bias, stats, self.eps, reduce)
        return Normalize.apply(x, self.weight, self.bias, stats, self.eps, path, reduce)

    def _forward_in_graph(self, x: Tensor) -> Tensor:
        running = self._running(unbiased=self.weighting == "elements")
        counts_for = rank_weight(x, self.weighting)
        ranks = self._group.ranks
        return in_graph.normalize(x, self.weight, self.bias, self.eps, counts_for, ranks, running)

    def _forward_alone(self, x: Tensor, running: RunningStats | None) -> Tensor:
        """Run torch's own kernel. With a momentum of 1 it returns the batch's statistics."""
        dtype = stats_dtype(x)
        weight = cast(self.weight, dtype)
        bias = cast(self.bias, dtype)
        mean = x.new_zeros(self.num_features, dtype=dtype)
        var = x.new_zeros(self.num_features, dtype=dtype)
        output = F.batch_norm(x, mean, var, weight, bias, True, 1.0, self.eps)
        if running is not None:
            running.update_if_finite(mean, var, may_read=is_eager_on_cpu(x))
        return output

    def _pool(
        self, x: Tensor, path: Portable, weighting: str, synced: bool, running: RunningStats | None
    ) -> tuple[Portable, Statistics]:
        """The path that the group agrees on, and the group's statistics."""
        local = path.measure(x, rank_weight(x, weighting))
        sums = None
        if synced:
            message = path.message(local)
            reduce = partial(self._sum, "forward")
            # Inside an autograd function, tensors are free of torch.func's wrappers.
            sums = GroupSum.apply(message, reduce) if is_transformed() else reduce(message)
            path = agree_on_path(path, x, self._group.ranks, sums)
        return path, path.finish(local, sums, stats_dtype(x), running)

    def _is_synced(self) -> bool:
        return get_world_size(self.process_group) > 1

    def _sum(self, direction: str, values: Tensor) -> Tensor:
        if self._monitor is not None:
            self._monitor(direction)
        if direction == "forward":
            return sum_message(values, self, self.process_group)
        if values.is_cuda and not torch.cuda.is_current_stream_capturing():
            check_meetings()
        return sum_over(values, self.process_group)

    def _running(self, *, unbiased: bool = False) -> RunningStats | None:
        mean = self.running_mean
        var = self.running_var
        batches = self.num_batches_tracked
        if not self.track_running_stats or mean is None:
            return None
        assert var is not None
        assert batches is not None
        return RunningStats(mean, var, batches, self.momentum, unbiased)


class SyncBatchNormAct(SyncBatchNorm):
    """A layer that ends with the two submodules of timm's ``BatchNormAct2d``."""

    drop: nn.Module
    act: nn.Module

    def _finish(self, output: Tensor) -> Tensor:
        return self.act(self.drop(output))
