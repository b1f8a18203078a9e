"""What one layer asks of a GPU, counted on meta tensors. This needs no GPU and no Triton.

A launch is a Triton kernel, or a torch operator that is not a view or an allocation. A pass reads
or writes a tensor of the activation's size.
"""

import argparse
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import astuple, dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed._tools.fake_collectives  # lets collectives take meta tensors
import torch.fx.experimental._config
from torch import Tensor, nn
from torch.nn.modules._functions import SyncBatchNorm as TorchFunction
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from d2_syncbn import SyncBatchNorm
from d2_syncbn.core.batch_norm import paths
from d2_syncbn.core.batch_norm.fused import Fused
from d2_syncbn.core.precise_bn.recorder import Recorder

from .gpu_layer import PORTABLE, TORCH, on_path, two_fake_ranks
from .report import Timing, show

SHAPE = (2, 64, 30, 40)
# These operators have no meta kernel. Each returns that many per-channel vectors.
_VECTORS = {
    "batch_norm_update_stats": 2,
    "batch_norm_stats": 2,
    "batch_norm_gather_stats_with_counts": 2,
    "batch_norm_backward_reduce": 4,
}


@dataclass
class Cost:
    launches: int = 0
    passes: int = 0
    host_syncs: int = 0
    collectives: int = 0


class DryKernels:
    """Stands in for the module of Triton kernels, and hands each launch's arguments to ``seen``."""

    def __init__(self, seen: Callable[[Any], object]) -> None:
        self._seen = seen

    def __getattr__(self, kernel: str) -> "DryKernels":
        return self

    def __getitem__(self, grid: Any) -> Callable[..., object]:
        return lambda *args, **options: self._seen(args)


class _Counter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.cost = Cost()

    def launch(self, tensors: Any) -> None:
        size = torch.Size(SHAPE).numel()
        self.cost.launches += 1
        for tensor in tree_leaves(tensors):
            if isinstance(tensor, Tensor) and tensor.numel() == size and 0 not in tensor.stride():
                self.cost.passes += 1

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        if name in ("_local_scalar_dense", "equal"):
            self.cost.host_syncs += 1
            return True
        if name == "index" and args[1][0].dtype == torch.bool:  # the result's size is data
            self.cost.host_syncs += 1
            result = torch.empty_like(args[0])
        elif name in _VECTORS:
            result = tuple(torch.empty(SHAPE[1], device="meta") for _ in range(_VECTORS[name]))
        elif name in ("batch_norm_elemt", "batch_norm_backward_elemt"):
            result = torch.empty_like(args[0])
        else:
            result = func(*args, **(kwargs or {}))
        if name == "batch_norm_gather_stats_with_counts":  # it takes the input only for its dtype
            args = args[1:]
        elif name == "native_batch_norm_backward":  # the meta kernel ignores the output mask
            result = tuple(part if wanted else None for part, wanted in zip(result, args[-1]))
        if func.namespace == "c10d":
            self.cost.collectives += 1
        elif (
            not func.is_view
            and "empty" not in name
            and name not in ("_unsafe_view", "promote_types")
        ):
            self.launch((args, result))
        return result


def _torch_layer(layer: nn.SyncBatchNorm, x: Tensor) -> Tensor:
    """What ``nn.SyncBatchNorm.forward`` does once it has made sure that ``x`` is on a GPU."""
    layer.num_batches_tracked.add_(1)
    state = layer.weight, layer.bias, layer.running_mean, layer.running_var
    return TorchFunction.apply(x, *state, layer.eps, layer.momentum, dist.group.WORLD, 2)


def count(
    layer: nn.Module,
    dtype: torch.dtype = torch.float32,
    layout: torch.memory_format = torch.contiguous_format,
    *,
    triton: bool = True,
    precise_bn: bool = False,
) -> Cost:
    """The cost of a training forward and backward, or of a batch of PreciseBN, on two ranks."""
    counter = _Counter()
    layer = layer.to("meta")
    x = torch.empty(SHAPE, dtype=dtype, device="meta", memory_format=layout, requires_grad=True)
    grad = torch.empty_like(x)
    is_torchs = isinstance(layer, nn.SyncBatchNorm)
    forward = partial(_torch_layer, layer) if is_torchs and not precise_bn else layer
    recorder = Recorder(layer, sync=True)
    attached = recorder.attached() if precise_bn else nullcontext()
    recording = recorder if precise_bn else nullcontext()
    path = Fused(DryKernels(counter.launch)) if triton else paths.FALLBACK
    with two_fake_ranks(), on_path(path, x.device, dtype), counter, attached, recording:
        for _ in range(2):  # the first batch of PreciseBN also makes its accumulators
            cost = counter.cost = Cost()
            y = forward(x)
            if not precise_bn:
                torch.autograd.grad(y, [x, *layer.parameters()], grad)
        counter.cost = Cost()
    return cost


def host_times(rounds: int = 41, calls: int = 50) -> dict[str, Timing]:
    """The host's seconds for a forward and a backward, without what Triton's launcher takes.

    Each operator of the dispatcher that would launch a kernel returns at once here.
    """
    x = torch.empty(SHAPE, device="meta", requires_grad=True)
    grad = torch.empty_like(x)
    theirs = nn.SyncBatchNorm(SHAPE[1]).to("meta")
    ours = SyncBatchNorm(SHAPE[1]).to("meta")
    library = torch.library.Library("aten", "IMPL")
    vector = torch.empty(SHAPE[1], device="meta")
    for name, count in list(_VECTORS.items())[1:]:
        library.impl(name, lambda *args, n=count: (vector.new_empty(SHAPE[1]),) * n, "Meta")
    for name in ("batch_norm_elemt", "batch_norm_backward_elemt"):
        library.impl(name, lambda first, *args: first.new_empty(SHAPE), "Meta")
    contenders = {"ours": (ours, ours), TORCH: (partial(_torch_layer, theirs), theirs)}
    times: dict[str, list[float]] = {name: [] for name in contenders}
    path = Fused(DryKernels(lambda args: None))
    shapes = torch.fx.experimental._config.patch(meta_nonzero_assume_all_nonzero=True)
    with two_fake_ranks(), on_path(path, x.device, x.dtype), shapes:
        for _ in range(rounds + 1):
            for name, (forward, layer) in contenders.items():
                start = time.perf_counter()
                for _ in range(calls):
                    torch.autograd.grad(forward(x), [x, *layer.parameters()], grad)
                times[name].append((time.perf_counter() - start) / calls)
    return {name: Timing(values[1:]) for name, values in times.items()}


def run(args: argparse.Namespace) -> None:
    from detectron2.layers import NaiveSyncBatchNorm

    channels = SHAPE[1]
    headers = ["layer", "launches", "passes", "host syncs", "collectives"]
    ours = {"ours": True, PORTABLE: False}
    costs = {name: count(SyncBatchNorm(channels), triton=on) for name, on in ours.items()}
    costs[TORCH] = count(nn.SyncBatchNorm(channels))
    costs["NaiveSyncBatchNorm"] = count(NaiveSyncBatchNorm(channels))
    show("One layer, forward and backward", headers, [[n, *astuple(c)] for n, c in costs.items()])
    times = host_times()
    row = [*(f"{t.median * 1e6:.0f}" for t in times.values()), times["ours"].over(times[TORCH])]
    show("The host's µs for one forward and backward", [*times, "ratio"], [row])
