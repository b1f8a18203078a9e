"""Catching mistyped keys and values as a config is read."""

import difflib
import inspect
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from detectron2.config import CfgNode, LazyConfig
from omegaconf import DictConfig, OmegaConf

from ..core.errors import InputError

_MAY_BE_NONE = ("SOLVER.WEIGHT_DECAY_", "SOLVER.BIAS_LR_FACTOR", "SEED")
# These hold numbers, which their defaults do not show.
_NUMERIC = ("SOLVER.WEIGHT_DECAY_BIAS", "TEST.KEYPOINT_OKS_SIGMAS")


def dotted_keys(node: Mapping[str, Any], prefix: str = "") -> list[str]:
    keys = []
    for name, value in node.items():
        is_block = isinstance(value, Mapping) and value
        keys += dotted_keys(value, f"{prefix}{name}.") if is_block else [f"{prefix}{name}"]
    return keys


def _accepts(cfg: CfgNode, key: str) -> bool:
    node: Any = cfg
    for name in key.split("."):
        if not isinstance(node, CfgNode) or node.is_new_allowed():
            return True
        if name not in node:
            return cfg.key_is_deprecated(key) or cfg.key_is_renamed(key)
        node = node[name]
    return True


def check_keys(keys: Iterable[str], cfg: CfgNode, setter: str) -> None:
    """Refuse a key that ``cfg`` lacks, and name the nearest that it has."""
    for key in keys:
        if _accepts(cfg, key):
            continue
        known = dotted_keys(cfg)
        elsewhere = [other for other in known if other.endswith(f".{key.upper()}")]
        close = elsewhere or difflib.get_close_matches(key.upper(), known, 1, 0.75)
        hint = f"Did you mean {close[0]}? " if close else ""
        raise InputError(
            f"{setter} {key}, which is not a config key. {hint}Check the key's spelling, or "
            "--import the module that adds it."
        )


def settle_values(cfg: CfgNode, defaults: CfgNode, prefix: str = "") -> None:
    """Give each value the type of its default where yacs does not, or refuse it."""
    for name, default in defaults.items():
        key = prefix + name
        if cfg[name] is None and default is not None and not key.startswith(_MAY_BE_NONE):
            # yacs takes a key without a value as None, whatever its type. For text that means "".
            if not isinstance(default, str | bool) or key == "OUTPUT_DIR":
                raise InputError(f"{key} has no value. Give it one, or remove the key.")
            cfg[name] = type(default)()
        elif isinstance(default, CfgNode):
            settle_values(cfg[name], default, f"{key}.")
        elif key in _NUMERIC or _holds_numbers(default):
            cfg[name] = _unquoted(cfg[name], key)


def _holds_numbers(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and all(map(_holds_numbers, value))
    return isinstance(value, int | float)


def _unquoted(value: Any, key: str) -> Any:
    """yacs reads a number in quotes, but not inside a list. YAML also takes 1e-3 for text."""
    if isinstance(value, list | tuple):
        return type(value)(_unquoted(item, key) for item in value)
    if not isinstance(value, str):
        return value
    for number in (int, float):
        with suppress(ValueError):
            return number(value)
    raise InputError(f"{key} has {value!r} in place of a number. Write one, such as 12 or 12.5.")


def override_lazy(cfg: DictConfig, overrides: list[str]) -> None:
    for override in overrides:
        key, equals, _ = override.partition("=")
        if not equals:
            raise InputError(f"{override!r} is not an override for a .py config. Write key=value.")
        key = key.lstrip("+")
        _check_lazy_key(cfg, key)
        old = OmegaConf.select(cfg, key, throw_on_resolution_failure=False)
        LazyConfig.apply_overrides(cfg, [override])
        new = OmegaConf.select(cfg, key)
        if isinstance(old, int | float) and isinstance(new, str):
            kind = "true or false" if isinstance(old, bool) else "a number"
            raise InputError(f"{key} is {new!r}, and the config has {old} there. Give {kind}.")


def _check_lazy_key(cfg: DictConfig, key: str) -> None:
    """An override may add a field, so only a key that is evidently misspelled is refused."""
    node: Any = cfg
    for part in key.split("."):
        if not isinstance(node, DictConfig):
            return
        if part not in node.keys():  # noqa: SIM118, since `in` hides a field without a value
            break
        node = OmegaConf.select(node, part, throw_on_resolution_failure=False)
    else:
        return
    known = [str(name) for name in node]
    is_closed = node is cfg
    target = node.get("_target_")
    if callable(target):
        parameters = inspect.signature(target).parameters
        if part in parameters:
            return
        known += parameters
        is_closed = all(p.kind is not p.VAR_KEYWORD for p in parameters.values())
        if not is_closed:
            return
    close = difflib.get_close_matches(part, known, 1, 0.6 if is_closed else 0.85)
    if close or is_closed:
        advice = f"Did you mean {close[0]}?" if close else f"Use one of {', '.join(known)}."
        raise InputError(f"The override {key} names {part}, which the config lacks. {advice}")
