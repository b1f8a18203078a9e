"""The one table of repeatable operators, for SOLVER.DETERMINISTIC and for ``run --deterministic``.

It is set at the dispatcher, so it holds in every thread, in backward and under ``checkpoint``.
"""

import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any

import torch
import torch.utils.deterministic

from . import forms
from .roi_align import roi_align_backward

_FAST: dict[str, dict[str, Callable[..., Any]]] = {
    "aten": {
        "nll_loss2d_forward": forms.nll_loss2d_forward,
        "_adaptive_avg_pool2d_backward": forms.adaptive_avg_pool2d_backward,
        "max_unpool2d": forms.max_unpool,
        "max_unpool3d": forms.max_unpool,
        "cudnn_grid_sampler_backward": forms.cudnn_grid_sampler_backward,
    },
    "torchvision": {"_roi_align_backward": roi_align_backward},
}
_ON_HOST = {
    "aten": """
        _adaptive_avg_pool3d_backward adaptive_max_pool2d_backward adaptive_max_pool3d_backward
        avg_pool3d_backward max_pool3d_with_indices_backward
        fractional_max_pool2d_backward fractional_max_pool3d_backward
        upsample_linear1d_backward upsample_bilinear2d_backward upsample_bicubic2d_backward
        upsample_trilinear3d_backward _upsample_bilinear2d_aa_backward
        _upsample_bicubic2d_aa_backward grid_sampler_2d_backward grid_sampler_3d_backward
        reflection_pad1d_backward reflection_pad2d_backward reflection_pad3d_backward
        _ctc_loss _ctc_loss_backward histc bincount median.dim
    """,
    "torchvision": """
        _roi_pool_backward _ps_roi_pool_backward _ps_roi_align_backward _deform_conv2d_backward
    """,
}
# These have a repeatable kernel from that version of torch on.
_ON_HOST_BEFORE = {"cumsum": "2.6", "kthvalue": "2.10"}
# From 0.29 on, torchvision refuses these in Python, before the dispatcher could reach our kernels.
_REPLACED_IN_TORCHVISION = """roi_align_backward_kernel roi_pool_backward_kernel compute_grad_input
    ps_roi_align_backward_kernel ps_roi_pool_backward_kernel"""
# A run on the CPU rounds this operator as one on a GPU does.
_ALSO_FOR_CPU = ("_roi_align_backward",)

# detectron2 calls these layers' kernels past the dispatcher, so nothing can take their place.
NONDETERMINISTIC_LAYERS = {
    "DeformConv": "Set every entry of MODEL.RESNETS.DEFORM_ON_PER_STAGE to False.",
    "ModulatedDeformConv": "Set every entry of MODEL.RESNETS.DEFORM_ON_PER_STAGE to False.",
    "ROIAlignRotated": "Use upright boxes and POOLER_TYPE 'ROIAlignV2'.",
}

# The workspace's size affects which algorithm cuBLAS picks, so an inherited value is replaced.
ENVIRONMENT = {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
# Before torch 2.10, Inductor has no one switch, and these two choose kernels by timing them.
_INDUCTOR = {"deterministic": True}
if torch.__version__ < "2.10":
    _INDUCTOR = {"dynamic_scale_rblock": False, "shape_padding": False}
ENVIRONMENT |= {f"TORCHINDUCTOR_{name.upper()}": str(int(on)) for name, on in _INDUCTOR.items()}

_in_place: set[str] = set()  # the namespaces whose kernels are ours just now


def _kernels(namespace: str) -> dict[str, Callable[..., Any]]:
    names = _ON_HOST[namespace].split()
    if namespace == "aten":
        names += [name for name, fixed in _ON_HOST_BEFORE.items() if torch.__version__ < fixed]
    kernels = dict(_FAST[namespace])
    for name in names:
        packet, _, overload = name.partition(".")
        operators = getattr(getattr(torch.ops, namespace), packet)
        kernels[name] = forms.on_host(getattr(operators, overload or "default"))
    return kernels


def _without_autocast(kernel: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(kernel)
    def plain(*args: Any, **kwargs: Any) -> Any:
        with torch._C._DisableAutocast():
            return kernel(*args, **kwargs)

    return plain


def _alert_unless_replaced(alert: Callable[[str], None], caller: str) -> None:
    if caller not in _REPLACED_IN_TORCHVISION.split():
        alert(caller)


def _set(stack: ExitStack, owner: Any, name: str, value: Any) -> None:
    stack.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


@contextmanager
def repeatable_operators(namespace: str) -> Iterator[None]:
    """Put our kernels in place for a while. torchvision must have been imported before its own."""
    with ExitStack() as stack:
        if namespace not in _in_place:
            _in_place.add(namespace)
            stack.callback(_in_place.remove, namespace)
            library = torch.library.Library(namespace, "IMPL")
            stack.callback(library._destroy)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # that a kernel is overridden
                for name, kernel in _kernels(namespace).items():
                    for key in ("CUDA", "CPU") if name in _ALSO_FOR_CPU else ("CUDA",):
                        library.impl(name, _without_autocast(kernel), key)
        if namespace == "torchvision":  # it would turn to a compiled form, which is far slower
            module = sys.modules["torchvision.ops.roi_align"]
            _set(stack, module, "_roi_align", torch.ops.torchvision.roi_align)
            checks = torch._prims_common
            alert = partial(_alert_unless_replaced, checks.alert_not_deterministic)
            _set(stack, checks, "alert_not_deterministic", alert)
        yield


@contextmanager
def deterministic_kernels() -> Iterator[None]:
    """Set torch's switches and the table for a while. Enter this before any CUDA operator runs."""
    os.environ.update(ENVIRONMENT)
    with ExitStack() as stack:
        stack.callback(
            torch._C._set_deterministic_algorithms,
            torch.are_deterministic_algorithms_enabled(),
            warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
        )
        torch._C._set_deterministic_algorithms(True)
        if "torch._inductor.config" in sys.modules:  # it has read the environment already
            for name, value in _INDUCTOR.items():
                _set(stack, sys.modules["torch._inductor.config"], name, value)
        _set(stack, torch.backends.cudnn, "deterministic", True)
        _set(stack, torch.backends.cudnn, "benchmark", False)
        # Filling each new tensor costs a launch, and only helps code that reads it unwritten.
        _set(stack, torch.utils.deterministic, "fill_uninitialized_memory", False)
        for namespace in _FAST:
            if namespace == "aten" or namespace in sys.modules:
                stack.enter_context(repeatable_operators(namespace))
        yield
