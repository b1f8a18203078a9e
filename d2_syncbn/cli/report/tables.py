"""The report's two tables, apart from any format."""

import math
import re
from dataclasses import dataclass

from ..summary import HEADLINE
from .rows import Row, mean_and_deviation

_OF_CLASS = re.compile(r"(?:^|/)(AP|AP50|IoU)-")


@dataclass(frozen=True)
class Table:
    """Each line has a text for each of ``labels``, and a mean and a deviation for each column."""

    labels: list[str]
    columns: list[str]
    lines: list[tuple[list[str], list[tuple[float, float]]]]


def _score_names(rows: list[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for run in row.runs for name in run.scores))


def _cell(row: Row, name: str) -> tuple[float, float]:
    return mean_and_deviation([run.scores.get(name, math.nan) for run in row.runs])


def score_table(rows: list[Row]) -> Table:
    names = _score_names(rows)
    totals = [name for name in names if not _OF_CLASS.search(name)]
    columns = [name for name in totals if HEADLINE.search(name)] or totals or names
    lines = []
    for row in rows:
        steps = ", ".join(map(str, sorted({run.steps for run in row.runs})))
        labels = [row.name, str(len(row.runs)), steps]
        lines.append((labels, [_cell(row, name) for name in columns]))
    return Table(["config", "runs", "iterations"], columns, lines)


def class_table(rows: list[Row]) -> Table:
    """It has a line for each class and a column for each row. AP50 stands in for a missing AP."""
    kinds = {name: _OF_CLASS.search(name) for name in _score_names(rows)}
    names = [name for name, kind in kinds.items() if kind and kind[1] != "AP50"]
    names = names or [name for name, kind in kinds.items() if kind]
    lines = [([name], [_cell(row, name) for row in rows]) for name in names]
    return Table(["score"], [row.name for row in rows], lines)
