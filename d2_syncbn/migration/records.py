"""Reading what earlier releases have recorded of a run's config."""

from collections.abc import Callable, Mapping
from typing import Any


def comparable_text(*records: Mapping[str, Any]) -> Callable[[object], str]:
    """A function that spells the values of these run.json records alike."""
    has_version_2 = any(record.get("version") == 2 for record in records)
    return _without_parentheses if has_version_2 else str


def _without_parentheses(value: object) -> str:
    """Version 2 of run.json has brackets for all parentheses, also inside of names."""
    return str(value).replace(",)", ")").replace("(", "[").replace(")", "]")


def upgrade_loader_config(node: Any) -> None:
    """Format version 2 has dumped ``build_train_loader`` with an argument that is gone."""
    node.pop("virtual_ranks", None)
