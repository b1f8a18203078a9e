"""Summarising timings and printing tables. This needs no detectron2."""

import statistics
from dataclasses import dataclass
from typing import Any

from tabulate import tabulate


@dataclass(frozen=True)
class Timing:
    """One contender's seconds in each round."""

    rounds: list[float]

    @property
    def median(self) -> float:
        return statistics.median(self.rounds)

    def over(self, other: "Timing") -> str:
        """The median and quartiles of the ratio within a round, in which slow spells cancel."""
        ratios = [a / b for a, b in zip(self.rounds, other.rounds)]
        low, middle, high = statistics.quantiles(ratios, n=4, method="inclusive")
        digits = 2 if middle < 100 else 0
        return f"{middle:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def show(title: str, headers: list[str], rows: list[list[Any]]) -> None:
    print(
        f"\n### {title}\n\n{tabulate(rows, headers, 'github', disable_numparse=True)}", flush=True
    )
