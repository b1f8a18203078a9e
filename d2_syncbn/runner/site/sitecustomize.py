"""Python runs this at the start of each process of ``d2-syncbn run``.

It loads `replacements` when the process imports torch, and costs any other process next to nothing.
"""

import importlib
import importlib.machinery
import importlib.util
import os
import sys
from typing import Any

_HERE = os.path.dirname(os.path.realpath(__file__))
_WATCHED = (
    "torch",
    "detectron2.utils.env",
    "detectron2.engine.hooks",
    "detectron2.layers.roi_align",
)


def _load(spec: Any) -> None:
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])


def _replacements() -> Any:
    if "d2_syncbn" not in sys.modules:  # the command's Python may not have it installed
        root = os.path.dirname(os.path.dirname(os.path.dirname(_HERE)))
        _load(importlib.machinery.PathFinder.find_spec("d2_syncbn", [root]))
    return importlib.import_module("d2_syncbn.runner.replacements")


class _Finder:
    """Finds a watched module as the other finders would, and reports when it has been run."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in _WATCHED:
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_replace(module: Any) -> None:
            execute(module)
            _replacements().after_import(module)

        spec.loader.exec_module = execute_and_replace  # type: ignore[method-assign]
        return spec


def _start() -> None:
    elsewhere = [folder for folder in sys.path if os.path.realpath(folder) != _HERE]
    hidden = importlib.machinery.PathFinder.find_spec("sitecustomize", elsewhere)
    try:
        if hidden is not None:
            _load(hidden)
    finally:
        sys.meta_path.insert(0, _Finder())


if "D2_SYNCBN_RUN" in os.environ:
    _start()
