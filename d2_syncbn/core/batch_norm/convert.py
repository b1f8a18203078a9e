"""Exchanging a model's BN layers for synchronised ones, and back."""

import copy
import sys
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.distributed import ProcessGroup

from ..errors import InputError, format_list
from ..origin import module_of
from .identity import Identity, next_identity
from .kinds import (
    BatchNorm,
    forward_owner,
    has_activation,
    has_known_forward,
    is_synced,
    weighting_of,
)
from .layer import AnyDimBatchNorm, SyncBatchNorm

_SYNC_ATTRIBUTES = (
    "process_group",
    "weighting",
    "_group",
    "_identity",
    "_monitor",
    "_plain_type",
    "_stats_mode",
)
_FOLLOWED_BY = {
    nn.BatchNorm1d: (nn.Linear, nn.Conv1d, nn.ConvTranspose1d),
    nn.BatchNorm2d: (nn.Conv2d, nn.ConvTranspose2d),
    nn.BatchNorm3d: (nn.Conv3d, nn.ConvTranspose3d),
}


def convert_sync_batchnorm(
    module: nn.Module, process_group: ProcessGroup | None = None
) -> nn.Module:
    """Replace every BN layer in ``module`` with a `SyncBatchNorm`, and return the module.

    Parameters and buffers stay the same objects, so an existing optimizer remains valid. Modes,
    hooks, the weighting of detectron2's naive layers and the activation of timm's are kept. Any
    other subclass with behaviour of its own is refused by name, before anything is changed.
    """
    return convert_layers(module, process_group, lambda layer: True)


def convert_layers(
    module: nn.Module, group: ProcessGroup | None, wanted: Callable[[nn.Module], bool]
) -> nn.Module:
    def convert(layer: nn.Module) -> nn.Module:
        synced = _retype(layer, _synced_type(layer))
        synced.weighting = weighting_of(layer)
        synced.process_group = group
        synced._identity = next_identity()
        synced._plain_type = _plain_type(layer)
        return synced

    module = _replace(module, wanted, convert)
    name_layers(module)
    return module


def name_layers(model: nn.Module) -> None:
    """Let the model's synced layers tell each other apart by their names in it."""
    for name, layer in model.named_modules():
        if name and isinstance(layer, SyncBatchNorm):
            layer._identity = Identity(name)


def revert_sync_batchnorm(module: nn.Module) -> nn.Module:
    """Replace every SyncBN layer with plain BN that scripts and exports, and return the module.

    A converted layer gets its former class back. One that was built as a SyncBN layer becomes the
    ``nn.BatchNorm1d``, ``2d`` or ``3d`` that suits the convolution or linear layer before it, which
    is what torch's fusion passes look for. Without such a neighbour it accepts any dimensions.
    """
    inferred = _types_from_neighbours(module)

    def revert(layer: nn.Module) -> nn.Module:
        cls = _plain_type(layer)
        return _retype(layer, inferred.get(layer, cls) if cls is AnyDimBatchNorm else cls)

    return _replace(module, is_synced, revert)


def _synced_type(layer: nn.Module) -> type[SyncBatchNorm]:
    if not has_activation(layer):
        return SyncBatchNorm
    from .timm_layer import TimmSyncBatchNormAct

    return TimmSyncBatchNormAct


def _plain_type(layer: nn.Module) -> type[nn.Module]:
    if isinstance(layer, SyncBatchNorm):
        return layer._plain_type
    if has_activation(layer):
        return sys.modules[forward_owner(layer).__module__].BatchNormAct2d
    plain_types = (AnyDimBatchNorm, nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
    return next((cls for cls in plain_types if isinstance(layer, cls)), AnyDimBatchNorm)


def _types_from_neighbours(root: nn.Module) -> dict[nn.Module, type[nn.Module]]:
    """For each BN layer, the class that suits the nearest earlier sibling of its width.

    The parent counts as the first sibling, since detectron2's ``Conv2d`` holds its own norm.
    """
    types: dict[nn.Module, type[nn.Module]] = {}
    for parent in root.modules():
        by_width: dict[int, type[nn.Module]] = {}
        for module in (parent, *parent.children()):
            cls = _type_after(module)
            if cls is not None:
                is_linear = isinstance(module, nn.Linear)
                width = getattr(module, "out_features" if is_linear else "out_channels", 0)
                by_width[width] = cls
            elif isinstance(module, BatchNorm):
                if module.num_features in by_width:
                    types[module] = by_width[module.num_features]
            elif module_of(type(module)) not in (nn.ReLU.__module__, nn.Dropout.__module__):
                by_width.clear()  # it may change the number of dimensions
    return types


def _type_after(module: nn.Module) -> type[nn.Module] | None:
    """The BN class that suits a convolution or a linear layer. For other modules it is None."""
    for cls, kinds in _FOLLOWED_BY.items():
        if isinstance(module, kinds):
            return cls
    return None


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
    refused = [f"{n} ({type(m).__name__})" for n, m in places.items() if not _is_replaceable(m)]
    if refused:
        raise InputError(
            f"Cannot replace {format_list(refused)}: such a layer has its own forward() or "
            "train(), which would be lost. Split it into a plain BN layer and the rest, or convert "
            "only the submodules that do not hold one. A lazy layer needs one forward first."
        )
    replacements = {layer: make(layer) for layer in places.values()}  # shared layers stay shared
    for name, layer in places.items():
        if not name:
            return replacements[layer]
        parent, _, attribute = name.rpartition(".")
        setattr(root.get_submodule(parent), attribute, replacements[layer])
    return root
