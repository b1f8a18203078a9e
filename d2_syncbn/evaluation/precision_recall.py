"""Precision-recall curves at an IoU of 0.5, and the score threshold with the best F1."""

import json
import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from detectron2.utils.file_io import PathManager

from ..data.text import brief

CURVES = "precision_recall"  # the name of the picture and of the file with the threshold

_THRESHOLDS = np.arange(101) / 100
_MOST_NAMED = 20  # classes in the legend


class Matches(NamedTuple):
    """The detections that count, and the objects that they should find."""

    names: Sequence[str]
    positives: np.ndarray  # (classes,)
    classes: np.ndarray  # (detections,)
    scores: np.ndarray
    is_correct: np.ndarray


class Curve(NamedTuple):
    """One class's, from its best detection on. ``kept`` has how many each threshold keeps."""

    name: str
    recall: np.ndarray
    precision: np.ndarray
    kept: np.ndarray

    def f1(self) -> np.ndarray:
        """At each threshold."""
        total = np.maximum(self.recall + self.precision, 1e-300)
        return np.append(0.0, 2 * self.recall * self.precision / total)[self.kept]


def curves_of(matches: Matches) -> list[Curve]:
    """A curve for each class that has ground truth."""
    order = np.lexsort((-matches.scores, matches.classes))
    bounds = np.searchsorted(matches.classes[order], np.arange(len(matches.names) + 1))
    curves = []
    for label in np.flatnonzero(matches.positives).tolist():
        ranked = order[bounds[label] : bounds[label + 1]]
        found = matches.is_correct[ranked].cumsum()
        recall = found / matches.positives[label]
        precision = found / np.arange(1, len(ranked) + 1)
        kept = np.searchsorted(-matches.scores[ranked], -_THRESHOLDS, side="right")
        curves.append(Curve(str(matches.names[label]), recall, precision, kept))
    return curves


def save_curves(matches: Matches, folder: str) -> dict[str, float] | None:
    """Draw the curves, and save and return the threshold with the best mean F1 over the classes."""
    curves = curves_of(matches)
    if not curves:
        return None
    f1 = np.mean([curve.f1() for curve in curves], axis=0)
    index = len(f1) - 1 - int(f1[::-1].argmax())  # the highest of equally good ones
    best = {"threshold": float(_THRESHOLDS[index]), "f1": float(100 * f1[index])}
    PathManager.mkdirs(folder)
    with PathManager.open(os.path.join(folder, f"{CURVES}.json"), "w") as file:
        json.dump(best, file)
    _draw(curves, index, best, os.path.join(folder, f"{CURVES}.png"))
    return best


def _draw(curves: list[Curve], index: int, best: dict[str, float], path: str) -> None:
    from matplotlib import colormaps  # which takes half a second
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 5), layout="constrained")
    axes = figure.subplots()
    colours = colormaps["tab10" if len(curves) <= 10 else "tab20"]
    lines = []
    for number, curve in enumerate(curves):
        colour = colours(number % colours.N)
        lines += axes.plot(curve.recall, curve.precision, color=colour, linewidth=1.2)
        last = curve.kept[index] - 1
        if last >= 0:
            axes.plot(curve.recall[last], curve.precision[last], "o", color=colour, mec="black")
    if len(curves) <= _MOST_NAMED:
        names = [brief(curve.name, 30) for curve in curves]
        for text in figure.legend(lines, names, loc="outside right upper").get_texts():
            text.set_parse_math(False)  # a class's name may hold dollar signs
    title = f"The dots are at the score {best['threshold']:.2f}, with a mean F1 of {best['f1']:.1f}"
    axes.set_title(f"Precision and recall at IoU 0.5\n{title}", loc="left", fontsize=11)
    axes.set(xlabel="recall", ylabel="precision", xlim=(0, 1.02), ylim=(0, 1.02))
    axes.grid(alpha=0.3)
    with PathManager.open(path, "wb") as file:
        figure.savefig(file, format="png", dpi=110)
