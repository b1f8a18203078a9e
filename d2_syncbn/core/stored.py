"""The names that a layer holds if format versions 2 to 4 pickled it from virtual ranks."""


class VirtualGroup:
    """The groups of all ranks, of which `GroupHandle` takes this rank's."""

    partition: tuple[tuple[int, ...], ...]


def _note_loading(module: object, incompatible_keys: object) -> None:
    """A hook on ``load_state_dict``, which has nothing to do."""
