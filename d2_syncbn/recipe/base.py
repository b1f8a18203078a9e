"""The options that YAML configs and LazyConfigs share, and reading either kind by key."""

import copy
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from detectron2.config import CfgNode
from omegaconf import OmegaConf

from ..config import editable_copy


def _option(yaml_key: str | None, lazy_field: str, default: Any) -> Any:
    return field(default=default, metadata={"yaml": yaml_key, "lazy": f"train.{lazy_field}"})


@dataclass(frozen=True)
class Settings:
    """What the trainer reads from a config. Each field names its YAML key and its lazy field."""

    is_lazy: bool
    output_dir: str = _option("OUTPUT_DIR", "output_dir", "./output")
    weights: str = _option("MODEL.WEIGHTS", "init_checkpoint", "")
    device: str = _option("MODEL.DEVICE", "device", "cuda")
    seed: int = _option("SEED", "seed", -1)
    max_iter: int = _option("SOLVER.MAX_ITER", "max_iter", 0)
    log_period: int = _option(None, "log_period", 20)
    eval_period: int = _option("TEST.EVAL_PERIOD", "eval_period", 0)
    best_metric: str = _option("TEST.BEST_METRIC", "best_metric", "")
    checkpoint_period: int = _option("SOLVER.CHECKPOINT_PERIOD", "checkpointer.period", 5000)
    checkpoint_prefix: str = _option(None, "checkpointer.file_prefix", "model")
    max_checkpoints: int = _option("SOLVER.MAX_CHECKPOINTS", "checkpointer.max_to_keep", 0)
    parallel: str = _option("SOLVER.PARALLEL", "parallel", "DDP")
    ddp: Mapping[str, Any] | None = _option(None, "ddp", None)
    amp: bool = _option("SOLVER.AMP.ENABLED", "amp.enabled", False)
    amp_dtype: str = _option("SOLVER.AMP.DTYPE", "amp.dtype", "auto")
    sync_bn: bool = _option("MODEL.SYNC_BN.ENABLED", "sync_bn", True)
    sync_bn_debug: bool = _option("MODEL.SYNC_BN.DEBUG", "sync_bn_debug", False)
    rank_invariant: bool = _option("SOLVER.RANK_INVARIANT", "rank_invariant", False)
    virtual_ranks: int = _option("SOLVER.VIRTUAL_RANKS", "virtual_ranks", 0)
    recompute: bool = _option("SOLVER.RECOMPUTE", "recompute", False)
    deterministic: bool = _option("SOLVER.DETERMINISTIC", "deterministic", False)
    cudnn_benchmark: bool = _option("CUDNN_BENCHMARK", "cudnn_benchmark", False)

    @classmethod
    def of(cls, cfg: Any) -> "Settings":
        defaults = cls(is_lazy=not isinstance(cfg, CfgNode))
        keys = {option.name: defaults.key(option.name) for option in fields(cls)[1:]}
        values = {name: get_value(cfg, key) for name, key in keys.items() if key}
        return cls(defaults.is_lazy, **{k: v for k, v in values.items() if v is not None})

    def key(self, name: str) -> str:
        """The config key behind the field ``name``, for messages."""
        return self.__dataclass_fields__[name].metadata["lazy" if self.is_lazy else "yaml"]


def get_value(cfg: Any, key: str) -> Any:
    """The value at a dotted key, or None if the config lacks it."""
    if not isinstance(cfg, CfgNode):
        return OmegaConf.select(cfg, key)
    for name in key.split("."):
        cfg = cfg.get(name) if cfg is not None else None
    return cfg


def with_value(cfg: Any, key: str, value: Any) -> Any:
    """A copy of ``cfg`` with another value at a dotted key."""
    if not isinstance(cfg, CfgNode):
        cfg = copy.deepcopy(cfg)
        OmegaConf.update(cfg, key, value, merge=False, force_add=True)
        return cfg
    changed = editable_copy(cfg)
    parent, _, leaf = key.rpartition(".")
    (get_value(changed, parent) if parent else changed)[leaf] = value
    if cfg.is_frozen():
        changed.freeze()
    return changed


def as_text(cfg: Any) -> dict[str, str]:
    """Every value by its dotted key, spelled so that equal configs give equal text."""

    def walk(value: Any, key: str) -> dict[str, str]:
        if isinstance(value, list | tuple) and any(isinstance(v, Mapping) for v in value):
            value = dict(enumerate(value))
        if isinstance(value, Mapping):
            return {k: v for n, item in value.items() for k, v in walk(item, f"{key}.{n}").items()}
        if key.endswith("._target_"):  # a dump names it by path, and a loaded file by object
            return {key[1:]: str(getattr(value, "__name__", value)).rpartition(".")[2]}
        text = re.sub(r" at 0x\w+", "", repr(value))
        return {key[1:]: text.replace(",)", ")").replace("(", "[").replace(")", "]")}

    return walk(cfg if isinstance(cfg, CfgNode) else OmegaConf.to_container(cfg), "")
