"""Opening a run's folder for inference: its config, its model and its class names."""

import argparse
import pickle
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode, instantiate
from detectron2.data import MetadataCatalog
from torch import nn

from ..compat import get_logger
from ..core.errors import InputError
from ..data.catalog import adopt, prepare_dataset
from ..data.checks import load_records
from ..data.mappers import build_test_mapper
from ..engine.saving.checkpoint import newest_intact_checkpoint
from ..engine.saving.state import saved_class_names
from ..engine.saving.weights import load_weights
from ..extensions import import_extensions
from ..recipe.base import Settings, get_value, with_value
from ..recipe.lazy_config import dataset_names
from .common import device_type, load_config
from .train import trainer_class

logger = get_logger(__name__)


@dataclass(frozen=True)
class FinishedRun:
    cfg: Any
    model: nn.Module  # in evaluation mode
    checkpoint: Path
    class_names: list[str]  # of the objects, or of the pixels if the model finds no objects
    stuff_names: list[str]

    def mapper(self) -> Callable[[dict[str, Any]], dict[str, Any]]:
        """Turns ``{"file_name": ...}`` into the model's input, as the run's evaluation does."""
        if isinstance(self.cfg, CfgNode):
            return build_test_mapper(self.cfg)
        if (node := get_value(self.cfg, "dataloader.test.mapper")) is None:
            raise InputError(
                "The run's config has no dataloader.test.mapper, which says how to prepare an "
                "image. Add it to the run's config.yaml."
            )
        return instantiate(node)


def open_run(args: argparse.Namespace, device: str | None) -> FinishedRun:
    """Load ``args.run``. Without a ``device``, it is the run's own if this machine has that."""
    folder = Path(args.run)
    if not (folder / "config.yaml").is_file():
        raise InputError(f"{folder} has no config.yaml. Give the OUTPUT_DIR of a training run.")
    if (pickled := folder / "config.yaml.pkl").is_file():  # a LazyConfig that YAML cannot hold
        import_extensions(args.imports or ())
        cfg = pickle.loads(pickled.read_bytes())
    else:
        cfg = load_config(str(folder / "config.yaml"), [])
    settings, kind = Settings.of(cfg), trainer_class(cfg)
    checkpoint = Path(args.checkpoint) if args.checkpoint else _choose_checkpoint(folder)
    has_gpu = torch.cuda.is_available()
    device = device or ("cuda" if has_gpu and settings.device.startswith("cuda") else "cpu")
    if device_type(device) == "cuda" and not has_gpu:
        raise InputError("No GPU is available. Use --device cpu.")
    cfg = kind._prepare_config(with_value(cfg, settings.key("device"), device), training=False)
    if isinstance(cfg, CfgNode) and cfg.MODEL.LOAD_PROPOSALS:
        raise InputError("The run's model needs precomputed proposals. Train one with an RPN.")
    model = kind._build_checked_model(cfg).eval()
    rest = load_weights(model, str(checkpoint), "--checkpoint", complete=True)
    saved = saved_class_names(rest)
    return FinishedRun(cfg, model, checkpoint, *_names(cfg, model, saved))


def _choose_checkpoint(folder: Path) -> Path:
    if (best := folder / "model_best.pth").is_file():
        return best
    try:
        last = newest_intact_checkpoint(folder)
    except InputError:
        last = None
    if last is None:
        raise InputError(f"{folder} has no intact checkpoint. Train first, or give --checkpoint.")
    return last


def first_dataset(cfg: Any, use: str) -> str | None:
    """The run's first set for "train" or "test", registered, if this machine can read it."""
    is_yaml = isinstance(cfg, CfgNode)
    with suppress(InputError):
        for name in (cfg.DATASETS[use.upper()] if is_yaml else dataset_names(cfg, use))[:1]:
            if is_yaml:
                name = getattr(prepare_dataset(cfg, name), use)
            else:
                adopt(name)
            if MetadataCatalog.get(name).get("thing_classes") is None:
                load_records(name)  # a set may tell its classes only once it is read
            return name
    return None


def _names(cfg: Any, model: nn.Module, saved: list[str] | None) -> tuple[list[str], list[str]]:
    count = getattr(getattr(model, "roi_heads", model), "num_classes", None)
    is_semantic = hasattr(model, "sem_seg_head")
    things, stuff = saved, None
    if (saved is None or is_semantic) and (name := first_dataset(cfg, "train")):
        metadata = MetadataCatalog.get(name)
        things, stuff = saved or metadata.get("thing_classes"), metadata.get("stuff_classes")
    if count is None and is_semantic:
        things = stuff
        count = get_value(cfg, "MODEL.SEM_SEG_HEAD.NUM_CLASSES") or len(stuff or ())
    if not things or count not in (None, len(things)):
        logger.warning(
            "The checkpoint holds no class names, and the run's data set cannot give them here, so "
            "the classes are numbered."
        )
        things = [str(number) for number in range(count or 0)]
    return [str(name) for name in things], list(stuff or ())
