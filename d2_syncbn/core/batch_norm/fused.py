"""The steps of synchronised BN as one or two Triton launches each."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import describe
from .moments import Moments, is_channels_last, values_per_channel
from .portable import Local, Portable, RunningStats, Statistics

# The tile sizes decide the order of every sum, so they are the same on every GPU.
_NCHW_TILE = {"RUN": 64, "BLOCK_C": 4, "BLOCK_P": 512}
_CHANNELS_LAST_TILE = {"RUN": 1, "BLOCK_C": 64, "BLOCK_P": 32}
_PARTS_TILE = {"BLOCK_C": 8, "BLOCK_P": 128}
_PROGRAMS = 1024  # about how many Triton programs share the first stage of a sum
_CHANNEL_BLOCK = 1024  # channels at a time, in the kernels that run as a single program


def _cdiv(a: int, b: int) -> int:
    """Divide, and round up."""
    return (a + b - 1) // b


class _Tiling(NamedTuple):
    """How the kernels cut up one shape of activation."""

    sizes: tuple[int, int, int]  # samples, channels and width
    tile: dict[str, int]
    blocks: int  # of channels
    tiles: int  # in each block
    steps: int  # tiles that one program sums
    parts: int  # programs that sum each block


@lru_cache(maxsize=1024)
def _tiling(shape: torch.Size, channels_last: bool) -> _Tiling:
    samples = shape[0]
    channels = shape[1]
    width = shape[2:].numel()
    tile = _NCHW_TILE
    if channels_last or width == 1:
        samples *= width
        width = 1
        tile = _CHANNELS_LAST_TILE
    tiles = _cdiv(samples * _cdiv(width, tile["RUN"]), tile["BLOCK_P"] // tile["RUN"])
    blocks = _cdiv(channels, tile["BLOCK_C"])
    steps = max(2, _cdiv(tiles * blocks, _PROGRAMS))
    return _Tiling((samples, channels, width), tile, blocks, tiles, steps, _cdiv(tiles, steps))


def _tiled(x: Tensor) -> tuple[Tensor, _Tiling]:
    """``x`` in one of the two layouts that the kernels read, which is usually no copy."""
    if not x.is_contiguous() and is_channels_last(x):
        return x, _tiling(x.shape, True)
    return x.contiguous(), _tiling(x.shape, False)


def _tiled_with(grad: Tensor, x: Tensor) -> tuple[Tensor, Tensor, _Tiling]:
    """`_tiled` for ``x`` and its gradient, which arrives with the same strides."""
    dense, tiling = _tiled(x)
    return grad if dense is x else grad.contiguous(), dense, tiling


def _vector(values: Tensor | None, channels: int) -> Tensor | None:
    """Check a per-channel tensor's length and make it contiguous. Kernels check no bounds."""
    if values is not None and values.numel() != channels:
        raise RuntimeError(
            f"The input has {channels} channels, but a tensor of the layer has {values.numel()} "
            "elements. Give its weight, bias and running statistics one for each channel."
        )
    return values if values is None else values.contiguous()


def _launch(kernel: Any, programs: int, *args: Any, **options: int) -> None:
    try:
        if programs:
            with torch.cuda.device_of(args[0]):  # Triton launches on the current device
                kernel[(programs,)](*args, **options)
    except Exception as error:
        # Other kernels would round differently, so a run never changes them on its way.
        raise RuntimeError(
            f"A Triton kernel of SyncBatchNorm could not start ({describe(error)}). Resume the "
            "run, and if this happens again, set MODEL.SYNC_BN.KERNELS to 'torch'."
        ) from error


