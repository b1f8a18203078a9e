"""What a config means: one interface, with a YAML and a LazyConfig implementation."""

from typing import Any

from detectron2.config import CfgNode

from .base import Recipe
from .lazy_config import LazyRecipe
from .yaml_config import YAMLRecipe


def recipe_of(cfg: Any) -> Recipe:
    return YAMLRecipe(cfg) if isinstance(cfg, CfgNode) else LazyRecipe(cfg)
