"""Checking a recipe and its data on all ranks, before anything is built."""

from collections.abc import Callable, Iterable
from functools import partial

from ..compat import machines
from ..core.comm.collectives import all_gather_objects, failing_together, get_rank
from ..core.errors import Check, InputError, problems_of
from ..data.checks import DataCheck
from ..data.spec import PARTS
from ..migration.configs import check_removed_keys
from .base import Recipe
from .settings import check_writable


def check_run(
    recipe: Recipe,
    *,
    training: bool,
    more: Iterable[Check] = (),
    has_own_data: Callable[[], bool] = lambda: False,
) -> dict[str, str]:
    """Raise one error that lists every problem, and register the data sets.

    Every rank must call this, and the first of each machine does the work.

    Args:
        has_own_data: is asked on every rank if only the config's data has problems. A trainer
            whose loader does without that data may go on.

    Returns:
        On rank 0, the digests of `DataCheck`.
    """
    datasets = recipe.datasets()
    ranks = machines()
    uses = ("train", "test") if training else ("test",)
    data = DataCheck(datasets, recipe.needs(), uses)
    data.forget()
    writable = partial(check_writable, recipe.settings.output_dir, recipe.key("output_dir"))
    of_settings: list[Check] = []
    if training:
        of_settings = [partial(check_removed_keys, recipe.get), *recipe.settings.checks(recipe.key)]
    of_data = _problems([*data.checks(), *recipe.input_checks(training)], ranks)
    others = _problems([writable, *of_settings, *recipe.checks(training), *more], ranks)
    if others or (of_data and not has_own_data()):
        lines = "\n".join(dict.fromkeys([*of_data, *others])).replace("\n", "\n  ")
        raise InputError(f"The run cannot start:\n  {lines}")
    data.share(ranks)
    with failing_together():
        for use in uses:
            for name in datasets.names(use):
                if not of_data or name.endswith(PARTS[use]):
                    datasets.register(name, use)
    return data.digests


def _problems(checks: Iterable[Check], machines: list[list[int]]) -> list[str]:
    """What the first rank of any machine finds. Every rank must call this."""
    with failing_together():
        is_first = any(first == get_rank() for first, *_ in machines)
        own = problems_of(checks) if is_first else []
    return [problem for found in all_gather_objects(own) for problem in found]
