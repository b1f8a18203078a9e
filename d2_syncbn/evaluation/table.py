"""The table of each class's scores."""

import math
from collections.abc import Mapping, Sequence

from tabulate import tabulate

from ..data.text import brief


def class_table(names: Sequence[str], columns: Mapping[str, Sequence[float]]) -> str:
    """A Markdown table with a row for each class. A NaN is a class without ground truth."""
    rows = [
        [
            " ".join(brief(name, 60).split()).replace("|", r"\|"),
            *("no ground truth" if math.isnan(score) else f"{score:.2f}" for score in scores),
        ]
        for name, *scores in zip(names, *columns.values())
    ]
    return tabulate(rows, ["class", *columns], "pipe", disable_numparse=True)
