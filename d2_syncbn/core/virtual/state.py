"""Each hosted virtual rank's own state of one model.

All ranks run the same module objects, so closures, hooks and scripted modules keep working. A
hand-over swaps what those objects hold. Between runs the model has the first hosted rank's state.
A write to it then reaches the other ranks if their state was equal, and is refused if it was not.
"""

import copy
import operator
import pickle
import weakref
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.jit import ScriptModule

from ..comm.context import USE_PROCESSES
from ..errors import InputError, describe, some
from ..state.definition import GENERATORS
from ..state.snapshot import Part, Snapshot, follow, replace_at
from ..state.values import copy_of, overwrite, unequal
from .read_only import ReadOnlyData

Root = dict[tuple[int, str], Any]

_requires_grad = operator.attrgetter("requires_grad")
_ABSENT = object()
# The modules that have been given a state dict since their ranks last ran.
_loaded: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def _note_loading(module: nn.Module, incompatible_keys: object) -> None:
    _loaded.update(module.modules())


class _Write(NamedTuple):
    """A change that was made between runs."""

    path: tuple[Any, ...]
    old: Any
    new: Any
    in_place: bool


def _writes_of(part: Part) -> list[_Write]:
    """Each key of a dict is state of its own, as each attribute of a module is."""
    value = part.value
    if isinstance(value, dict):
        old = dict(part.old)
        writes = []
        for key in old | value:
            before = old.get(key, _ABSENT)
            after = value.get(key, _ABSENT)
            if before is not after:
                writes.append(_Write((*part.path, key), before, after, in_place=False))
        return writes
    if isinstance(part.old, bytes):
        before = pickle.loads(part.old)
        in_place = isinstance(value, GENERATORS)
    elif isinstance(value, Tensor):
        was_shared = part.old is None
        before = value if was_shared else part.old
        in_place = part.version.requires_grad == value.requires_grad
    else:
        before = set(part.old) if isinstance(value, set) else part.old
        in_place = True
    return [_Write(part.path, before, value, in_place)]


class RankStates:
    """Holds each hosted rank's state, and swaps it into the model, if there is one."""

    def __init__(self, model: nn.Module | None, count: int) -> None:
        self._model = model
        self._slot = 0
        self._roots: list[Root] = [{} for _ in range(count)]
        self._dicts: list[list[tuple[Any, str, Any]]] = [[] for _ in range(count)]
        self._loose: Root = {}  # the slots that a rank's code can rebind, with their owners
        self._parameters: list[nn.Parameter] = []  # the shared ones, which a rank may freeze
        self._trains: list[list[bool]] = [[] for _ in range(count)]
        self.read_only = ReadOnlyData()
        if model is None:
            return
        for module in model.modules():
            if not isinstance(module, ScriptModule):
                handle = module.register_load_state_dict_post_hook(_note_loading)
                weakref.finalize(self, handle.remove)
        self._snapshot = Snapshot(model, with_hooks=True, is_read_only=self.read_only.adopt)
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
        if self._model is not None:
            is_read_only = self.read_only.holds
            self._snapshot = Snapshot(self._model, with_hooks=True, is_read_only=is_read_only)

    def before_run(self) -> None:
        """Give the other ranks what has been written into the model since the last run."""
        if self._model is None:
            return
        old = self._snapshot
        self._parameters = list(filter(_requires_grad, self._model.parameters()))
        self._trains = [[True] * len(self._parameters)] * len(self._roots)
        changes = old.changes()
        writes = [write for part in changes for write in _writes_of(part)]
        writes += self._rebindings()
        loaded = {id(module) for module in _loaded if id(module) in old.shared}
        _loaded.difference_update([old.shared[key] for key in loaded])
        refused = self._over_differing_state([w for w in writes if w.path[0][0] not in loaded])
        if writes or old.slots.keys() - self._roots[-1].keys():
            self._pass_on([write for write in writes if write.path not in refused], changes)
        old.parts = []  # they would keep a second copy of each tensor that the run writes to
        if refused:
            raise InputError(
                f"The virtual ranks differ in {some(map(self._name, refused), 3)}, and code that "
                "runs once in a process has written to that between steps. Make the change in "
                f"VirtualRanks.each, which runs as every rank. {USE_PROCESSES}"
            )

    def _rebindings(self) -> list[_Write]:
        """The writes to closures' variables and to the attributes of scripted modules."""
        old = self._snapshot
        candidates = [
            _Write((key,), old.root[key], getattr(owner, name), False)
            for key, (owner, name) in old.slots.items()
            if name != "__dict__"
        ]
        changed = unequal([(write.old, write.new) for write in candidates])
        return [write for write, has_changed in zip(candidates, changed) if has_changed]

    def _over_differing_state(self, writes: list[_Write]) -> list[tuple[Any, ...]]:
        paths = []
        pairs = []
        for root in self._roots[1:]:
            for write in writes:
                if write.path[0] in root:
                    before = None if write.old is _ABSENT else write.old
                    paths.append(write.path)
                    pairs.append((before, follow(root, write.path)))
        return list(dict.fromkeys(path for path, differs in zip(paths, unequal(pairs)) if differs))

    def _pass_on(self, writes: list[_Write], changes: list[Part]) -> None:
        assert self._model is not None
        old = self._snapshot
        changed = {id(part.value) for part in changes}
        known = {id(part.value) for part in old.parts}

        def is_read_only(value: Any) -> bool:
            return id(value) not in known and self.read_only.adopt(value)

        new = Snapshot(self._model, with_hooks=True, is_read_only=is_read_only)
        self.read_only.keep_only(new.shared.keys())
        memos = []
        for root in self._roots[1:]:
            memo = self._memo(new)
            memos.append(memo)
            for part in old.parts:  # an unchanged object under a new name is not copied
                twin = follow(root, part.path)
                if id(part.value) not in changed and type(twin) is type(part.value):
                    memo[id(part.value)] = twin
            for write in writes:
                if write.path[0] in root:
                    self._write(write, new, root, memo)
        self._add_slots(new, memos)

    def _write(self, write: _Write, new: Snapshot, root: Root, memo: dict[int, Any]) -> None:
        """Make the same change in another rank's state."""
        path = write.path
        if write.new is _ABSENT:
            (follow(root, path[:-1]) or {}).pop(path[-1], None)
        elif len(path) > 1 and follow(new.root, path) is not write.new:
            return  # the model no longer holds what was written to
        elif write.in_place and type(follow(root, path)) is type(write.new):
            is_tensor = isinstance(write.new, Tensor)
            content = write.new if is_tensor else self._copy(write.new, memo, path)
            overwrite(follow(root, path), content)
        else:
            replace_at(root, path, self._copy(write.new, memo, path))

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
                f"{USE_PROCESSES}"
            ) from error
