"""Checking that a class keeps its id between a model and a data set."""

from collections.abc import Sequence

from ..compat import get_logger
from ..core.errors import InputError, format_list

logger = get_logger(__name__)


def has_moved_class(old: Sequence[str], new: Sequence[str]) -> bool:
    """Whether a class that is in both lists has another id in ``new``."""
    old_by_id = dict(enumerate(old))
    return any(name in old and name != old_by_id.get(number) for number, name in enumerate(new))


def check_class_order(
    saved: Sequence[str] | None, now: Sequence[str] | None, refusal: str | None
) -> None:
    """A class may be renamed after training, but one that keeps its name must keep its id.

    Args:
        refusal: what the error starts with. Without it, another order is only warned of.
    """
    if not saved or not now or list(saved) == list(now):
        return
    change = (
        f"the model was trained with the classes {format_list(saved, 10)}, and the data set has "
        f"{format_list(now, 10)}"
    )
    if has_moved_class(saved, now):
        change += ", so its outputs would change their meaning. Restore their order"
        if refusal is not None:
            raise InputError(f"{refusal}: {change}.")
    logger.warning(f"The classes have changed: {change}.")
