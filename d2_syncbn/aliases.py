"""Module paths of earlier releases, which pickled models and dumped LazyConfigs still name."""

import sys
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

_MOVED = {
    "core.audit": "core.precise_bn.audit",
    "core.comm.context": "core.stored",
    "core.comm.virtual": "core.stored",
    "core.comm.virtual.context": "core.stored",
    "core.convert": "core.batch_norm.convert",
    "core.debug": "core.batch_norm.debug",
    "core.gather": "core.comm.gather",
    "core.groups": "core.comm.groups",
    "core.precise_bn": "core.precise_bn.estimator",
    "core.sampler": "core.sampling.sampler",
    "core.sync_batch_norm": "core.batch_norm.layer",
    "core.virtual": "core.stored",
    "core.virtual.state": "core.stored",
    "data.hosted": "data.train_loader",
    "data.samplers": "samplers",
    "data.test_loader": "data.eval_loader",
    "engine.launch": "launcher.launch",
    "engine.hooks.precise_bn": "precise_bn_hook",
    "engine.hooks.precise_bn_data": "data.precise_bn_data",
    "engine.precise_bn": "precise_bn_hook",
    "modeling.sync_groups": "sync_groups",
    "modeling.invariant.parts": "modeling.invariant",
}


def moved_attribute(old_module: str, name: str) -> Any:
    """Look ``name`` up in the module that replaced ``old_module``.

    A package that took the path of a released module uses this as its ``__getattr__``.
    """
    new = _MOVED[old_module.partition(".")[2]]
    if name.startswith("__") or f"{old_module}.{name}" == f"{__package__}.{new}":
        raise AttributeError(name)  # Python's own look-ups must not start an import
    return getattr(import_module(f".{new}", __package__), name)


def add_moved_modules(package: str) -> None:
    """Make the released paths under ``package`` importable."""
    parents = {package}
    for old, new in _MOVED.items():
        path = f"{__package__}.{old}"
        parent, _, name = path.rpartition(".")
        if parent in parents and not new.startswith(f"{old}."):
            alias = ModuleType(path)
            sys.modules[path] = alias
            vars(alias)["__getattr__"] = partial(moved_attribute, path)
            setattr(sys.modules[parent], name, alias)
            parents.add(path)
