"""Detection training whose results do not depend on how it is spread over processes.

The names below are the public interface. Each loads on first use, so importing the package is
instant and the torch-only names work without detectron2.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .config import add_syncbn_config as add_syncbn_config
    from .core.batch_norm.convert import convert_sync_batchnorm as convert_sync_batchnorm
    from .core.batch_norm.convert import revert_sync_batchnorm as revert_sync_batchnorm
    from .core.batch_norm.debug import debug_sync_batchnorm as debug_sync_batchnorm
    from .core.batch_norm.layer import SyncBatchNorm as SyncBatchNorm
    from .core.comm.gather import gather_samples as gather_samples
    from .core.comm.groups import new_sync_group as new_sync_group
    from .core.precise_bn.audit import audit_bn as audit_bn
    from .core.precise_bn.estimator import update_bn_stats as update_bn_stats
    from .core.sampling.sampler import PaddedSampler as PaddedSampler
    from .data.catalog import register_voc as register_voc
    from .data.eval_loader import build_test_loader as build_test_loader
    from .data.train_loader import build_train_loader as build_train_loader
    from .engine.hooks.average import AverageWeights as AverageWeights
    from .engine.hooks.validation import ValidationLoss as ValidationLoss
    from .engine.trainer import SyncBNTrainer as SyncBNTrainer
    from .evaluation.build import build_evaluator as build_evaluator
    from .evaluation.voc import VOCEvaluator as VOCEvaluator
    from .launcher.launch import launch as launch
    from .precise_bn_hook import HOOK_REGISTRY as HOOK_REGISTRY
    from .precise_bn_hook import DistributedPreciseBN as DistributedPreciseBN
    from .precise_bn_hook import build_precise_bn_hook as build_precise_bn_hook
    from .samplers import SAMPLER_REGISTRY as SAMPLER_REGISTRY
    from .samplers import PaddedTrainingSampler as PaddedTrainingSampler
    from .sync_groups import SYNC_GROUP_REGISTRY as SYNC_GROUP_REGISTRY
    from .sync_groups import build_sync_group as build_sync_group

__version__ = "0.6.0"

_MODULES = {
    "audit_bn": "core.precise_bn.audit",
    "convert_sync_batchnorm": "core.batch_norm.convert",
    "revert_sync_batchnorm": "core.batch_norm.convert",
    "debug_sync_batchnorm": "core.batch_norm.debug",
    "gather_samples": "core.comm.gather",
    "new_sync_group": "core.comm.groups",
    "update_bn_stats": "core.precise_bn.estimator",
    "PaddedSampler": "core.sampling.sampler",
    "SyncBatchNorm": "core.batch_norm.layer",
    "add_syncbn_config": "config",
    "register_voc": "data.catalog",
    "SAMPLER_REGISTRY": "samplers",
    "PaddedTrainingSampler": "samplers",
    "build_test_loader": "data.eval_loader",
    "build_train_loader": "data.train_loader",
    "launch": "launcher.launch",
    "HOOK_REGISTRY": "precise_bn_hook",
    "AverageWeights": "engine.hooks.average",
    "ValidationLoss": "engine.hooks.validation",
    "DistributedPreciseBN": "precise_bn_hook",
    "build_precise_bn_hook": "precise_bn_hook",
    "SyncBNTrainer": "engine.trainer",
    "build_evaluator": "evaluation.build",
    "VOCEvaluator": "evaluation.voc",
    "SYNC_GROUP_REGISTRY": "sync_groups",
    "build_sync_group": "sync_groups",
}
__all__ = list(_MODULES)


def _require_detectron2(user: str) -> None:
    if find_spec("detectron2") is None:
        raise ImportError(
            f"{user} needs detectron2, which is not installed and is not on PyPI. Get it with "
            "`conda install -c conda-forge detectron2` or `pip install --no-build-isolation "
            "git+https://github.com/facebookresearch/detectron2.git`."
        )


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if not _MODULES[name].startswith("core."):
        _require_detectron2(f"{__name__}.{name}")
    return getattr(import_module(f".{_MODULES[name]}", __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
