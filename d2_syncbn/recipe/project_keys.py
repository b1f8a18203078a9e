"""Refusing a project's config keys that only its own training script would act on."""

import ast
import inspect
import sys
from collections.abc import Iterator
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


def check_project_keys(cfg: CfgNode) -> None:
    """Refuse a key for the optimizer or the data that is set, and that no imported code reads.

    Code reads a key if it has it as an attribute, as in ``cfg.SOLVER.KEY``, or looks it up by name.
    """
    if not extensions_of(cfg):
        return
    has_optimizer = provided(cfg, "build_optimizer")
    has_mapper = provided(cfg, "build_train_mapper")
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
    named = _names_read_by_projects(cfg) | set(_OURS)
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


def _names_read_by_projects(cfg: CfgNode) -> set[str]:
    extensions = extensions_of(cfg)
    names = [module.__name__ for module in extensions]
    names += [function.__module__ for function in config_functions(extensions)]
    packages = {name.partition(".")[0] for name in names}
    found: set[str] = set()
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in packages:
            with suppress(OSError, TypeError):  # a compiled module has no source
                found.update(_names_read(ast.parse(inspect.getsource(module))))
    return found


def _names_read(code: ast.AST) -> Iterator[str]:
    for node in ast.walk(code):
        keys = node.args if isinstance(node, ast.Call) else []
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load):
            yield node.attr
        elif isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Load):
            keys = [node.slice]
        yield from (str(key.value) for key in keys if isinstance(key, ast.Constant))
