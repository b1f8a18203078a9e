"""A table as Markdown, CSV and LaTeX. Users' names stay text in each."""

import csv
import io
import math
import re
from collections.abc import Callable
from typing import Any

from tabulate import tabulate

from .tables import Table

_LATEX: dict[str, Any] = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # at the start of a line, these two would belong to the end of the last
    "*": "{*}",
    "±": r"$\pm$",
}


def _one_line(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def markdown_text(text: str) -> str:
    """An underscore inside a word has no effect, and config keys are full of them."""
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", _one_line(text))


def _latex_text(text: str) -> str:
    return _one_line(text).translate(str.maketrans(_LATEX))


def _csv_text(text: str) -> str:
    """A spreadsheet would run what starts like a formula."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _cell(mean: float, deviation: float) -> str:
    if math.isnan(mean):
        return "n/a"
    return f"{mean:.2f}" if math.isnan(deviation) else f"{mean:.2f} ± {deviation:.2f}"


def _tabulated(table: Table, escape: Callable[[str], str], style: str) -> str:
    lines = [[*labels, *(_cell(*cell) for cell in cells)] for labels, cells in table.lines]
    headers = [escape(text) for text in (*table.labels, *table.columns)]
    escaped = [[escape(text) for text in line] for line in lines]
    return tabulate(escaped, headers, style, disable_numparse=bool(lines))


def as_markdown(table: Table) -> str:
    return _tabulated(table, markdown_text, "github")


def as_latex(table: Table) -> str:
    return _tabulated(table, _latex_text, "latex_raw") + "\n"


def as_csv(table: Table) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    parts = [f"{column} {part}" for column in table.columns for part in ("mean", "sd")]
    writer.writerow(map(_csv_text, [*table.labels, *parts]))
    for labels, cells in table.lines:
        numbers = ["" if math.isnan(value) else value for cell in cells for value in cell]
        writer.writerow([*map(_csv_text, labels), *numbers])
    return text.getvalue()
