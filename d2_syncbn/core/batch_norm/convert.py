"""Exchanging a model's BN layers for synchronised ones, and back."""

import copy
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.distributed import ProcessGroup

from ..errors import InputError, some
from .kinds import BatchNorm, has_known_forward, is_synced, weighting_of
from .layer import AnyDimBatchNorm, SyncBatchNorm

_SYNC_ATTRIBUTES = (
    "process_group",
    "weighting",
    "_group",
    "_monitor",
    "_plain_type",
    "_stats_mode",
)


def convert_sync_batchnorm(
    module: nn.Module, process_group: ProcessGroup | None = None
) -> nn.Module:
    """Replace every BN layer in ``module`` with a `SyncBatchNorm`, and return the module.

    Parameters and buffers stay the same objects, so an existing optimizer remains valid. Modes,
    hooks and the weighting of detectron2's naive layers are kept. A subclass with behaviour of
    its own is refused by name, before anything is changed.
    """
    return convert_layers(module, process_group, lambda layer: True)


def convert_layers(
    module: nn.Module, group: ProcessGroup | None, wanted: Callable[[nn.Module], bool]
) -> nn.Module:
    def convert(layer: nn.Module) -> nn.Module:
        synced = _retype(layer, SyncBatchNorm)
        synced.weighting = weighting_of(layer)
        synced.process_group = group
        synced._plain_type = _plain_type(layer)
        return synced

    return _replace(module, wanted, convert)


def revert_sync_batchnorm(module: nn.Module) -> nn.Module:
    """Replace every SyncBN layer with plain BN that scripts and exports, and return the module."""
    return _replace(module, is_synced, lambda layer: _retype(layer, _plain_type(layer)))


def _plain_type(layer: nn.Module) -> type[nn.Module]:
    if isinstance(layer, SyncBatchNorm):
        return layer._plain_type
    plain_types = (AnyDimBatchNorm, nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
    return next((cls for cls in plain_types if isinstance(layer, cls)), AnyDimBatchNorm)


def _retype(layer: nn.Module, cls: type[nn.Module]) -> Any:
    """A layer of another class that holds the same tensors, settings and hooks."""
    new = cls.__new__(cls)
    for name, value in vars(layer).items():
        if name not in _SYNC_ATTRIBUTES:
            vars(new)[name] = copy.copy(value) if isinstance(value, dict | set) else value
    return new


def _is_replaceable(layer: nn.Module) -> bool:
    is_lazy = isinstance(layer, nn.modules.lazy.LazyModuleMixin)
    return has_known_forward(layer) and type(layer).train is nn.Module.train and not is_lazy


def _replace(
    root: nn.Module, wanted: Callable[[nn.Module], bool], make: Callable[[nn.Module], nn.Module]
) -> nn.Module:
    places = {
        name: layer
        for name, layer in root.named_modules(remove_duplicate=False)
        if isinstance(layer, BatchNorm) and wanted(layer)
    }
    if refused := [
        f"{n} ({type(m).__name__})" for n, m in places.items() if not _is_replaceable(m)
    ]:
        raise InputError(
            f"Cannot replace {some(refused)}: such a layer has its own forward() or train(), which "
            "would be lost. Split it into a plain BN layer and the rest, or convert only the "
            "submodules that do not hold one. A lazy layer needs one forward first."
        )
    replacements = {layer: make(layer) for layer in places.values()}  # shared layers stay shared
    for name, layer in places.items():
        if not name:
            return replacements[layer]
        parent, _, attribute = name.rpartition(".")
        setattr(root.get_submodule(parent), attribute, replacements[layer])
    return root
