"""The modules that ``--import`` loads, and the functions that they offer to a run."""

import os
import sys
import traceback
from collections.abc import Callable, Iterable, Sequence
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from detectron2.config import CfgNode, get_cfg

from .core.errors import InputError, describe

_KEY = "d2_syncbn_imports"


def import_extensions(names: Iterable[str]) -> list[ModuleType]:
    """Import each module or .py file."""
    modules = []
    for name in names:
        try:
            modules.append(_import(name))
        except Exception as error:
            raise InputError(
                f"--import {name} failed with {where_raised(error)}. Give the name of an "
                "installed module or the path of a .py file that imports without errors."
            ) from None
    return modules


def _import(name: str) -> ModuleType:
    path = Path(name).expanduser().absolute()
    if not (name.endswith(".py") or os.sep in name):
        if os.getcwd() not in sys.path:  # as with `python -m`, which an installed script lacks
            sys.path.append(os.getcwd())
        return import_module(name)
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist")
    # A file is imported under its own name, so its classes pickle and its siblings can be imported.
    if str(path.parent) not in sys.path:
        sys.path.insert(0, str(path.parent))
    module = import_module(path.stem)
    if module.__file__ is None or not Path(module.__file__).is_relative_to(path.parent):
        raise ImportError(f"another module is already named {path.stem}, so rename the file")
    return module


def where_raised(error: BaseException) -> str:
    """Describe an error in one line, with the last line of a user's own file that it passed."""
    own = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if frame.name == "<module>" and "site-packages" not in frame.filename
    ]
    place = f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""
    text = " ".join(describe(error).split()).rstrip(".")
    return (text if len(text) < 500 else f"{text[:300]} ... {text[-150:]}") + place


def config_functions(modules: Iterable[ModuleType]) -> list[Callable[[CfgNode], None]]:
    """The modules' ``add_*_config`` functions, each once."""
    functions = [
        value
        for module in modules
        for name, value in vars(module).items()
        if name.startswith("add_") and name.endswith("_config") and callable(value)
    ]
    return list(dict.fromkeys(functions))


def extended_defaults(modules: Sequence[ModuleType], cfg: CfgNode | None = None) -> CfgNode:
    """detectron2's defaults, or ``cfg``, after each ``add_*_config(cfg)``.

    The config and its copies remember the modules, outside their keys.
    """
    cfg = get_cfg() if cfg is None else cfg
    for function in config_functions(modules):
        function(cfg)
    vars(cfg)[_KEY] = [module.__name__ for module in modules]
    return cfg


def extensions_of(cfg: CfgNode) -> list[ModuleType]:
    return [import_module(name) for name in vars(cfg).get(_KEY, ())]


def provided(cfg: CfgNode, name: str) -> Callable[..., Any] | None:
    """The function called ``name`` of the config's last imported module that has one."""
    modules = reversed(extensions_of(cfg))
    return next((getattr(module, name) for module in modules if hasattr(module, name)), None)