class Fused(Portable):
    """For float32, float16 and bfloat16 activations.

    Args:
        kernels: the module of that name, which can be imported only where Triton is installed.
    """

    def __init__(self, kernels: Any) -> None:
        self._kernels = kernels

    def measure(self, x: Tensor, weight: int) -> Local:
        x, t = _tiled(x)
        count = values_per_channel(x)
        channels = x.shape[1]
        parts = x.new_empty(t.parts * 2 * channels, dtype=torch.float64)
        mean = parts.new_empty(channels)
        var = parts.new_empty(channels)
        message = parts.new_empty(2 * channels + 2)
        args: tuple[Any, ...] = (x, parts, t.tiles, t.steps, *t.sizes)
        _launch(self._kernels.sum_powers, t.blocks * t.parts, *args, **t.tile)
        programs = _cdiv(channels, _PARTS_TILE["BLOCK_C"])
        args = (parts, mean, var, message, t.parts, count, weight, channels)
        _launch(self._kernels.write_message, programs, *args, **_PARTS_TILE)
        return Local(count, weight, mean, var, message)

    def message(self, local: Local) -> Tensor:
        return F.pad(super().message(local), (0, 1)) if local.message is None else local.message

    def finish(
        self, local: Local, sums: Tensor | None, dtype: torch.dtype, running: RunningStats | None
    ) -> Statistics:
        channels = local.mean.numel()
        if running and any(_vector(buffer, channels) is not buffer for buffer in running[:2]):
            return super().finish(local, sums, dtype, running)  # strided buffers
        mean = torch.empty_like(local.mean, dtype=dtype)
        var = torch.empty_like(local.mean, dtype=dtype)
        stats = Statistics(mean, var, local.mean.new_empty(()))
        sums = self.message(local) if sums is None else sums
        args = (sums, local.mean, local.var, *stats, local.values, local.weight, channels)
        tracking = running or (None, None, None, None, False)
        _launch(self._kernels.finish, 1, *args, *tracking, BLOCK=_CHANNEL_BLOCK)
        return stats

    def track(self, running: RunningStats, mean: Tensor, var: Tensor, usable: Tensor) -> None:
        """Round the momentum to float32 as the kernel does, so that all ranks stay identical."""
        momentum = None if running.momentum is None else float(np.float32(running.momentum))
        running._replace(momentum=momentum).update(mean, var, usable)

    def normalize(
        self, x: Tensor, stats: Statistics, weight: Tensor | None, bias: Tensor | None, eps: float
    ) -> Tensor:
        x, t = _tiled(x)
        y = torch.empty_like(x)
        weight = _vector(weight, x.shape[1])
        bias = _vector(bias, x.shape[1])
        args = (x, y, stats.mean, stats.var, weight, bias, eps, *t.sizes)
        _launch(self._kernels.normalize, t.blocks * t.tiles, *args, **t.tile)
        return y

    def gradient_sums(
        self, grad: Tensor, x: Tensor, stats: Statistics, weight: Tensor | None, eps: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        grad, x, t = _tiled_with(grad, x)
        channels = x.shape[1]
        parts = stats.mean.new_empty(t.parts * 2 * channels)
        args: tuple[Any, ...] = (grad, x, stats.mean, parts, t.tiles, t.steps, *t.sizes)
        _launch(self._kernels.sum_gradients, t.blocks * t.parts, *args, **t.tile)
        like = stats.mean if weight is None else weight
        grad_weight = like.new_empty(channels)
        grad_bias = like.new_empty(channels)
        sums = parts.new_empty(2, channels)
        programs = _cdiv(channels, _PARTS_TILE["BLOCK_C"])
        args = (parts, stats.var, grad_weight, grad_bias, sums, eps, t.parts, channels)
        _launch(self._kernels.write_gradients, programs, *args, **_PARTS_TILE)
        return grad_weight, grad_bias, sums

    def input_gradient(
        self,
        grad: Tensor,
        x: Tensor,
        stats: Statistics,
        weight: Tensor | None,
        eps: float,
        sums: Tensor,
    ) -> Tensor:
        grad, x, t = _tiled_with(grad, x)
        result = torch.empty_like(x)
        weight = _vector(weight, x.shape[1])
        args = (grad, x, result, *stats, weight, sums.contiguous(), eps, *t.sizes)
        _launch(self._kernels.input_gradient, t.blocks * t.tiles, *args, **t.tile)
        return result

    def accumulate(self, total: Moments, dropped: Tensor, local: Local) -> None:
        channels = local.mean.numel()
        _vector(total.mean, channels)
        args = (*total, dropped, local.mean, local.var, local.values, channels)
        _launch(self._kernels.accumulate, 1, *args, BLOCK=_CHANNEL_BLOCK)
