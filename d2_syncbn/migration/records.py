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
    record: Mapping[str, Any], changes: Sequence[str], classes: Sequence[str] | None
) -> None:
    """Refuse reordered classes by the run's config, as checkpoints of version 1 have no classes.

    Args:
        changes: the `differences` between the saved ``record``'s config and today's.
    """
    key = "DATASETS.VOC.CLASS_NAMES"
    if classes and any(line.startswith(f"{key}:") for line in changes):
        saved = ast.literal_eval(record["config"][key])
        found = sorted(classes, key=str.casefold)  # what an empty list stands for
        check_class_order(saved or found, classes, "Cannot resume")
