"""Reading what earlier releases have recorded of a run's config."""

import ast
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..data.classes import check_class_order


def comparable_text(*records: Mapping[str, Any]) -> Callable[[object], str]:
    """A function that spells the values of these run.json records alike."""
    has_version_2 = any(record.get("version") == 2 for record in records)
    return _without_parentheses if has_version_2 else str


def _without_parentheses(value: object) -> str:
    """Version 2 of run.json has brackets for all parentheses, also inside of names."""
    return str(value).replace(",)", ")").replace("(", "[").replace(")", "]")


def check_recorded_classes(
    old: Mapping[str, Any], new: Mapping[str, Any], classes: Sequence[str] | None
) -> None:
    """Refuse reordered classes by the run's config, as checkpoints of version 1 have no classes."""
    key = "DATASETS.VOC.CLASS_NAMES"
    saved = old.get("config", {}).get(key)
    now = new["config"].get(key)
    spelled = comparable_text(old, new)
    if classes and saved and now and spelled(saved) != spelled(now):
        found = sorted(classes, key=str.casefold)  # what an empty list stands for
        check_class_order(ast.literal_eval(saved) or found, classes, "Cannot resume")
