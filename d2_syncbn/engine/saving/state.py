"""What a checkpoint holds of a trainer, and putting it back. The format is in docs/long-runs.md."""

import ast
from collections import Counter, OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ...compat import get_logger, registered_hooks, saved_step_state
from ...core.comm.collectives import from_bytes, to_bytes
from ...core.errors import InputError, check_version, some
from ...data.train_loader import TrainLoader
from .optimizer import OptimizerState
from .rank_state import RankStates

logger = get_logger(__name__)

_VERSION = 2
_PICKLED = "d2_syncbn.pickled"


def make_loadable(trainer_state: dict[str, Any]) -> None:
    """Wrap what ``torch.load(weights_only=True)`` would refuse, such as a hook's NumPy number."""
    for key in trainer_state.keys() & {"hooks", "d2_syncbn"}:
        trainer_state[key] = _wrap(trainer_state[key])


def _is_plain(value: object) -> bool:
    return type(value) in (bool, int, float, str, type(None))


def _wrap(value: Any) -> Any:
    if _is_plain(value) or isinstance(value, Tensor):
        return value
    if type(value) in (list, tuple):
        return type(value)(map(_wrap, value))
    if type(value) is dict and all(map(_is_plain, value)):
        return {key: _wrap(item) for key, item in value.items()}
    if type(value) is OrderedDict and all(isinstance(item, Tensor) for item in value.values()):
        return value  # a model's state dict
    return {_PICKLED: torch.frombuffer(bytearray(to_bytes(value)), dtype=torch.uint8)}


def _unwrap(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_unwrap, value))
    if type(value) is not dict:
        return value
    if _PICKLED in value:
        return from_bytes(value[_PICKLED].numpy().tobytes())
    return {key: _unwrap(item) for key, item in value.items()}


def _upgraded(ours: Mapping[str, Any] | None) -> dict[str, Any]:
    """Our entry in today's format. It is empty for a checkpoint of detectron2's own trainer."""
    if ours is None or ours.get("version") != 1:
        if ours is not None:
            check_version(ours, _VERSION, "the trainer")
        return _unwrap(ours or {})
    normalizers = ours["loss_normalizers"]
    return {**ours, "ranks": [{"loss_normalizer": n} if n else {} for n in normalizers]}


def check_class_order(saved: Sequence[str] | None, now: Sequence[str] | None, refusal: str) -> None:
    """A class may be renamed after training, but one that keeps its name must keep its id."""
    if not saved or not now or list(saved) == list(now):
        return
    change = f"the model was trained with the classes {some(saved, 10)}, and the data set has "
    change += some(now, 10)
    if any(name in saved and saved.index(name) != number for number, name in enumerate(now)):
        raise InputError(
            f"{refusal}: {change}, so its outputs would change their meaning. Restore their order."
        )
    logger.warning(f"Classes were renamed: {change}.")


def saved_class_names(checkpoint: Mapping[str, Any]) -> list[str] | None:
    return checkpoint.get("trainer", {}).get("d2_syncbn", {}).get("class_names")


