"""The names in layers and batches that format versions 2 to 4 pickled on virtual ranks."""

from typing import Any


class VirtualGroup:
    """The groups of all ranks."""

    partition: tuple[tuple[int, ...], ...]


def pickled_ranks(handle: dict[str, Any], rank: int) -> tuple[int, ...] | None:
    """The ranks of ``rank``'s group, from the state of a pickled `GroupHandle`."""
    stored: VirtualGroup | None = handle.get("_virtual")
    if stored is None:
        return handle["ranks"]
    return next((ranks for ranks in stored.partition if rank in ranks), stored.partition[0])


class HostedBatch(list[Any]):
    """A batch, as a hook's state may hold one."""


def _note_loading(module: object, incompatible_keys: object) -> None:
    """A hook on ``load_state_dict``, which has nothing to do."""
