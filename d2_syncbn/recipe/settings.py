"""The options that both kinds of config have, and their checks."""

import os
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch

from .. import compat
from ..config import DEFAULTS, check_choice
from ..core.batch_norm.paths import KERNELS
from ..core.errors import Check, InputError
from .metrics import known_mode

logger = compat.get_logger(__name__)

_CHOICES = {
    "parallel": ("DDP", "FSDP"),
    "amp_dtype": ("auto", "float16", "bfloat16"),
    "best_mode": ("auto", "max", "min"),
    "kernels": KERNELS,
    "float32_precision": ("", "highest", "high", "medium"),
}
_MINIMA = {"max_iter": 1, "log_period": 1, "max_checkpoints": 0, "patience": 0}


def _option(yaml_key: str | None, lazy_field: str, default: Any = None) -> Any:
    """Our own keys have their defaults in config.py. ``default`` is for a LazyConfig's others."""
    default = DEFAULTS.get(yaml_key or "", default)
    return field(default=default, metadata={"yaml": yaml_key, "lazy": f"train.{lazy_field}"})


@dataclass(frozen=True)
class Settings:
    """Each field names its YAML key, and its lazy field under ``train``."""

    output_dir: str = _option("OUTPUT_DIR", "output_dir", "./output")
    weights: str = _option("MODEL.WEIGHTS", "init_checkpoint", "")
    device: str = _option("MODEL.DEVICE", "device", "cuda")
    seed: int = _option("SEED", "seed", -1)
    max_iter: int = _option("SOLVER.MAX_ITER", "max_iter", 0)
    log_period: int = _option(None, "log_period", 20)
    eval_period: int = _option("TEST.EVAL_PERIOD", "eval_period", 0)
    best_metric: str = _option("TEST.BEST_METRIC", "best_metric")
    best_mode: str = _option("TEST.BEST_MODE", "best_mode")
    patience: int = _option("TEST.PATIENCE", "patience")
    val_loss: bool = _option("TEST.VAL_LOSS", "val_loss")
    ema_decay: float = _option("SOLVER.EMA_DECAY", "ema_decay")
    checkpoint_period: int = _option("SOLVER.CHECKPOINT_PERIOD", "checkpointer.period", 5000)
    checkpoint_prefix: str = _option(None, "checkpointer.file_prefix", "model")
    max_checkpoints: int = _option("SOLVER.MAX_CHECKPOINTS", "checkpointer.max_to_keep")
    parallel: str = _option("SOLVER.PARALLEL", "parallel")
    ddp: Mapping[str, Any] | None = _option(None, "ddp")
    amp: bool = _option("SOLVER.AMP.ENABLED", "amp.enabled", False)
    amp_dtype: str = _option("SOLVER.AMP.DTYPE", "amp.dtype")
    sync_bn: bool = _option("MODEL.SYNC_BN.ENABLED", "sync_bn")
    sync_bn_debug: bool = _option("MODEL.SYNC_BN.DEBUG", "sync_bn_debug")
    kernels: str = _option("MODEL.SYNC_BN.KERNELS", "sync_bn_kernels")
    virtual_ranks: int = _option("SOLVER.VIRTUAL_RANKS", "virtual_ranks")
    recompute: bool = _option("SOLVER.RECOMPUTE", "recompute")
    deterministic: bool = _option("SOLVER.DETERMINISTIC", "deterministic")
    cudnn_benchmark: bool = _option("CUDNN_BENCHMARK", "cudnn_benchmark", False)
    float32_precision: str = _option("FLOAT32_PRECISION", "float32_precision", "")

    def checks(self, key: Callable[[str], str]) -> list[Check]:
        """The checks before training. ``key`` gives the config key of a field."""
        checks: list[Check] = [
            partial(self._check_together, key),
            partial(device_type, self.device),
            partial(self._warn, key),
        ]
        for name, minimum in _MINIMA.items():
            checks.append(partial(check_minimum, getattr(self, name), minimum, key(name)))
        for name, choices in _CHOICES.items():
            checks.append(partial(check_choice, getattr(self, name), choices, key(name)))
        if self.parallel == "FSDP":
            checks.append(compat.fully_shard)
        return checks

    def mode_of_best(self) -> str | None:
        """Whether the best metric's "max" or "min" is best. None if that is not known."""
        return known_mode(self.best_metric) if self.best_mode == "auto" else self.best_mode

    def _warn(self, key: Callable[[str], str]) -> None:
        if self.virtual_ranks and (self.ddp or {}).get("fp16_compression"):
            logger.warning("fp16_compression is ignored: virtual ranks never compress gradients.")
        is_timed = self.cudnn_benchmark and not self.deterministic
        for name in ("recompute", "virtual_ranks"):
            if is_timed and getattr(self, name):
                logger.warning(
                    f"With {key('cudnn_benchmark')}, cuDNN picks its algorithms by their timings, "
                    f"so {key(name)} can change the result. Set {key('deterministic')} instead."
                )

    def _check_together(self, key: Callable[[str], str]) -> None:
        if not isinstance(self.ema_decay, int | float) or not 0 <= self.ema_decay < 1:
            raise InputError(f"{key('ema_decay')} is {self.ema_decay!r}. Use 0 to below 1.")
        if self.best_metric and self.mode_of_best() is None:
            raise InputError(
                f"{key('best_metric')} is {self.best_metric!r}, which is neither a loss nor a "
                f"score such as bbox/AP. Check its spelling, or set {key('best_mode')} to max or "
                "min."
            )
        if self.patience and not (self.best_metric and self.eval_period > 0):
            raise InputError(
                f"{key('patience')} counts evaluations without a better metric. Set "
                f"{key('best_metric')} and {key('eval_period')} too."
            )


def device_type(device: object) -> str:
    """The "cuda" of "cuda:1". A name that torch cannot run on is an `InputError`."""
    with suppress(RuntimeError, AttributeError):
        kind = torch.device(str(device)).type
        if kind in ("cpu", "cuda") or getattr(torch, kind).is_available():
            return kind
    raise InputError(
        f"The device is {device!r}, which torch cannot use here. Set MODEL.DEVICE (for a .py "
        "config, train.device) to cuda or cpu."
    )


def check_minimum(value: Any, minimum: int, key: str) -> None:
    if not isinstance(value, int) or value < minimum:
        raise InputError(f"{key} is {value!r}. Use an integer of {minimum} or more.")


def is_local(folder: str) -> bool:
    """An empty OUTPUT_DIR turns saving off, and a URI is left to iopath."""
    return bool(folder) and "://" not in folder


def check_writable(folder: str, key: str) -> None:
    if not is_local(folder):
        return
    path = Path(folder).absolute()
    existing = next(parent for parent in (path, *path.parents) if os.path.exists(parent))
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise InputError(
            f"{key} is {folder!r}, and nothing can be written in {existing} ({error.strerror}). "
            "Give a folder that you may write to."
        ) from None
