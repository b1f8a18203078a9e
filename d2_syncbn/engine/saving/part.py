"""What each part of a trainer does to get into a checkpoint and out of it."""

from collections.abc import Mapping
from typing import Any


class Part:
    """Every rank must call each method, apart from `entries`.

    ``state`` is a checkpoint's "trainer" after `upgrade`. A part's entries are in its "d2_syncbn".
    """

    def gather(self) -> None:
        """Bring the other ranks' share of `entries` up to date."""

    def entries(self) -> dict[str, Any]:
        raise NotImplementedError

    def load(self, state: Mapping[str, Any]) -> None:
        raise NotImplementedError


def by_rank(values: list[Any]) -> dict[int, Any]:
    """Those that are not empty."""
    return {rank: value for rank, value in enumerate(values) if value}
