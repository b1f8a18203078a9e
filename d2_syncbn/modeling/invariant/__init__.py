"""The model parts and the checks behind SOLVER.RANK_INVARIANT."""

from functools import partial

from ...aliases import moved_attribute

__getattr__ = partial(moved_attribute, __name__)
