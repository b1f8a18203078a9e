"""Python runs this at the start of each process of ``d2-syncbn run``.

It applies our replacements to each module as that is imported, and imports none of them itself.
"""

import ctypes
import importlib
import importlib.machinery
import importlib.util
import mmap
import os
import sys
from typing import Any

_HERE = os.path.dirname(os.path.realpath(__file__))


def _load(spec: Any) -> None:
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])


class _Finder:
    """Finds a watched module as the other finders would, and reports when it has been run."""

    def __init__(self, replacements: Any) -> None:
        self._replacements = replacements

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self._replacements.WATCHED:
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_replace(module: Any) -> None:
            execute(module)
            self._replacements.after_import(module)

        spec.loader.exec_module = execute_and_replace  # type: ignore[method-assign]
        return spec


def _leave_mark() -> None:
    """`run` looks for this file in the process's memory map, up to the process's very end."""
    with open(__file__, "rb") as file:
        mark = mmap.mmap(file.fileno(), 1, access=mmap.ACCESS_READ)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(mark))


def _start() -> None:
    _leave_mark()
    elsewhere = [folder for folder in sys.path if os.path.realpath(folder) != _HERE]
    hidden = importlib.machinery.PathFinder.find_spec("sitecustomize", elsewhere)
    try:
        if hidden is not None:
            _load(hidden)
    finally:
        if "d2_syncbn" not in sys.modules:  # the command's Python may not have it installed
            root = os.path.dirname(os.path.dirname(os.path.dirname(_HERE)))
            _load(importlib.machinery.PathFinder.find_spec("d2_syncbn", [root]))
        replacements = importlib.import_module("d2_syncbn.emulator.replacements")
        sys.meta_path.insert(0, _Finder(replacements))
        replacements.start()


if "D2_SYNCBN_RUN" in os.environ and sys.version_info >= (3, 10):
    _start()
