"""Refusing a config that contradicts what its converted weights were trained with."""

from collections.abc import Mapping
from typing import Any

from detectron2.modeling.backbone.resnet import BottleneckBlock
from torch import nn

from ..core.errors import InputError
from ..modeling.weights import AUTHOR, SETTINGS_KEY, STRIDE_KEY, USUAL_SETTINGS
from .base import Recipe

_DEVIATIONS = (2, 128)  # those that the 8-bit pixels of a data set can have


def check_pretraining(recipe: Recipe, model: nn.Module, entries: Mapping[str, Any]) -> None:
    """``entries`` are the file's, apart from its tensors."""
    if entries.get("__author__") != AUTHOR:
        return
    needed = {**USUAL_SETTINGS, **entries.get(SETTINGS_KEY, {})}
    changes: dict[str, Any] = {}
    if _strides_in_1x1(model) - {needed[STRIDE_KEY]}:
        keys = [key for key in recipe.as_text() if key.lower().endswith(".stride_in_1x1")]
        changes |= dict.fromkeys(keys, needed[STRIDE_KEY])
    if recipe.image_format == "BGR":
        changes[recipe.key("image_format")] = "RGB"
    if changes or _has_other_scale(recipe, needed["MODEL.PIXEL_STD"]):
        for name in ("pixel_mean", "pixel_std"):
            changes[recipe.key(name)] = needed[f"MODEL.{name.upper()}"]
        joint = "=" if recipe.key("pixel_std").islower() else " "
        lines = [f"\n  {key}{joint}{value}".replace(", ", ",") for key, value in changes.items()]
        raise InputError(
            f"{recipe.settings.weights} was trained with another stride, channel order or pixel "
            "scale than the config has. A data set's own mean and deviation, from 0 to 255, will "
            f"do too. Set:{''.join(lines)}"
        )


def _strides_in_1x1(model: nn.Module) -> set[bool]:
    blocks = [m for m in model.modules() if isinstance(m, BottleneckBlock) and m.stride > 1]
    return {block.conv1.stride != (1, 1) for block in blocks}


def _has_other_scale(recipe: Recipe, needed: list[float]) -> bool:
    deviations = recipe.pixel_std
    means = recipe.pixel_mean
    if deviations is None or means is None or list(deviations) == list(needed):
        return False
    low, high = _DEVIATIONS
    return max(means) <= 1 or not all(low <= deviation <= high for deviation in deviations)
