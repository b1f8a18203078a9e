"""Each row's loss and score over the training, with their spread over its runs."""

import io
import textwrap
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

from .rows import Row, mean_and_deviation

_MOST_MARKED = 30  # points of a curve
_DASHES = ("-", "--", ":")  # so that curves which coincide can be seen


@rc_context({"text.parse_math": False})  # a name may hold dollar signs
def draw_curves(rows: list[Row], score: str) -> bytes:
    names = [textwrap.fill(row.name, 90, max_lines=3) for row in rows]
    legend_lines = sum(name.count("\n") + 1 for name in names)
    figure = Figure(figsize=(9, 3.9 + 0.22 * legend_lines), layout="constrained")
    of_loss, of_score = figure.subplots(1, 2)
    lines = _draw_curves(of_loss, rows, "total_loss")
    if any(len(run.curves.get(score, ())) > 1 for row in rows for run in row.runs):
        _draw_curves(of_score, rows, score)
    else:
        _draw_final_scores(of_score, rows, score)
    title = "The mean over the runs, and one standard deviation on each side"
    figure.legend(lines, names, loc="outside lower center", title=title, frameon=False)
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=100)
    return picture.getvalue()


def _draw_curves(axes: Any, rows: list[Row], metric: str) -> list[Any]:
    """A row's curve has the steps that all of its runs have logged."""
    lines = []
    for number, row in enumerate(rows):
        curves = [run.curves.get(metric, {}) for run in row.runs]
        steps = sorted(set.intersection(*map(set, curves)))
        cells = [mean_and_deviation([curve[step] for curve in curves]) for step in steps]
        mean, deviation = np.reshape(cells, (-1, 2)).T
        colour = f"C{number}"
        axes.fill_between(steps, mean - deviation, mean + deviation, color=colour, alpha=0.2, lw=0)
        marker = "." if len(steps) <= _MOST_MARKED else ""
        dashes = _DASHES[number % len(_DASHES)]
        lines += axes.plot(steps, mean, color=colour, marker=marker, linestyle=dashes)
    axes.set_title(metric, loc="left", fontsize=11)
    axes.set_xlabel("iteration")
    axes.set_xlim(left=0)
    axes.grid(alpha=0.3)
    return lines


def _draw_final_scores(axes: Any, rows: list[Row], score: str) -> None:
    """Runs that were evaluated only once have no curve, so the rows stand side by side."""
    for number, row in enumerate(rows):
        mean, deviation = mean_and_deviation([run.scores.get(score, np.nan) for run in row.runs])
        axes.errorbar(number, mean, deviation, color=f"C{number}", marker="o", capsize=5)
    axes.set_title(f"{score} at the end", loc="left", fontsize=11)
    axes.set(xlim=(-1, len(rows)), xticks=[])
    axes.grid(alpha=0.3)
