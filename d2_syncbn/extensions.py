"""The modules that ``--import`` loads, and the functions that they offer to a run."""

import os
import sys
import traceback
from collections.abc import Callable, Iterable
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from detectron2.config import CfgNode

from .core.errors import InputError, describe

_MODULES: dict[str, ModuleType] = {}


def import_extensions(names: Iterable[str]) -> None:
    """Import each module or .py file, once in a process."""
    for name in names:
        if name not in _MODULES:
            try:
                _MODULES[name] = _import(name)
            except Exception as error:
                raise InputError(
                    f"--import {name} failed with {where_raised(error)}. Give the name of an "
                    "installed module or the path of a .py file that imports without errors."
                ) from None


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


def add_extension_keys(cfg: CfgNode) -> None:
    """Call every ``add_*_config(cfg)`` of the imported modules, as a project's script would."""
    functions = [
        value
        for module in _MODULES.values()
        for name, value in vars(module).items()
        if name.startswith("add_") and name.endswith("_config") and callable(value)
    ]
    for function in dict.fromkeys(functions):
        function(cfg)


def provided(name: str) -> Callable[..., Any] | None:
    """The function called ``name`` of the last imported module that has one."""
    modules = reversed(_MODULES.values())
    return next((getattr(module, name) for module in modules if hasattr(module, name)), None)
