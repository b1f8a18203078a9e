"""What a checkpoint holds of a trainer, and putting it back. The format is in docs/training.md."""

import ast
import copy
from collections import Counter, OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, fields, replace
from typing import Any

import torch
from detectron2.engine import HookBase
from torch import Tensor, nn

from ...compat import get_logger, registered_hooks, restart_loader, saved_step_state
from ...core.batch_norm.kinds import unwrap
from ...core.batch_norm.paths import kernels_in_use
from ...core.comm import collectives as comm
from ...core.errors import InputError, check_version, some
from ...core.state.definition import own_state
from ...data.checks import has_moved_class
from ...data.hosted import RankLoaders
from ...data.train_loader import TrainLoader
from ..hooks.average import AverageWeights
from .optimizer import OptimizerState
from .plan import Progress
from .rank_state import changes, digest, digests, load_own_state

logger = get_logger(__name__)

_VERSION = 3
_PICKLED = "d2_syncbn.pickled"


def _is_plain(value: object) -> bool:
    return type(value) in (bool, int, float, str, type(None))


def wrap(value: Any) -> Any:
    """Pickle what ``torch.load(weights_only=True)`` would refuse, such as a NumPy number."""
    if _is_plain(value) or isinstance(value, Tensor):
        return value
    if type(value) in (list, tuple):
        return type(value)(map(wrap, value))
    if type(value) is dict and all(map(_is_plain, value)):
        return {key: wrap(item) for key, item in value.items()}
    if type(value) is OrderedDict and all(isinstance(item, Tensor) for item in value.values()):
        return value  # a model's state dict
    return {_PICKLED: torch.frombuffer(bytearray(comm.to_bytes(value)), dtype=torch.uint8)}


def _unwrap(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_unwrap, value))
    if type(value) is not dict:
        return value
    if _PICKLED in value:
        return comm.from_bytes(
            value[_PICKLED].numpy().tobytes(), keep_cuda=torch.cuda.is_initialized()
        )
    return {key: _unwrap(item) for key, item in value.items()}


