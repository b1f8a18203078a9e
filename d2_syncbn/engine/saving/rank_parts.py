"""State that can differ between ranks. A checkpoint holds rank 0's, and the others' differences."""

import copy
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from detectron2.engine import HookBase

from ...compat import get_logger, registered_hooks
from ...core.batch_norm.kinds import unwrap
from ...core.comm import collectives as comm
from ...core.errors import format_list
from ...core.state.definition import rank_local_state
from ...core.state.values import bytes_of
from ...data.stock import StockLoader, draw_and_drop, skip_in_sampler
from ...data.train_loader import TrainLoader
from ..step import Step
from .optimizer import OptimizerState
from .part import StatePart, by_rank
from .rank_state import changes, digest, digests, load_rank_local_state

logger = get_logger(__name__)


def hooks_by_key(hooks: Sequence[HookBase]) -> dict[str, HookBase]:
    """The first hook of a class has detectron2's key, and later ones are numbered."""
    counts = Counter[str]()
    keyed = {}
    for hook in hooks:
        name = type(hook).__qualname__
        counts[name] += 1
        keyed[name if counts[name] == 1 else f"{name}#{counts[name]}"] = hook
    return keyed


class HookStates(StatePart):
    """Saves and restores each hook's state dict. Those not yet loaded are ``unused_states``."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._of_others: dict[int, Any] = {}
        self.unused_states: dict[str, Any] = {}

    def _hooks(self) -> dict[str, HookBase]:
        return hooks_by_key(registered_hooks(self._trainer))

    def states(self) -> dict[str, Any]:
        return {key: hook.state_dict() for key, hook in self._hooks().items()}

    def gather(self) -> None:
        states = self.states()
        of_rank_0 = comm.broadcast_object(digests(states))
        own = {}
        if comm.get_rank() != 0:
            empty = digest({})
            own = {
                k: state for k, state in states.items() if digest(state) != of_rank_0.get(k, empty)
            }
        pickled = comm.all_gather_objects(comm.to_bytes(own))
        self._of_others = by_rank([comm.from_bytes(data) for data in pickled])

    def entries(self) -> dict[str, Any]:
        """The hook states of the other ranks, where they differ from rank 0's."""
        return {"rank_hooks": self._of_others}

    def load(self, state: Mapping[str, Any]) -> None:
        own = state["d2_syncbn"].get("rank_hooks", {}).get(comm.get_rank(), {})
        self.unused_states = state["hooks"] | own
        self.load_into_hooks()

    def load_into_hooks(self) -> None:
        """Give hooks their saved states. Scripts register some only after the resume."""
        for key, hook in self._hooks().items():
            state = self.unused_states.pop(key, None)
            if state:
                hook.load_state_dict(state)

    def drop_unused_states(self) -> None:
        """Forget the saved states of hooks that this run does not have."""
        lost = [key for key, state in self.unused_states.items() if state]
        if lost:
            logger.warning(
                f"The saved run had the hooks {format_list(lost)}, and this one does not, so their "
                "state is dropped. If that is a mistake, resume with the saved run's config and "
                "hooks."
            )


class ModelStates(StatePart):
    """What each rank's model holds beyond rank 0's state dict, and the optimizer's state of it."""

    def __init__(self, step: Step, optimizer: OptimizerState) -> None:
        self._model = unwrap(step.model)
        self._optimizer = optimizer
        self._built = digests(rank_local_state(self._model).others)
        self._unsaved: set[str] = set()
        self._warned: set[str] = set()
        self._states: list[Any] = [{}] * comm.get_world_size()
        self._optimizers: dict[int, Any] = {}

    def _changed_attributes(self) -> dict[str, Any]:
        others = rank_local_state(self._model).others
        if not self._model.training:  # it is being evaluated, and must not resume in that mode
            others = {p: value for p, value in others.items() if p.rpartition(".")[2] != "training"}
        return changes(others, self._built, self._unsaved)

    def gather(self) -> None:
        state = self._changed_attributes() | self._tensors_unlike_rank_0s()
        own = state, self._optimizer.states_of(state), self._unsaved
        states, optimizers, unsaved = zip(*comm.all_gather_objects(own))
        self._states = list(states)
        self._optimizers = by_rank(list(optimizers))
        self._unsaved.update(*unsaved)
        self._warn_of_unsaved()

    def _tensors_unlike_rank_0s(self) -> dict[str, Any]:
        if comm.get_world_size() == 1:
            return {}
        listed = rank_local_state(self._model).listed
        own = {path: zlib.crc32(bytes_of(tensor.to_dense())) for path, tensor in listed.items()}
        of_rank_0 = comm.broadcast_object(own)
        differing = {path: listed[path] for path in own if own[path] != of_rank_0.get(path)}
        return changes(differing, {}, self._unsaved)

    def _warn_of_unsaved(self) -> None:
        for path in sorted(self._unsaved - self._warned):
            self._warned.add(path)
            logger.warning(
                f"The model's {path} changes in training and cannot be saved, so a resumed run "
                "starts it afresh. Keep that state in numbers, tensors, arrays or generators."
            )

    def entries(self) -> dict[str, Any]:
        first = self._changed_attributes() if comm.get_rank() == 0 else self._states[0]
        self._warn_of_unsaved()
        return {
            "ranks": [first, *self._states[1:]],
            "rank_optimizers": self._optimizers,
            "unsaved": sorted(self._unsaved),
        }

    def load(self, state: Mapping[str, Any]) -> None:
        ours = state["d2_syncbn"]
        rank = comm.get_rank()
        if rank in ours.get("rank_optimizers", {}):
            self._optimizer.load_states(ours["rank_optimizers"][rank])
        self._unsaved.update(ours.get("unsaved", ()))
        self._warn_of_unsaved()
        states = ours.get("ranks") or [{}]
        load_rank_local_state(self._model, copy.deepcopy(states[rank % len(states)]))


class LoaderPositions(StatePart):
    """Saves and restores each rank's position in its training data."""

    def __init__(self, step: Step) -> None:
        self._step = step
        self._of_others: dict[int, Any] = {}

    def _position(self) -> Any:
        loader = self._step.data_loader
        return loader.state_dict() if hasattr(loader, "state_dict") else None

    def gather(self) -> None:
        position = self._position()
        of_rank_0 = comm.broadcast_object(digest(position) if comm.get_rank() == 0 else None)
        positions = comm.all_gather_objects(None if digest(position) == of_rank_0 else position)
        self._of_others = {rank: own for rank, own in enumerate(positions) if own is not None}

    def entries(self) -> dict[str, Any]:
        position = self._position()
        own = {} if position is None else {"data_loader": position}
        return {**own, "data_loaders": self._of_others}

    def load(self, state: Mapping[str, Any]) -> None:
        ours = state["d2_syncbn"]
        position = ours.get("data_loaders", {}).get(comm.get_rank(), ours.get("data_loader"))
        with self._step.as_own_rank():
            self._seek(position, state["iteration"] + 1)

    def _seek(self, position: Any, steps: int) -> None:
        loader = self._step.data_loader
        if position is not None and hasattr(loader, "load_state_dict"):
            loader.load_state_dict(position)
        elif isinstance(loader, TrainLoader | StockLoader):
            loader.seek(steps)
        elif not skip_in_sampler(loader, steps):
            draw_and_drop(self._step.restart_batches(), steps)
            return
        self._step.restart_batches()
