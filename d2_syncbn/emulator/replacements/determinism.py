"""--deterministic: the table of repeatable operators, and switches that cannot be set back."""

import atexit
import sys
from contextlib import ExitStack
from types import ModuleType
from typing import Any

import torch

from ...core.memory.out_of_memory import exit_when_out_of_memory
from ...core.repeatable.table import (
    NONDETERMINISTIC_LAYERS,
    deterministic_kernels,
    repeatable_operators,
)
from ..options import current_options
from .patching import replace

_for_ever = ExitStack()
atexit.register(_for_ever.close)  # while torch is still whole


def _constant(value: bool) -> property:
    """A property that ignores what it is set to."""
    return property(lambda owner: value, lambda owner, new: None)


def keep_deterministic() -> None:
    """Nearly every script turns cuDNN's benchmark on, so these switches can no longer be set."""
    _for_ever.enter_context(deterministic_kernels())
    exit_when_out_of_memory()
    # Attention takes its fused path only when no function mode is on, as with enough real GPUs.
    torch.backends.mha.set_fastpath_enabled(False)
    for name, value in (("benchmark", False), ("deterministic", True)):
        setattr(type(torch.backends.cudnn), name, _constant(value))

        @replace(torch._C, f"_set_cudnn_{name}")
        def set_flag(original: Any, asked: bool, value: bool = value) -> None:
            original(value)

    for owner, name in (
        (torch, "use_deterministic_algorithms"),
        (torch._C, "_set_deterministic_algorithms"),
    ):

        @replace(owner, name)
        def use(original: Any, *args: Any, **kwargs: Any) -> None:
            original(True)


def patch_torchvision(torchvision: ModuleType) -> None:
    if current_options().deterministic:
        _for_ever.enter_context(repeatable_operators("torchvision"))


def patch_detectron2(layers: ModuleType) -> None:
    for kind, way_out in NONDETERMINISTIC_LAYERS.items() if current_options().deterministic else ():
        text = f"The backward of detectron2's {kind} makes atomic adds, so `d2-syncbn run "
        text += f"--deterministic` cannot make it repeat. {way_out} Or leave that flag out."

        def refuse(*args: Any, text: str = text) -> None:
            raise RuntimeError(text)

        module = sys.modules[getattr(layers, kind).__module__]
        getattr(module, f"_{kind}").backward = staticmethod(refuse)
