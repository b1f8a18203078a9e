"""Lines of progress for a pass that turns out to be long."""

import time
from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

from .compat import get_logger

logger = get_logger(__name__)
T = TypeVar("T")

_SECONDS = 5.0


class Progress(Generic[T]):
    """Yields the items, and logs a line every few seconds while that goes on.

    Args:
        doing: what the lines start with.
        total: the number of items, for those that have no length.
    """

    def __init__(self, items: Iterable[T], doing: str, total: int | None = None) -> None:
        self._items = items
        self._doing = doing
        self._total = len(items) if total is None else total  # type: ignore[arg-type]

    def __len__(self) -> int:
        return self._total

    def __iter__(self) -> Iterator[T]:
        last = time.monotonic()
        for done, item in enumerate(self._items):
            if time.monotonic() - last > _SECONDS:
                logger.info(f"{self._doing}: {done:,} of {self._total:,}.")
                last = time.monotonic()
            yield item
