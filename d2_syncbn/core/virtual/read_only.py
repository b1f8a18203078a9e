"""Large tables and arrays of a model, which the virtual ranks of a process share and only read."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from ..comm.context import USE_PROCESSES
from ..errors import InputError
from ..state.snapshot import ATOMS
from ..state.values import LARGE

_CONTAINERS = (dict, list, set, frozenset, tuple)


def _is_data(value: Any) -> bool:
    """Whether ``==`` alone tells if it has changed."""
    if type(value) in ATOMS:
        return True
    if not isinstance(value, _CONTAINERS):
        return False
    return all(map(_is_data, value.values() if isinstance(value, dict) else value))


class ReadOnlyData:
    """Keeps a process from copying and searching such data for each rank and in each step."""

    def __init__(self) -> None:
        self._values: dict[int, Any] = {}
        self._copies: dict[int, Any] = {}  # of the containers

    def holds(self, value: Any) -> bool:
        return id(value) in self._values

    def adopt(self, value: Any) -> bool:
        """Take ``value`` in if it is large plain data, and tell whether it is held."""
        if isinstance(value, np.ndarray):
            if value.size >= LARGE and not value.dtype.hasobject:
                self._values[id(value)] = value
        elif isinstance(value, _CONTAINERS) and len(value) >= LARGE:  # noqa: SIM102
            if not self.holds(value) and _is_data(value):
                self._values[id(value)] = value
                self._copies[id(value)] = copy.deepcopy(value)
        return self.holds(value)

    def keep_only(self, ids: Any) -> None:
        """Let go of the data that the model no longer has."""
        for key in self._values.keys() - ids:
            del self._values[key]
            self._copies.pop(key, None)

    def _changed(self) -> list[int]:
        return [key for key, old in self._copies.items() if self._values[key] != old]

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """Lock the arrays while the ranks run. They end with a call of `check`."""
        for key in self._changed():  # a write between steps has reached all ranks already
            self._copies[key] = copy.deepcopy(self._values[key])
        arrays = [value for value in self._values.values() if isinstance(value, np.ndarray)]
        # NumPy unlocks a view only after its base, so views are locked first.
        arrays.sort(key=lambda array: array.base is None)
        with ExitStack() as stack:
            for array in arrays:
                if array.flags.writeable:
                    array.setflags(write=False)
                    stack.callback(array.setflags, write=True)
            yield

    def check(self) -> None:
        for key in self._changed():
            raise _written(f"a {type(self._values[key]).__name__}")

    def explained(self, error: BaseException) -> BaseException:
        """The error to raise for a rank's. NumPy's own would not say why its array is locked."""
        if self._values and isinstance(error, ValueError) and "read-only" in str(error):
            return _written("an array").with_traceback(error.__traceback__)
        return error


def _written(what: str) -> InputError:
    return InputError(
        f"A virtual rank writes to {what} of the model that has {LARGE} or more entries. Threads "
        f"share such data. Keep it in a tensor, or write to it between steps. {USE_PROCESSES}"
    )