def our_entry(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """Our part of a checkpoint in today's format. It is empty for one of detectron2's trainer."""
    ours = dict(checkpoint.get("trainer", {}).get("d2_syncbn", {}))
    if ours.get("version") == 1:
        ours["ranks"] = [{"loss_normalizer": n} if n else {} for n in ours["loss_normalizers"]]
    if ours.get("version") == 2:
        ours["phase"] = "hooks" if ours["mid_step"] else "between"
    return ours


def progress_in(checkpoint: Mapping[str, Any]) -> Progress:
    ours, state = our_entry(checkpoint), checkpoint["trainer"]
    iteration = state["iteration"]
    if "phase" not in ours:  # an old file from after_train counts one step too many
        iteration -= state.get("hooks", {}).get("LRScheduler", {}).get("last_epoch") == iteration
    known = {field.name: ours[field.name] for field in fields(Progress) if field.name in ours}
    return Progress(**known | {"iteration": iteration})


def check_class_order(
    saved: Sequence[str] | None, now: Sequence[str] | None, refusal: str | None
) -> None:
    """A class may be renamed after training, but one that keeps its name must keep its id.

    Args:
        refusal: what the error starts with. Without it, another order is only warned of.
    """
    if not saved or not now or list(saved) == list(now):
        return
    change = f"the model was trained with the classes {some(saved, 10)}, and the data set has "
    change += some(now, 10)
    if has_moved_class(saved, now):
        change += ", so its outputs would change their meaning. Restore their order"
        if refusal is not None:
            raise InputError(f"{refusal}: {change}.")
    logger.warning(f"The classes have changed: {change}.")


def hooks_by_key(trainer: Any) -> dict[str, HookBase]:
    """The first hook of a class has detectron2's key, and later ones are numbered."""
    counts, hooks = Counter[str](), {}
    for hook in registered_hooks(trainer):
        counts[name := type(hook).__qualname__] += 1
        hooks[name if counts[name] == 1 else f"{name}#{counts[name]}"] = hook
    return hooks


class RunState:
    """The state of a trainer that has been built, but whose weights may not be loaded yet.

    Attributes:
        progress: where the loop stands.
        loss_hash: a running hash of each step's total loss.
        data: the digests of the run's data sets.
    """

    def __init__(self, trainer: Any, data: Mapping[str, str]) -> None:
        self._trainer, self._step, self.data = trainer, trainer._step, dict(data)
        self._optimizer = OptimizerState(trainer.model, trainer.optimizer, trainer.scheduler)
        self._classes = {
            kind: trainer.recipe.class_names("train", kind) for kind in ("thing", "stuff")
        }
        self._built = digests(own_state(unwrap(trainer.model))[1])
        self._warned: set[str] = set()
        self._unclaimed: dict[str, Any] = {}
        self._gathered: dict[str, Any] = {"ranks": [{}] * self._step.rank_count}
        self._saved_kernels: Mapping[str, Any] | None = None
        self._earlier_retries = -_memory_retries()
        self.progress, self.loss_hash = Progress(), ""
        self.scalars: dict[str, tuple[float, bool]] = {}  # of an iteration that is to be finished

    def note(self, **values: Any) -> None:
        self.progress = replace(self.progress, **values)

    def gather(self) -> None:
        """Bring the other ranks' part of `state_dict` up to date. Every rank must call this."""
        ranks, loaders = zip(*self._step.on_each_rank(self._gather_from_rank)[0])
        hooks = {key: hook.state_dict() for key, hook in hooks_by_key(self._trainer).items()}
        first = comm.broadcast_object(digests(hooks))
        own = {
            key: state
            for key, state in hooks.items()
            if digest(state) != first.get(key, digest({}))
        }
        mine = comm.to_bytes(own if comm.get_rank() else {}), kernels_in_use(), _memory_retries()
        others, kernels, retries = zip(*comm.all_gather_objects(mine))
        self._gathered = {
            "ranks": list(ranks),
            "data_loaders": {
                rank: state for rank, state in enumerate(loaders) if state is not None
            },
            "rank_hooks": {
                n: state for n, state in enumerate(map(comm.from_bytes, others)) if state
            },
            "kernels": "both" if len(set(kernels)) > 1 else kernels[0],
            "memory_retries": max(retries) + self._earlier_retries,
        }

    def _gather_from_rank(self, model: nn.Module) -> list[Any]:
        """Each rank's changed attributes, and its buffers and loader where not rank 0's."""
        (listed, others), loader = own_state(model), self._loader_state()
        first = comm.broadcast_object(
            None if comm.get_rank() else (digests(listed), digest(loader))
        )
        assert first is not None
        state = self._changed(model, others) | changes(listed, first[0], self._warned)
        return comm.all_gather_objects((state, loader if digest(loader) != first[1] else None))

    def _changed(self, model: nn.Module, others: Mapping[str, Any]) -> dict[str, Any]:
        if not model.training:  # it is being evaluated, and must not resume in that mode
            others = {
                path: value
                for path, value in others.items()
                if path.rpartition(".")[2] != "training"
            }
        return changes(others, self._built, self._warned)

    def _loader(self) -> Any:
        loader = self._trainer.data_loader
        return loader.own if isinstance(loader, RankLoaders) else loader

    def _loader_state(self) -> Any:
        return loader.state_dict() if hasattr(loader := self._loader(), "state_dict") else None

    def state_dict(self) -> dict[str, Any]:
        """One rank may call this alone. The others' parts are those of the last `gather`."""
        trainer, model, progress = self._trainer, unwrap(self._trainer.model), asdict(self.progress)
        iteration, _, _ = (progress.pop(key) for key in ("iteration", "is_final", "pending"))
        ours = {
            "version": _VERSION,
            **progress,
            "seed": trainer.seed,
            "world_size": self._step.rank_count,
            "class_names": self._classes["thing"],
            "stuff_names": self._classes["stuff"],
            "data": self.data,
            "loss_hash": self.loss_hash,
            "optimizer": self._optimizer.describe(trainer.scheduler),
            **self._gathered,
        }
        if comm.get_rank() == 0:
            ours["ranks"] = [self._changed(model, own_state(model)[1]), *ours["ranks"][1:]]
        if (loader := self._loader_state()) is not None:
            ours["data_loader"] = loader
        if self.progress.hooks_left is not None:  # those hooks may read this iteration's scalars
            hints, latest = trainer.storage.smoothing_hints(), trainer.storage.latest()
            ours["scalars"] = {
                k: (v, hints[k]) for k, (v, when) in latest.items() if when == iteration
            }
        hooks = {key: hook.state_dict() for key, hook in hooks_by_key(trainer).items()}
        return {
            "iteration": iteration,
            "hooks": {key: state for key, state in hooks.items() if state},
            "_trainer": {**trainer._trainer.state_dict(), "iteration": iteration},
            "d2_syncbn": ours,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Call this after the model's state dict is loaded. Every rank must call it."""
        trainer, ours = self._trainer, our_entry({"trainer": state})
        if ours.get("version", 1) not in (1, 2):
            check_version(ours, _VERSION, "the trainer")
        ours, progress = _unwrap(ours), progress_in({"trainer": state})
        steps = progress.iteration + 1
        self._compare_with_saved(steps, ours)
        self.progress, self.scalars = progress, ours.get("scalars", {})
        trainer.iter = trainer._trainer.iter = progress.iteration
        self._unclaimed = _unwrap(dict(state.get("hooks", {})))
        self._unclaimed |= ours.get("rank_hooks", {}).get(comm.get_rank(), {})
        self.load_hooks()

        lacking, step = [], saved_step_state(state)
        if step.get("grad_scaler") and hasattr(trainer._trainer, "grad_scaler"):
            trainer._trainer.grad_scaler.load_state_dict(step["grad_scaler"])
        if "optimizer" not in step:
            lacking.append("the optimizer state (momentum starts again from zero)")
        self._optimizer.load(step.get("optimizer"), ours.get("optimizer"), trainer.scheduler, steps)
        if ours:
            trainer.seed, self.loss_hash = ours["seed"], ours.get("loss_hash", "")
            self._earlier_retries += ours.get("memory_retries", 0)
        else:
            lacking.append("the random state")
        if "data_loader" not in ours or not hasattr(self._loader(), "load_state_dict"):
            lacking.append("the place in the data stream")
            if isinstance(self._loader(), TrainLoader):
                self._loader().seek(steps)
        self._step.on_each_rank(lambda model: self._load_rank(model, ours))
        self.gather()
        if not progress.preference[0]:
            lacking.append("the work of the hooks after the one that saved it")
        if lacking:
            logger.warning(f"The resume is not exact: the checkpoint lacks {', '.join(lacking)}.")

    def _load_rank(self, model: nn.Module, ours: Mapping[str, Any]) -> None:
        rank, states = comm.get_rank(), ours.get("ranks") or [{}]
        load_own_state(model, copy.deepcopy(states[rank % len(states)]))
        if "data_loader" in ours and hasattr(self._loader(), "load_state_dict"):
            self._loader().load_state_dict(
                ours.get("data_loaders", {}).get(rank, ours["data_loader"])
            )
            # The step's iterator was made before the loader's state was restored.
            if not isinstance(self._trainer.data_loader, Iterator):
                restart_loader(self._step)

    def load_hooks(self, *, last_chance: bool = False) -> None:
        """Give hooks their saved states. Scripts register some only after the resume."""
        for key, hook in hooks_by_key(self._trainer).items():
            if state := self._unclaimed.pop(key, None):
                hook.load_state_dict(state)
        if last_chance and (state := self._unclaimed.pop(AverageWeights.__name__, None)):
            average = AverageWeights(0.0)  # averaging is now off; use the trained weights
            average.trainer = self._trainer
            average.load_state_dict(state)
            average.apply(False)
        if last_chance and (lost := [key for key, state in self._unclaimed.items() if state]):
            logger.warning(
                f"The saved run had the hooks {some(lost)}, and this one does not, so their state "
                "is dropped. If that is a mistake, resume with the saved run's config and hooks."
            )

    def check_classes_of_config(self, saved_text: str) -> None:
        """Check a saved DATASETS.VOC.CLASS_NAMES, as checkpoints of version 1 have no classes."""
        if classes := self._classes["thing"]:
            found = sorted(classes, key=str.casefold)  # what an empty list stands for
            check_class_order(ast.literal_eval(saved_text) or found, classes, "Cannot resume")

    def _compare_with_saved(self, steps: int, ours: Mapping[str, Any]) -> None:
        trainer, count = self._trainer, self._step.rank_count
        if steps > trainer.max_iter:
            raise InputError(
                f"Cannot resume: the saved run has done {steps} iterations, and "
                f"{trainer.recipe.key('max_iter')} is {trainer.max_iter}. Raise it to {steps} or "
                "more, or start over without --resume."
            )
        check_class_order(ours.get("class_names"), self._classes["thing"], "Cannot resume")
        if ours.get("seed", trainer.seed) != trainer.seed:
            logger.info(f"Continuing with the saved run's seed, {ours['seed']}.")
        if ours.get("world_size", count) != count:
            logger.warning(
                f"The run was saved on {ours['world_size']} ranks. Its data continues, but on "
                f"{count} it takes other steps than it would have. With SOLVER.VIRTUAL_RANKS a "
                "run takes the same steps on any number of GPUs."
            )
        saved = ours.get("data", {})
        if changed := [what for what, now in self.data.items() if saved.get(what, now) != now]:
            logger.warning(f"The {' and the '.join(changed)} have changed since the run was saved.")
        self._saved_kernels = ours if steps and "kernels" in ours else None

    def check_kernels(self) -> None:
        """Warn once if other kernels or a lack of GPU memory may change the bits."""
        saved, self._saved_kernels = self._saved_kernels, None
        if saved is not None and saved["kernels"] != kernels_in_use():
            logger.warning(
                f"The saved run's SyncBN layers used the kernels {saved['kernels']!r}, and now use "
                f"{kernels_in_use()!r}, which round differently. MODEL.SYNC_BN.KERNELS pins them."
            )
        is_due = self._trainer.settings.deterministic and (
            saved or self.progress.iteration % 20 == 0
        )
        if is_due and "memory" not in self._warned and _memory_retries() + self._earlier_retries:
            self._warned.add("memory")
            logger.warning(
                "The GPU's memory has been short in this run. cuDNN then takes other algorithms, "
                "so the bits may not repeat. SOLVER.RECOMPUTE frees memory."
            )


def _memory_retries() -> int:
    return torch.cuda.memory_stats().get("num_ooms", 0) if torch.cuda.is_initialized() else 0
