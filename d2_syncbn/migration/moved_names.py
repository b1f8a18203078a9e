"""Module paths of earlier releases, which pickled models and dumped LazyConfigs still name."""

import sys
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

_PACKAGE = "d2_syncbn"
_MOVED = {
    "core.audit": "core.precise_bn.audit",
    "core.comm.context": "migration.pickled_layers",
    "core.comm.virtual": "migration.pickled_layers",
    "core.comm.virtual.context": "migration.pickled_layers",
    "core.stored": "migration.pickled_layers",
    "core.convert": "core.batch_norm.convert",
    "core.debug": "core.batch_norm.debug",
    "core.gather": "core.comm.gather",
    "core.groups": "core.comm.groups",
    "core.sampler": "core.sampling.sampler",
    "core.sync_batch_norm": "core.batch_norm.layer",
    "core.virtual": "migration.pickled_layers",
    "core.virtual.state": "migration.pickled_layers",
    "data.hosted": "data.train_loader",
    "data.samplers": "samplers",
    "data.test_loader": "data.eval_loader",
    "engine.launch": "launcher.launch",
    "engine.hooks.precise_bn": "precise_bn_hook",
    "engine.hooks.precise_bn_data": "data.precise_bn_data",
    "engine.precise_bn": "precise_bn_hook",
    "modeling.sync_groups": "sync_groups",
    "modeling.invariant": "migration.pickled_models",
    "modeling.invariant.parts": "migration.pickled_models",
}
# These modules still exist, and use `moved_attribute` for the names that they have lost.
_PARTLY_MOVED = {
    "core.precise_bn": "core.precise_bn.estimator",
    "data.train_loader": "migration.pickled_layers",
    "modeling.deterministic": "migration.pickled_models",
}


def moved_attribute(old_module: str, name: str) -> Any:
    """Look ``name`` up in the module that replaced ``old_module``, as its ``__getattr__``."""
    new = (_MOVED | _PARTLY_MOVED)[old_module.partition(".")[2]]
    if name.startswith("__") or f"{old_module}.{name}" == f"{_PACKAGE}.{new}":
        raise AttributeError(name)  # Python's own look-ups must not start an import
    return getattr(import_module(f".{new}", _PACKAGE), name)


def add_moved_modules(package: str) -> None:
    """Make the released paths under ``package`` importable."""
    parents = {package}
    for old in _MOVED:
        path = f"{_PACKAGE}.{old}"
        parent, _, name = path.rpartition(".")
        if parent in parents:
            alias = ModuleType(path)
            sys.modules[path] = alias
            vars(alias)["__getattr__"] = partial(moved_attribute, path)
            setattr(sys.modules[parent], name, alias)
            parents.add(path)
