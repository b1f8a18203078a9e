"""The interface of the pieces that make up the trainer's state in a checkpoint."""

from collections.abc import Mapping
from typing import Any


class StatePart:
    """One piece of that state. Every rank must call each method, apart from `entries`.

    ``state`` is a checkpoint's "trainer" after `upgrade`. A part's entries are in its "d2_syncbn".
    """

    def gather(self) -> None:
        """Collect the other ranks' state, so that `entries` needs no collective."""

    def entries(self) -> dict[str, Any]:
        """The keys and values to save."""
        raise NotImplementedError

    def load(self, state: Mapping[str, Any]) -> None:
        raise NotImplementedError


def by_rank(values: list[Any]) -> dict[int, Any]:
    """Map each rank to its state, and leave out the empty ones."""
    return {rank: value for rank, value in enumerate(values) if value}
