"""Telling the kinds of BN layers and wrappers apart, without importing their libraries."""

from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.nn.parallel import DistributedDataParallel

from ..origin import has_base, module_of
from .layer import SyncBatchNorm, SyncBatchNormAct

__all__ = ["BatchNorm"]

_NAIVE = "detectron2.layers.batch_norm.NaiveSyncBatchNorm"
_MMCV = "mmcv.ops.sync_bn.SyncBatchNorm"
_SYNCED = (
    _NAIVE,
    _MMCV,
    "apex.parallel.optimized_sync_batchnorm.SyncBatchNorm",
    "apex.parallel.sync_batchnorm.SyncBatchNorm",
)
_TIMM = ("timm.layers.norm_act.BatchNormAct2d", "timm.layers.norm_act.SyncBatchNormAct")


def _full_name(cls: type) -> str:
    return f"{module_of(cls)}.{cls.__qualname__}"


def _is_instance(module: nn.Module, *full_names: str) -> bool:
    return any(_full_name(cls) in full_names for cls in type(module).__mro__)


def unwrap(model: nn.Module) -> nn.Module:
    while isinstance(model, DistributedDataParallel | nn.DataParallel):
        model = model.module
    return model


def is_sharded(model: nn.Module) -> bool:
    return any(has_base(m, "FSDPModule", "FullyShardedDataParallel") for m in model.modules())


def synced_base(module: nn.Module) -> type | None:
    """The known SyncBN class that the module is an instance of. timm's derives from torch's."""
    for cls in type(module).__mro__:
        if cls in (SyncBatchNorm, nn.SyncBatchNorm) or _full_name(cls) in _SYNCED:
            return cls
    return None


def is_synced(module: nn.Module) -> bool:
    return synced_base(module) is not None


def forward_owner(layer: nn.Module) -> type[nn.Module]:
    """The class that defines the layer's ``forward``."""
    owners = (cls for cls in type(layer).__mro__ if "forward" in vars(cls))
    return next(cls for cls in owners if "_is_of_precise_bn" not in vars(cls))


def has_activation(layer: nn.Module) -> bool:
    """Whether the layer follows BN with its ``drop`` and ``act`` submodules, as timm's do."""
    owner = forward_owner(layer)
    is_ours = owner is SyncBatchNorm and isinstance(layer, SyncBatchNormAct)
    known = is_ours or _full_name(owner) in _TIMM
    return known and hasattr(layer, "drop") and hasattr(layer, "act")


def has_known_forward(layer: nn.Module) -> bool:
    """Whether the layer does batch normalisation and nothing else, apart from `has_activation`."""
    owner = forward_owner(layer)
    known = _full_name(owner) == _NAIVE or owner in (BatchNorm, nn.SyncBatchNorm, SyncBatchNorm)
    return (known or has_activation(layer)) and "forward" not in vars(layer)


def weighting_of(layer: nn.Module) -> str:
    if _is_instance(layer, _NAIVE):
        return "samples" if getattr(layer, "_stats_mode", "") == "N" else "ranks"
    if _is_instance(layer, _MMCV):
        return "samples" if layer.stats_mode == "N" else "ranks"
    return layer.weighting if isinstance(layer, SyncBatchNorm) else "elements"


def group_of(layer: nn.Module) -> ProcessGroup | None:
    return getattr(layer, "group" if _is_instance(layer, _MMCV) else "process_group", None)


def live_bn_layers(model: nn.Module) -> dict[str, BatchNorm]:
    """The layers whose running statistics a forward would update, by name."""
    return {
        name: layer
        for name, layer in unwrap(model).named_modules()
        if isinstance(layer, BatchNorm)
        and layer.training
        and layer.track_running_stats
        and layer.running_mean is not None
    }


def running_stats(model: nn.Module) -> dict[str, tuple[Tensor, Tensor]]:
    """The running mean and variance of every layer that has them, frozen ones included."""
    stats = {}
    for name, layer in unwrap(model).named_modules():
        mean = getattr(layer, "running_mean", None)
        var = getattr(layer, "running_var", None)
        if isinstance(mean, Tensor) and isinstance(var, Tensor):
            stats[name] = (mean, var)
    return stats
