"""Refusing a project's config keys that only its own training script would act on."""

import inspect
import re
import sys
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

from detectron2.config import CfgNode, get_cfg

from ..config import editable_copy
from ..core.errors import InputError
from ..extensions import config_functions, extensions_of, provided

# These say what detectron2's optimizer does anyway, as a name and as a multiplier.
_NEUTRAL = ("SGD", "1.0")
# Our mapper acts on these keys of PointRend's and DeepLab's.
_OURS = ("COLOR_AUG_SSD", "SINGLE_CATEGORY_MAX_AREA")


def check_project_keys(cfg: CfgNode, overridden: Collection[str]) -> None:
    """Refuse a key for the optimizer or the data that is set, and that no imported code names.

    Args:
        overridden: the ``build_*`` methods that a trainer has its own versions of.
    """
    if not extensions_of(cfg):
        return
    has_optimizer = provided(cfg, "build_optimizer") or "build_optimizer" in overridden
    has_mapper = provided(cfg, "build_train_mapper") or "build_train_loader" in overridden
    asking = {}
    for key, value in _added_keys(cfg, editable_copy(get_cfg())):
        is_for_data = key.startswith(("INPUT.", "DATALOADER.")) or "MAPPER" in key
        if is_for_data:
            is_ours_to_do = not has_mapper
        else:
            is_ours_to_do = key.startswith("SOLVER.") and not has_optimizer
        if is_ours_to_do and value and str(value) not in _NEUTRAL:
            asking[key] = value
    if not asking:
        return
    named = _words_of_projects(cfg) | set(_OURS)
    unread = [f"{key} {asking[key]}" for key in asking if key.rpartition(".")[2] not in named]
    if unread:
        raise InputError(
            f"No imported code reads {', '.join(unread)}, so only the project's own trainer would "
            "act on that. Run that trainer with `d2-syncbn run`, or --import a module that has a "
            "build_optimizer(cfg, model) for SOLVER keys and a build_train_mapper(cfg) for others."
        )


def _added_keys(cfg: CfgNode, known: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The values that ``known`` has no key for, without the blocks that are turned off."""
    for name, value in cfg.items():
        if isinstance(value, CfgNode):
            if value.get("ENABLED", True):
                yield from _added_keys(value, known.get(name, {}), f"{prefix}{name}.")
        elif name not in known:
            yield prefix + name, value


def _words_of_projects(cfg: CfgNode) -> set[str]:
    """The words in the projects' loaded source, outside the functions that add their keys."""
    extensions = extensions_of(cfg)
    functions = config_functions(extensions)
    names = [module.__name__ for module in extensions] + [f.__module__ for f in functions]
    packages = {name.partition(".")[0] for name in names}
    text = ""
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in packages:
            with suppress(OSError, TypeError):  # a compiled module has no source
                text += inspect.getsource(module)
    for function in functions:
        with suppress(OSError, TypeError):
            text = text.replace(inspect.getsource(function), "")
    return set(re.findall(r"\w+", text))
