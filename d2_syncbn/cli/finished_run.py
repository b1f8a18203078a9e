"""Opening a run's folder for inference: its recipe, its model and its class names."""

import argparse
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..compat import get_logger
from ..core.errors import InputError
from ..data.checks import load_records
from ..data.spec import Records
from ..engine.hooks.best import BEST, saved_best
from ..engine.saving.search import newest_intact_checkpoint
from ..migration.checkpoints import saved_setup
from ..recipe import Recipe
from ..recipe.files import config_of_run, load_recipe
from ..recipe.settings import Settings, device_type
from .common import load_trained

logger = get_logger(__name__)


@dataclass(frozen=True)
class FinishedRun:
    recipe: Recipe
    model: nn.Module  # in evaluation mode
    checkpoint: Path
    class_names: list[str]  # of the objects, or of the pixels if the model finds no objects
    stuff_names: list[str]


def open_run(args: argparse.Namespace, device: str | None) -> FinishedRun:
    """Load ``args.run``. Without a ``device``, it is the run's own if this machine has that."""
    folder = Path(args.run)
    has_gpu = torch.cuda.is_available()
    recipe = load_recipe(config_of_run(folder), (), args.imports, trust=args.trust)
    checkpoint = Path(args.checkpoint or choose_checkpoint(folder, recipe.settings))
    if not device:
        device = "cuda" if has_gpu and recipe.settings.device.startswith("cuda") else "cpu"
    if device_type(device) == "cuda" and not has_gpu:
        raise InputError("No GPU is available. Use --device cpu.")
    recipe = recipe.changed(device=device).for_inference()
    model, rest = load_trained(recipe, str(checkpoint), "--checkpoint", trust=args.trust)
    class_names, stuff_names = _names(recipe, model, saved_setup(rest))
    return FinishedRun(recipe, model.eval(), checkpoint, class_names, stuff_names)


def choose_checkpoint(folder: Path, settings: Settings) -> Path:
    """A best file does not count if the run has since gone on without keeping it up to date."""
    best = folder / f"{BEST}.pth"
    if best.is_file() and saved_best(best).get("metric") in (None, settings.best_metric):
        return best
    with suppress(InputError):
        last = newest_intact_checkpoint(folder, settings.checkpoint_prefix, to_resume=False)
        if last is not None:
            return last
    if (folder / "classes.json").is_file():
        raise InputError(
            f"{folder} is an export, which is made for stock detectron2. Give the OUTPUT_DIR of "
            "the run that it came from."
        )
    raise InputError(f"{folder} has no intact checkpoint. Train first, or give --checkpoint.")


def first_dataset(recipe: Recipe, use: str) -> Records:
    """The records of the run's first set for "train" or "test", if this machine can read it."""
    datasets = recipe.datasets()
    with suppress(InputError):
        for name in datasets.names(use):
            return load_records(datasets.register(name, use)) or []
    return []


def _names(recipe: Recipe, model: nn.Module, saved: dict[str, Any]) -> tuple[list[str], list[str]]:
    count = getattr(getattr(model, "roi_heads", model), "num_classes", None)
    is_semantic = hasattr(model, "sem_seg_head")
    things = saved.get("class_names")
    stuff = saved.get("stuff_names")
    if not stuff and (things is None or is_semantic):  # an older checkpoint, or detectron2's
        first_dataset(recipe, "train")  # reading a set registers its classes
        things = things or recipe.class_names("train")
        stuff = recipe.class_names("train", "stuff")
    if count is None and is_semantic:
        things = stuff
        _, count = recipe.needs().get("pixel_classes", ("", len(stuff or ())))
    if not things or count not in (None, len(things)):
        logger.warning(
            "The checkpoint holds no class names, and the run's data set cannot give them here, so "
            "the classes are numbered."
        )
        things = [str(number) for number in range(count or 0)]
    return [str(name) for name in things], list(stuff or ())
