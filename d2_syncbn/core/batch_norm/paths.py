"""Choosing, once for each device and group, between the Triton kernels and the portable path.

Both make the same collectives with the same sizes, so no choice made here can cause a hang.
"""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import InputError, describe
from .fused import Fused
from .moments import Moments
from .portable import Local, Portable, RunningStats

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
# Triton's interpreter runs the kernels on CPU tensors.
_DEVICES = ("cuda", "cpu") if os.environ.get("TRITON_INTERPRET") == "1" else ("cuda",)


class Fallback(Portable):
    """The portable path on a device where other ranks may be using the kernels.

    On such a device each rank appends a flag to the vector that the group sums: 1 here, and 0 in
    the kernels. The sum tells `agree_on_path` whether any rank has fallen back.
    """

    def message(self, local: Local) -> Tensor:
        return F.pad(super().message(local), (0, 1), value=1.0)


PORTABLE = Portable()
FALLBACK = Fallback()

Ranks = tuple[int, ...] | None
chosen: dict[tuple[torch.device, torch.dtype], Portable] = {}
_agreed: dict[tuple[torch.device, torch.dtype, Ranks], bool] = {}

KERNELS = ("auto", "triton", "torch")
_pins = ["auto"]


@contextmanager
def pinned(kernels: str) -> Iterator[None]:
    """With "triton", a failure of the kernels is an error. With "torch", they are not used."""
    _pins.append(kernels)
    try:
        yield
    finally:
        _pins.pop()


def kernels_in_use() -> str:
    """Whether the layers have so far run on "triton" or on "torch" operators."""
    has_kernels = any(isinstance(path, Fused) for path in chosen.values())
    is_used = has_kernels and _pins[-1] != "torch" and all(_agreed.values())
    return "triton" if is_used else "torch"


def is_transformed() -> bool:
    """Whether a transform of `torch.func` is running."""
    return torch._C._are_functorch_transforms_active()


def _is_traced(x: Tensor) -> bool:
    """Whether operators on ``x`` may be recorded or transformed, and not only run."""
    return type(x) not in (Tensor, nn.Parameter) or is_transformed() or torch.jit.is_tracing()


def is_eager_on_cpu(x: Tensor) -> bool:
    """Whether the host can read what is computed from ``x``, with no sync and no trace to break."""
    if not x.is_cpu or torch.compiler.is_compiling():
        return False
    return not (_is_traced(x) or torch._C._len_torch_dispatch_stack())


def choose_path(x: Tensor, ranks: Ranks = None) -> Portable:
    """The path for ``x`` in the group of ``ranks``. First use on a device checks the kernels."""
    key = x.device, x.dtype
    if x.device.type not in _DEVICES:
        return chosen.get(key, PORTABLE)
    if _is_traced(x) or _pins[-1] == "torch" or not _agreed.get((*key, ranks), True):
        return FALLBACK
    if key not in chosen:
        chosen[key] = _load(*key)
    path = chosen[key]
    if not isinstance(path, Fused) and _pins[-1] == "triton" and x.dtype in _DTYPES:
        raise InputError(
            "MODEL.SYNC_BN.KERNELS is 'triton', but Triton is not installed or its kernels failed "
            "their check. Install the version that torch asks for, or set the key to 'torch'."
        )
    return path


def agree_on_path(path: Portable, x: Tensor, ranks: Ranks, sums: Tensor) -> Portable:
    """Fall back if any rank of the group did, so that all round their statistics alike.

    This reads the group's first summed message on the host, and no later one.
    """
    key = x.device, x.dtype, ranks
    if not isinstance(path, Fused):
        return path
    if key not in _agreed:
        _agreed[key] = sums[-1].item() == 0
    return path if _agreed[key] else FALLBACK


def _load(device: torch.device, dtype: torch.dtype) -> Portable:
    if dtype not in _DTYPES or find_spec("triton") is None:
        return FALLBACK
    try:
        from . import kernels
    except Exception as error:
        return _fall_back(error, device, dtype)
    return checked(Fused(kernels), device, dtype)


def checked(path: Portable, device: torch.device, dtype: torch.dtype) -> Portable:
    """Test ``path`` against the portable path. Return it if it passes, and else the fallback."""
    generator = torch.Generator().manual_seed(0)
    # Each of these is compiled separately: a width that 16 divides, another, and channels_last.
    cases = [(16, torch.contiguous_format), (15, torch.contiguous_format), (3, torch.channels_last)]
    try:
        for width, layout in cases:
            data = torch.randn(2, 9, 80, 5, width, generator=generator, device="cpu") * 2 + 1
            x = data[0].to(device, dtype, memory_format=layout)
            grad = data[1].to(device, dtype, memory_format=layout)
            for ours, expected in zip(_every_step(path, x, grad), _every_step(FALLBACK, x, grad)):
                error = max(1e-4, 4 * torch.finfo(expected.dtype).eps)
                torch.testing.assert_close(ours, expected, rtol=error, atol=error)
    except Exception as error:
        return _fall_back(error, device, dtype)
    return path


def _every_step(path: Portable, x: Tensor, grad: Tensor) -> list[Tensor]:
    weight = torch.linspace(-1, 1, x.shape[1], dtype=torch.float32, device=x.device)
    batches = x.new_zeros((), dtype=torch.int64)
    dropped = x.new_zeros((), dtype=torch.int64)
    running = RunningStats(weight.clone(), weight.abs(), batches, 0.1, True)
    total = Moments.empty(x.shape[1], x.device)
    local = path.measure(x, 3)
    path.accumulate(total, dropped, local)
    stats = path.finish(local, 2 * path.message(local), torch.float32, running)
    y = path.normalize(x, stats, weight, weight.flip(0), 1e-5)
    *gradients, sums = path.gradient_sums(grad, x, stats, weight, 1e-5)
    grad_x = path.input_gradient(grad, x, stats, weight, 1e-5, sums)
    counts = torch.stack([batches, dropped]).double()
    return [*total, *stats, running.mean, running.var, counts, y, *gradients, grad_x]


def _fall_back(error: Exception, device: torch.device, dtype: torch.dtype) -> Portable:
    warnings.warn(
        f"SyncBatchNorm's Triton kernels failed their check for {dtype} on {device}, so it uses "
        "slower torch operators. Check that Triton's version is the one that torch asks for, and "
        f"that a C compiler is installed. The failure was {describe(error)}",
        stacklevel=2,
    )
    return FALLBACK
