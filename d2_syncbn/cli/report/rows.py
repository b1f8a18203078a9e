"""Grouping runs that differ only in their seed and folder, and naming the groups."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from .runs import Run


@dataclass(frozen=True)
class Row:
    name: str
    runs: list[Run]


def mean_and_deviation(values: list[float]) -> tuple[float, float]:
    """The deviation is a sample's, which a single value does not have."""
    return float(np.mean(values)), float(np.std(values, ddof=1)) if len(values) > 1 else np.nan


def group_runs(runs: list[Run]) -> tuple[list[Row], list[str]]:
    """The rows, and a sentence for each run that repeats another."""
    groups: dict[frozenset[tuple[str, str]], list[Run]] = defaultdict(list)
    repeats = []
    for run in runs:
        group = groups[frozenset(run.setup.items())]
        first = next((other for other in group if _is_same_sample(run, other)), None)
        if first is None:
            group.append(run)
        else:
            repeats.append(f"{run.folder} is left out: it has the seed of {first.folder}.")
    names = _names([group[0].setup for group in groups.values()])
    return [Row(name, group) for name, group in zip(names, groups.values())], repeats


def _is_same_sample(a: Run, b: Run) -> bool:
    has_same_seed = a.seed is not None and a.seed == b.seed
    return has_same_seed or a.curves["total_loss"] == b.curves["total_loss"]


def _names(setups: list[dict[str, str]]) -> list[str]:
    """A key that only some rows have, such as one of ours, is named only if the rest won't do."""
    keys = list(dict.fromkeys(key for setup in setups for key in setup))
    named = [key for key in keys if len({setup[key] for setup in setups if key in setup}) > 1]
    for key in keys:
        if _count_distinct(setups, [*named, key]) > _count_distinct(setups, named):
            named.append(key)
    return [_name(setup, named) for setup in setups]


def _count_distinct(setups: list[dict[str, str]], keys: list[str]) -> int:
    return len({tuple(map(setup.get, keys)) for setup in setups})


def _name(setup: dict[str, str], keys: list[str]) -> str:
    values = [setup.get(key, "unset").strip("'") for key in keys]
    return ", ".join(f"{key} {value}" for key, value in zip(keys, values)) or "all runs"
