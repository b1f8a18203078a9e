"""Each hosted virtual rank's own state of one model.

All ranks run the same module objects, so closures, hooks and scripted modules keep working. A
hand-over swaps what those objects hold. Between runs the model has the first hosted rank's state,
and what is then written into it is written into the other ranks' states too.
"""

import copy
import operator
import pickle
import warnings
from collections import deque
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..comm.context import USE_REAL_RANKS
from ..errors import InputError, describe
from .snapshot import Attribute, Part, Snapshot, are_equal, copy_of, follow, overwrite, pickled

Root = dict[tuple[int, str], Any]

_requires_grad = operator.attrgetter("requires_grad")


class _OwnInt(int):
    """Stands in, between steps, for an int that differs between ranks.

    Writes are found by object identity. With a plain int, resetting a counter to the value that the
    first rank already has would go unnoticed, since Python shares its small ints.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)


def _differ(a: Any, b: Any) -> bool:
    if a is b:
        return False
    if isinstance(a, Tensor | np.ndarray) and type(a) is type(b):
        return not are_equal(a, b)
    if isinstance(a, list | tuple | deque) and isinstance(b, list | tuple | deque):
        return len(a) != len(b) or any(map(_differ, a, b))
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() != b.keys() or any(_differ(a[key], b[key]) for key in a)
    return a != b if isinstance(a, int | float) else pickled(a) != pickled(b)


class RankStates:
    """Holds each hosted rank's state, and swaps it into the model, if there is one."""

    def __init__(self, model: nn.Module | None, count: int) -> None:
        self._model, self._slot = model, 0
        self._roots: list[Root] = [{} for _ in range(count)]
        self._dicts: list[list[tuple[Any, str, Any]]] = [[] for _ in range(count)]
        self._loose: Root = {}  # the slots that a rank's code can rebind, with their owners
        self._marked: list[tuple[dict[Any, Any], Any]] = []
        self._parameters: list[nn.Parameter] = []  # the shared ones, which a rank may freeze
        self._trains: list[list[bool]] = [[] for _ in range(count)]
        if model is not None:
            self._snapshot = Snapshot(model)
            self._add_slots(self._snapshot, [self._memo(self._snapshot) for _ in range(count - 1)])

    def switch_to(self, slot: int) -> None:
        if slot != self._slot:
            for key, (owner, name) in self._loose.items():
                self._roots[self._slot][key] = getattr(owner, name)
                setattr(owner, name, self._roots[slot][key])
            for arguments in self._dicts[slot]:
                object.__setattr__(*arguments)
            self._trains[self._slot] = list(map(_requires_grad, self._parameters))
            if self._trains[slot] != self._trains[self._slot]:
                for parameter, trains in zip(self._parameters, self._trains[slot]):
                    parameter.requires_grad = trains
            self._slot = slot

    def after_run(self) -> None:
        if self._model is None:
            return
        self._snapshot = snapshot = Snapshot(self._model)
        for part in snapshot.parts:
            if type(part.old) is dict:
                self._mark_own_numbers(part)

    def _mark_own_numbers(self, part: Part) -> None:
        if numbers := [(key, n) for key, n in part.old.items() if type(n) in (int, float)]:
            twins = [
                t for root in self._roots[1:] if isinstance(t := follow(root, part.path), dict)
            ]
            for key, number in numbers:
                if any(twin.get(key) is not number for twin in twins):
                    # An equal number that is a new object, so that any assignment replaces it.
                    distinct = _OwnInt(number) if type(number) is int else -(-number)  # noqa: B002
                    part.value[key] = part.old[key] = distinct
                    self._marked.append((part.value, key))

    def before_run(self) -> None:
        """Give the other ranks what has been written into the model since the last run."""
        if self._model is None:
            return
        old = self._snapshot
        self._parameters = list(filter(_requires_grad, self._model.parameters()))
        self._trains = [[True] * len(self._parameters)] * len(self._roots)
        changes, new_slots = old.changes(), old.slots.keys() - self._roots[-1].keys()
        rebound = [
            key
            for key, (owner, name) in old.slots.items()
            if name != "__dict__" and _differ(getattr(owner, name), old.root[key])
        ]
        if changes or rebound or new_slots:
            new, memos = Snapshot(self._model), []
            changed = {id(part.value) for part in changes}
            for root in self._roots[1:]:
                memos.append(memo := self._memo(new))
                for part in old.parts:  # an unchanged object under a new name is not copied
                    if id(part.value) not in changed:
                        memo[id(part.value)] = follow(root, part.path)
                        if type(memo[id(part.value)]) is not type(part.value):
                            del memo[id(part.value)]
                for key in rebound:
                    root[key] = self._copy(getattr(*old.slots[key]), memo, (key,))
                for part in changes:
                    if part.path[0] in root and follow(new.root, part.path) is part.value:
                        self._write(part, root, memo)
            self._add_slots(new, memos)
        for holder, key in self._marked:
            if type(holder.get(key)) is _OwnInt:
                holder[key] = int(holder[key])
        self._marked = []
        old.parts = []  # they would keep a second copy of each tensor that the run writes to

    def _add_slots(self, snapshot: Snapshot, memos: list[dict[int, Any]]) -> None:
        self._roots[0] = dict(snapshot.root)
        for slot, memo in enumerate(memos, 1):
            own = self._roots[slot]
            self._roots[slot] = {
                key: own[key] if key in own else self._copy(value, memo, (key,))
                for key, value in snapshot.root.items()
            }
        self._loose = {key: slot for key, slot in snapshot.slots.items() if key[1] != "__dict__"}
        self._dicts = [
            [(*slot, root[key]) for key, slot in snapshot.slots.items() if key not in self._loose]
            for root in self._roots
        ]

    def _memo(self, snapshot: Snapshot) -> dict[int, Any]:
        """Tells `copy.deepcopy` what is shared, and to copy large tensors lazily."""
        memo = dict(snapshot.shared)
        tensors = [p.value for p in snapshot.parts if isinstance(p.old, Tensor) and p.value.grad_fn]
        for tensor in (*tensors, *snapshot.unique_tensors()):
            twin = copy_of(tensor).requires_grad_(tensor.requires_grad and tensor.is_leaf)
            twin = nn.Parameter(twin, False) if isinstance(tensor, nn.Parameter) else twin
            vars(twin).update(vars(tensor))
            memo[id(tensor)] = twin
        return memo

    def _name(self, path: tuple[Any, ...]) -> str:
        assert self._model is not None
        owners = {id(module): name for name, module in self._model.named_modules()}
        steps = [owners.get(path[0][0], "a hook's closure"), path[0][1], *map(str, path[1:])]
        return ".".join(s for s in steps if s not in ("", "__dict__", "_buffers", "_parameters"))

    def _copy(self, value: Any, memo: dict[int, Any], path: tuple[Any, ...]) -> Any:
        try:
            return copy.deepcopy(value, memo)
        except Exception as error:
            raise InputError(
                f"Each virtual rank needs its own copy of {self._name(path) or 'the model'}, and "
                f"copy.deepcopy failed with {describe(error)}. Take that object out of the model. "
                f"{USE_REAL_RANKS}"
            ) from error

    def _write(self, part: Part, root: Root, memo: dict[int, Any]) -> None:
        """Make the change of ``part`` in another rank's state."""
        path, value, old, version = part
        twin = follow(root, path)

        def copied(item: Any) -> Any:
            return self._copy(item, memo, path)

        is_alike = type(twin) is type(value)
        has_same_flag = not version or version[1] == value.requires_grad
        if is_alike and isinstance(value, dict):
            old = dict(old)
            for key in old.keys() - value.keys():
                twin.pop(key, None)
            for key, item in value.items():
                if key not in old or old[key] is not item:
                    self._warn_if(key in old and _differ(old[key], twin.get(key)), (*path, key))
                    twin[key] = copied(item)
        elif is_alike and isinstance(value, set):
            twin -= set(old) - value
            twin |= value - set(old)
        elif is_alike and isinstance(value, list | deque):
            is_full = len(value) == getattr(value, "maxlen", None)
            for dropped in range(len(old) if is_full else 1):  # a full deque drops as it appends
                kept = old[dropped:]
                if len(value) >= len(kept) and all(map(operator.is_, value, kept)):
                    return twin.extend(copied(list(value)[len(kept) :]))
            if len(value) == len(old) == len(twin) and not is_full:
                for index in (n for n, item in enumerate(value) if item is not old[n]):
                    self._warn_if(_differ(old[index], twin[index]), (*path, index))
                    twin[index] = copied(value[index])
            else:
                self._warn_if(_differ(old, twin), path)
                overwrite(twin, copied(list(value)))
        elif is_alike and isinstance(old, Tensor | np.ndarray) and has_same_flag:
            overwrite(twin, self._merged(part, twin))
        else:
            self._warn_if(isinstance(old, bytes) and pickled(twin) != old, path)
            _replace(root, path, copied(value))
        return None

    def _merged(self, part: Part, twin: Any) -> Any:
        """Another rank's tensor or array after the write: only the changed elements are replaced.

        A fill, a reshape or a write of equal values replaces all of them.
        """
        new, old = part.value, part.old
        if are_equal(twin, old):
            return new
        self._warn_if(True, part.path)
        is_fill = bool((new == new.reshape(-1)[:1]).all())
        if is_fill or not new.shape == old.shape == twin.shape or are_equal(new, old):
            return new
        return (torch if isinstance(new, Tensor) else np).where(new != old, new, twin)

    def _warn_if(self, differed: bool, path: tuple[Any, ...]) -> None:
        if differed:
            warnings.warn(
                f"Virtual ranks differed in {self._name(path)}, and a write between steps gave all "
                "of them the first one's new value. That is right for a reset or for loading. If "
                "the new value depends on the old one, compute it in the forward or in "
                "VirtualRanks.each.",
                stacklevel=1,
            )


def _replace(root: Root, path: tuple[Any, ...], value: Any) -> None:
    parent, step = follow(root, path[:-1]), path[-1]
    if isinstance(parent, tuple):
        items = [*parent[:step], value, *parent[step + 1 :]]
        _replace(root, path[:-1], getattr(parent, "_make", tuple)(items))
    elif type(step) is Attribute and parent is not None:
        setattr(parent, step, value)
    elif parent is not None:
        parent[step] = value


def undo(snapshot: Snapshot) -> None:
    """Give the model back the state that it had at ``snapshot``."""
    for key, (owner, name) in snapshot.slots.items():
        if name != "__dict__":
            setattr(owner, name, snapshot.root[key])
    for part in snapshot.changes():
        if part.old is not None and not isinstance(part.old, bytes):
            overwrite(part.value, part.old)
    # An opaque object is restored by replacing it, so look up the one that the model holds now.
    for part in snapshot.parts:
        if isinstance(part.old, bytes) and pickled(follow(snapshot.root, part.path)) != part.old:
            _replace(snapshot.root, part.path, pickle.loads(part.old))
