"""The names in layers and batches that format versions 2 to 4 pickled on virtual ranks."""

from typing import Any


class VirtualGroup:
    """The groups of all ranks, of which `GroupHandle` takes this rank's."""

    partition: tuple[tuple[int, ...], ...]


class HostedBatch(list[Any]):
    """A batch, as a hook's state may hold one."""


def _note_loading(module: object, incompatible_keys: object) -> None:
    """A hook on ``load_state_dict``, which has nothing to do."""