class RunState:
    """The state of a trainer that has been built, but whose weights may not be loaded yet.

    Attributes:
        iteration: the last one whose step has run.
        mid_step: whether an iteration is under way, so that some hooks have yet to run.
        pending: what a loaded checkpoint left undone of its iteration, "long_pass" or "evaluation".
    """

    def __init__(self, trainer: Any, class_names: Sequence[str] | None) -> None:
        self._trainer = trainer
        self._class_names = None if class_names is None else list(class_names)
        self._optimizer = OptimizerState(trainer.model, trainer.optimizer, trainer.scheduler)
        self.ranks = RankStates(trainer._trainer)
        self._unclaimed: dict[str, Any] = {}
        self.iteration, self.mid_step = -1, False
        self.pending: str | None = None
        self.saved_max_iter: int | None = None

    def _hooks_by_key(self) -> dict[str, Any]:
        """The first hook of a class has detectron2's key, and later ones are numbered."""
        counts: Counter[str] = Counter()
        hooks = {}
        for hook in registered_hooks(self._trainer):
            name = type(hook).__qualname__
            counts[name] += 1
            hooks[name if counts[name] == 1 else f"{name}#{counts[name]}"] = hook
        return hooks

    def state_dict(self) -> dict[str, Any]:
        """It runs no collective, so one rank may call it alone."""
        trainer = self._trainer
        ours = {
            "version": _VERSION,
            "seed": trainer.seed,
            "world_size": self.ranks.count,
            "max_iter": trainer.max_iter,
            "mid_step": self.mid_step,
            "class_names": self._class_names,
            "ranks": self.ranks.state_dict(),
            "optimizer": self._optimizer.describe(trainer.scheduler),
        }
        if hasattr(trainer.data_loader, "state_dict"):
            ours["data_loader"] = trainer.data_loader.state_dict()
        hooks = {key: hook.state_dict() for key, hook in self._hooks_by_key().items()}
        return {
            "iteration": self.iteration,
            "hooks": {key: state for key, state in hooks.items() if state},
            "_trainer": {**trainer._trainer.state_dict(), "iteration": self.iteration},
            "d2_syncbn": ours,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        trainer, ours = self._trainer, _upgraded(state.get("d2_syncbn"))
        self._unclaimed = _unwrap(dict(state.get("hooks", {})))
        steps = state["iteration"] + 1
        if "mid_step" not in ours:  # saved in after_train, such a file counts one step too many
            steps -= self._unclaimed.get("LRScheduler", {}).get("last_epoch") == steps - 1
        self._refuse_changes(steps, ours.get("class_names"))
        self.iteration = trainer.iter = trainer._trainer.iter = steps - 1
        self.pending, self.saved_max_iter = ours.get("pending"), ours.get("max_iter")
        self.load_hooks()

        lacking, step = [], saved_step_state(state)
        trainer._trainer.load_state_dict(step)
        if "optimizer" not in step:
            lacking.append("the optimizer state (momentum starts again from zero)")
        self._optimizer.load(step.get("optimizer"), ours.get("optimizer"), trainer.scheduler, steps)
        if ours:
            self._load_random_and_rank_state(ours)
        else:
            lacking.append("the random state")
        loader = trainer.data_loader
        if "data_loader" in ours and hasattr(loader, "load_state_dict"):
            loader.load_state_dict(ours["data_loader"])
        else:
            lacking.append("the place in the data stream")
            if isinstance(loader, TrainLoader):
                loader.seek(steps)
        if ours.get("mid_step"):
            lacking.append("the work of the hooks after the one that saved it")
        if lacking:
            logger.warning(f"The resume is not exact: the checkpoint lacks {', '.join(lacking)}.")

    def load_hooks(self, *, last_chance: bool = False) -> None:
        """Give hooks their saved states. Scripts register some only after the resume."""
        for key, hook in self._hooks_by_key().items():
            if key in self._unclaimed:
                hook.load_state_dict(self._unclaimed.pop(key))
        if last_chance and self._unclaimed:
            logger.warning(f"The saved states of {some(self._unclaimed)} have no hook to go to.")
            self._unclaimed = {}

    def _refuse_changes(self, steps: int, saved_classes: Sequence[str] | None) -> None:
        if steps > self._trainer.max_iter:
            raise InputError(
                f"Cannot resume: the saved run has done {steps} iterations, and "
                f"{self._trainer.settings.key('max_iter')} is {self._trainer.max_iter}. Raise it "
                f"to {steps} or more, or start over without --resume."
            )
        self._check_classes(saved_classes)

    def check_classes_of_config(self, saved_text: str) -> None:
        """Check a saved DATASETS.VOC.CLASS_NAMES, as checkpoints of version 1 have no classes."""
        if self._class_names:
            found = sorted(self._class_names, key=str.casefold)  # what an empty list stands for
            self._check_classes(ast.literal_eval(saved_text) or found)

    def _check_classes(self, saved: Sequence[str] | None) -> None:
        check_class_order(saved, self._class_names, "Cannot resume")

    def _load_random_and_rank_state(self, ours: Mapping[str, Any]) -> None:
        if ours["seed"] != self._trainer.seed:
            logger.info(f"Continuing with the saved run's seed, {ours['seed']}.")
        if ours["world_size"] != self.ranks.count:
            logger.warning(
                f"The run was saved on {ours['world_size']} ranks. Its data continues, but on "
                f"{self.ranks.count} it takes other steps than it would have. With "
                "SOLVER.VIRTUAL_RANKS a run takes the same steps on any number of GPUs."
            )
        self._trainer.seed = ours["seed"]
        self.ranks.load_state_dict(ours["ranks"])
