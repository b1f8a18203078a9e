"""Each row's loss and score over the training, with their spread over its runs."""

import io
import textwrap
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

from .rows import Row, mean_and_deviation

_MOST_MARKED = 30  # points of a curve


@rc_context({"text.parse_math": False})  # a name may hold dollar signs
def draw_curves(rows: list[Row], score: str) -> bytes:
    names = [textwrap.fill(row.name, 90, max_lines=3) for row in rows]
    legend_lines = sum(name.count("\n") + 1 for name in names)
    figure = Figure(figsize=(9, 3.9 + 0.22 * legend_lines), layout="constrained")
    panels: Any = figure.subplots(1, 2, sharex=True)
    for axes, metric in zip(panels, ("total_loss", score)):
        lines = [_draw(axes, row, metric, f"C{number}") for number, row in enumerate(rows)]
        axes.set_title(metric, loc="left", fontsize=11)
        axes.set_xlabel("iteration")
        axes.grid(alpha=0.3)
    panels[0].set_xlim(left=0)
    title = "The mean over the runs, and one standard deviation on each side"
    figure.legend(lines, names, loc="outside lower center", title=title, frameon=False)
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=100)
    return picture.getvalue()


def _draw(axes: Any, row: Row, metric: str, colour: str) -> Any:
    """Only the steps that all of the row's runs have logged."""
    curves = [run.curves.get(metric, {}) for run in row.runs]
    steps = sorted(set.intersection(*map(set, curves)))
    cells = [mean_and_deviation([curve[step] for curve in curves]) for step in steps]
    mean, deviation = np.reshape(cells, (-1, 2)).T
    axes.fill_between(steps, mean - deviation, mean + deviation, color=colour, alpha=0.2, lw=0)
    if len(steps) == 1:  # a band needs two points
        axes.vlines(steps, mean - deviation, mean + deviation, color=colour, alpha=0.4, lw=5)
    marker = "o" if len(steps) <= _MOST_MARKED else ""
    [line] = axes.plot(steps, mean, color=colour, marker=marker, markersize=3.5)
    return line
