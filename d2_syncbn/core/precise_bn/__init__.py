"""Population statistics for BN layers, and comparing them between ranks."""

from functools import partial

from ...migration.moved_names import moved_attribute

__getattr__ = partial(moved_attribute, __name__)
