"""What a checkpoint holds of a trainer, and putting it back. The format is in docs/training.md."""

import ast
import copy
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from detectron2.engine import HookBase, SimpleTrainer
from torch import nn

from ...compat import get_logger
from ...core.batch_norm.kinds import unwrap
from ...core.batch_norm.paths import kernels_in_use
from ...core.comm import collectives as comm
from ...core.errors import InputError, some
from ...core.state.definition import own_state
from ...data.classes import check_class_order
from ...data.stock import StockLoader, draw_and_drop, skip_in_sampler
from ...data.train_loader import TrainLoader
from ...recipe import Recipe
from ..step import Step
from .optimizer import OptimizerState
from .plan import RunProgress
from .rank_state import changes, digest, digest_of_tensors, digests, load_own_state
from .upgrade import VERSION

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


class RunState:
    """The state of a run whose parts have been built, but whose weights may not be loaded yet.

    Args:
        hooks, scheduler, runner: give the trainer's hooks, its scheduler and the object that runs
            its steps. They are functions because scripts replace these after building a trainer.

    Attributes:
        progress: where the loop stands.
        seed: the run's, which after a resume is the saved one.
        loss_hash: a running hash of each step's total loss.
        data: the digests of the run's data sets.
        unclaimed: the saved states that no hook has taken yet, by key.
    """

    def __init__(
        self,
        step: Step,
        recipe: Recipe,
        data: Mapping[str, str],
        *,
        hooks: Callable[[], Sequence[HookBase]],
        scheduler: Callable[[], Any],
        runner: Callable[[], SimpleTrainer],
    ) -> None:
        self._step = step
        self._recipe = recipe
        self._hooks = hooks
        self._scheduler = scheduler
        self._runner = runner
        self._optimizer = OptimizerState(step.model, step.optimizer, scheduler())
        self._classes = {kind: recipe.class_names("train", kind) for kind in ("thing", "stuff")}
        attributes = own_state(unwrap(step.model)).others
        self._built = digests(attributes)
        self._built_tensors = digest_of_tensors(attributes)
        self._warned: set[str] = set()
        self._gathered: dict[str, Any] = {"ranks": [{}] * comm.get_world_size()}
        self._saved_kernels: Mapping[str, Any] | None = None
        self.progress = RunProgress()
        self.seed = recipe.settings.seed
        self.loss_hash = ""
        self.data = dict(data)
        self.holdout_by_name = False
        self.unclaimed: dict[str, Any] = {}

    def _hook_states(self) -> dict[str, Any]:
        return {key: hook.state_dict() for key, hook in hooks_by_key(self._hooks()).items()}

    def note(self, **values: Any) -> None:
        self.progress = replace(self.progress, **values)

    def gather(self) -> None:
        """Bring the other ranks' part of `state_dict` up to date. Every rank must call this."""
        ranks, optimizers, loaders = zip(*self._gather_from_rank(unwrap(self._step.model)))
        own = (comm.to_bytes(self._own_hook_states()), kernels_in_use())
        pickled_hooks, kernels = zip(*comm.all_gather_objects(own))
        hooks = [comm.from_bytes(data) for data in pickled_hooks]
        self._gathered = {
            "ranks": list(ranks),
            "data_loaders": {
                rank: state for rank, state in enumerate(loaders) if state is not None
            },
            "rank_optimizers": {rank: states for rank, states in enumerate(optimizers) if states},
            "rank_hooks": {rank: states for rank, states in enumerate(hooks) if states},
            "kernels": "both" if len(set(kernels)) > 1 else kernels[0],
        }

    def _own_hook_states(self) -> dict[str, Any]:
        """The hooks' states that differ from rank 0's. Every rank must call this."""
        states = self._hook_states()
        of_rank_0 = comm.broadcast_object(digests(states))
        if comm.get_rank() == 0:
            return {}
        empty = digest({})
        return {
            key: state
            for key, state in states.items()
            if digest(state) != of_rank_0.get(key, empty)
        }

    def _gather_from_rank(self, model: nn.Module) -> list[Any]:
        """Each rank's changed attributes, and what it has that rank 0 does not."""
        listed, others = own_state(model)
        loader = self._loader_state()
        sent: Any = (digests(listed), digest(loader)) if comm.get_rank() == 0 else None
        listed_of_rank_0, loader_of_rank_0 = comm.broadcast_object(sent)
        state = self._changed(model, others) | changes(listed, listed_of_rank_0, self._warned)
        if digest(loader) == loader_of_rank_0:
            loader = None
        return comm.all_gather_objects((state, self._optimizer.states_of(state), loader))

    def _changed(self, model: nn.Module, others: Mapping[str, Any]) -> dict[str, Any]:
        if not model.training:  # it is being evaluated, and must not resume in that mode
            others = {
                path: value
                for path, value in others.items()
                if path.rpartition(".")[2] != "training"
            }
        return changes(others, self._built, self._warned)

    def _loader_state(self) -> Any:
        loader = self._step.data_loader
        return loader.state_dict() if hasattr(loader, "state_dict") else None

    def state_dict(self) -> dict[str, Any]:
        """One rank may call this alone. The others' parts are those of the last `gather`."""
        model = unwrap(self._step.model)
        progress = asdict(self.progress)
        iteration = progress.pop("iteration")
        del progress["is_final"], progress["work_left"]
        ours = {
            "version": VERSION,
            **progress,
            "seed": self.seed,
            "built_tensors": self._built_tensors,
            "world_size": comm.get_world_size(),
            "class_names": self._classes["thing"],
            "stuff_names": self._classes["stuff"],
            "data": self.data,
            "holdout_by_name": self.holdout_by_name,
            "loss_hash": self.loss_hash,
            "optimizer": self._optimizer.describe(self._scheduler()),
            **self._gathered,
        }
        if comm.get_rank() == 0:
            own = self._changed(model, own_state(model).others)
            ours["ranks"] = [own, *ours["ranks"][1:]]
        loader = self._loader_state()
        if loader is not None:
            ours["data_loader"] = loader
        return {
            "iteration": iteration,
            "hooks": {key: state for key, state in self._hook_states().items() if state},
            "_trainer": {**self._runner().state_dict(), "iteration": iteration},
            "d2_syncbn": ours,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load what `upgrade` gives, after `check_resumable` and after the model's state dict.

        Every rank must call this.
        """
        ours = state["d2_syncbn"]
        step = state["_trainer"]
        self.progress = RunProgress.of(state)
        self.seed = ours.get("seed", self.seed)
        self.loss_hash = ours.get("loss_hash", "")
        self._built_tensors = ours.get("built_tensors", self._built_tensors)
        steps = self.progress.iteration + 1
        self._saved_kernels = ours if steps and "kernels" in ours else None
        self.unclaimed = state["hooks"] | ours.get("rank_hooks", {}).get(comm.get_rank(), {})
        self.load_hooks()
        if step.get("grad_scaler") and hasattr(self._runner(), "grad_scaler"):
            self._runner().grad_scaler.load_state_dict(step["grad_scaler"])
        self._optimizer.load(step.get("optimizer"), ours.get("optimizer"), self._scheduler(), steps)
        own = ours.get("rank_optimizers", {}).get(comm.get_rank())
        if own:
            self._optimizer.load_states(own)
        with self._step.as_own_rank():
            self._load_rank(unwrap(self._step.model), ours, steps)
        self.gather()
        self._warn_if_inexact(ours, step)

    def _warn_if_inexact(self, ours: Mapping[str, Any], step: Mapping[str, Any]) -> None:
        lacks = {
            "the optimizer state (momentum starts again from zero)": "optimizer" not in step,
            "the random state": "seed" not in ours,
            "the place in the data stream": not ours["saved_by"],
            "the work of the hooks after the one that saved it": not self.progress.is_complete,
        }
        lacking = [what for what, is_lacking in lacks.items() if is_lacking]
        if lacking:
            logger.warning(f"The resume is not exact: the checkpoint lacks {', '.join(lacking)}.")

    def _load_rank(self, model: nn.Module, ours: Mapping[str, Any], steps: int) -> None:
        rank = comm.get_rank()
        states = ours.get("ranks") or [{}]
        load_own_state(model, copy.deepcopy(states[rank % len(states)]))
        loader = self._step.data_loader
        place = ours.get("data_loaders", {}).get(rank, ours.get("data_loader"))
        if place is not None and hasattr(loader, "load_state_dict"):
            loader.load_state_dict(place)
        elif isinstance(loader, TrainLoader | StockLoader):
            loader.seek(steps)
        elif not skip_in_sampler(loader, steps):
            draw_and_drop(self._step.restart_batches(), steps)
            return
        self._step.restart_batches()

    def load_hooks(self) -> None:
        """Give hooks their saved states. Scripts register some only after the resume."""
        for key, hook in hooks_by_key(self._hooks()).items():
            state = self.unclaimed.pop(key, None)
            if state:
                hook.load_state_dict(state)

    def drop_unclaimed(self) -> None:
        lost = [key for key, state in self.unclaimed.items() if state]
        if lost:
            logger.warning(
                f"The saved run had the hooks {some(lost)}, and this one does not, so their state "
                "is dropped. If that is a mistake, resume with the saved run's config and hooks."
            )

    def check_classes_of_config(self, saved_text: str) -> None:
        """Check a saved DATASETS.VOC.CLASS_NAMES, as checkpoints of version 1 have no classes."""
        classes = self._classes["thing"]
        if classes:
            found = sorted(classes, key=str.casefold)  # what an empty list stands for
            check_class_order(ast.literal_eval(saved_text) or found, classes, "Cannot resume")

    def check_resumable(self, state: Mapping[str, Any], max_iter: int) -> None:
        """Refuse a saved state that this run cannot continue, and report what has changed."""
        ours = state["d2_syncbn"]
        key = self._recipe.key
        self._check_rank_count(ours.get("world_size", comm.get_world_size()))
        steps = state["iteration"] + 1
        if steps > max_iter:
            raise InputError(
                f"Cannot resume: the saved run has done {steps} iterations, and {key('max_iter')} "
                f"is {max_iter}. Raise it to {steps} or more, or start over without --resume."
            )
        check_class_order(ours.get("class_names"), self._classes["thing"], "Cannot resume")
        seed = ours.get("seed", self.seed)
        if seed != self.seed:
            saved_tensors = ours.get("built_tensors", self._built_tensors)
            if comm.broadcast_object(saved_tensors != self._built_tensors):
                raise InputError(
                    "Cannot resume: the model has tensors outside its state dict that the saved "
                    f"run's seed gave other values. Set {key('seed')} to {seed}."
                )
            logger.info(f"Continuing with the saved run's seed, {seed}.")
        saved = ours.get("data", {})
        changed = [what for what, now in self.data.items() if saved.get(what, now) != now]
        if changed:
            logger.warning(f"The {' and the '.join(changed)} have changed since the run was saved.")

    def _check_rank_count(self, saved: int) -> None:
        count = comm.get_world_size()
        if saved == count:
            return
        key = self._recipe.key("virtual_ranks")
        if self._recipe.get(self._recipe.key("scaling")):
            raise InputError(
                f"Cannot resume: the run was saved on {saved} rank(s) and now has {count}, so "
                "SOLVER.REFERENCE_WORLD_SIZE gives it another batch and schedule, in which the "
                f"saved iteration means something else. Resume on {saved} rank(s), or on fewer "
                f"GPUs with {key} {saved}."
            )
        logger.warning(
            f"The run was saved on {saved} ranks. Its data continues, but on {count} it takes "
            f"other steps than it would have. With {key} a run takes the same steps on any number "
            "of GPUs."
        )

    def check_kernels(self) -> None:
        """Warn once if other kernels may change the bits."""
        saved = self._saved_kernels
        self._saved_kernels = None
        if saved is not None and saved["kernels"] != kernels_in_use():
            logger.warning(
                f"The saved run's SyncBN layers used the kernels {saved['kernels']!r}, and now use "
                f"{kernels_in_use()!r}, which round differently. MODEL.SYNC_BN.KERNELS pins them."
            )
