"""What a checkpoint holds of a trainer, and putting it back. The format is in docs/training.md."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from ...compat import get_logger
from ...core.batch_norm.kinds import unwrap
from ...core.errors import InputError
from ...migration.checkpoints import VERSION
from .optimizer import OptimizerState
from .plan import RunProgress
from .rank_parts import HookStates, LoaderPositions, ModelStates
from .setup import KernelChoice, RunSetup

logger = get_logger(__name__)


class RunState:
    """Collects the trainer's state for a checkpoint, and restores it.

    Attributes:
        progress: where the loop stands.
        loss_hash: a running hash of each step's total loss.
    """

    def __init__(self, trainer: Any, data: Mapping[str, str]) -> None:
        step = trainer._step
        self._trainer = trainer
        self.progress = RunProgress()
        self.loss_hash = ""
        self.setup = RunSetup(trainer.recipe, unwrap(step.model), data)
        self.hooks = HookStates(trainer)
        self.kernels = KernelChoice()
        optimizer = OptimizerState(trainer)
        models = ModelStates(step, optimizer)
        # They load in this order. The optimizer needs the scheduler's state, which is a hook's.
        self._parts = [
            self.setup,
            self.kernels,
            self.hooks,
            optimizer,
            models,
            LoaderPositions(step),
        ]

    def update_progress(self, **values: Any) -> None:
        self.progress = replace(self.progress, **values)

    def gather(self) -> None:
        """Collect all ranks' state for `state_dict`. Every rank must call this."""
        for part in self._parts:
            part.gather()

    def state_dict(self) -> dict[str, Any]:
        """One rank may call this alone. The others' shares are those of the last `gather`."""
        progress = asdict(self.progress)
        iteration = progress.pop("iteration")
        del progress["is_final"], progress["work_left"]
        ours = {"version": VERSION, **progress, "loss_hash": self.loss_hash}
        for part in self._parts:
            ours |= part.entries()
        return {
            "iteration": iteration,
            "hooks": {key: state for key, state in self.hooks.states().items() if state},
            "_trainer": {**self._trainer._trainer.state_dict(), "iteration": iteration},
            "d2_syncbn": ours,
        }

    def check(self, state: Mapping[str, Any]) -> None:
        """Refuse a saved state that this run cannot continue, and report what has changed."""
        self.setup.check(state)
        steps = state["iteration"] + 1
        if steps > self._trainer.max_iter:
            raise InputError(
                f"Cannot resume: the saved run has done {steps} iterations, and "
                f"{self._trainer.recipe.key('max_iter')} is {self._trainer.max_iter}. Raise it to "
                f"{steps} or more, or start over without --resume."
            )

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load what `upgrade` gives, after the model's state dict. Every rank must call this."""
        self.progress = RunProgress.of(state)
        self.loss_hash = state["d2_syncbn"].get("loss_hash", "")
        for part in self._parts:
            part.load(state)
        self.gather()
        self._warn_if_inexact(state["d2_syncbn"], state["_trainer"])

    def _warn_if_inexact(self, ours: Mapping[str, Any], step: Mapping[str, Any]) -> None:
        lacks = {
            "the optimizer state (momentum starts again from zero)": "optimizer" not in step,
            "the random state": "seed" not in ours,
            "the position in the data stream": not ours["saved_by"],
            "the work of the hooks after the one that saved it": not self.progress.is_complete,
        }
        lacking = [what for what, is_lacking in lacks.items() if is_lacking]
        if lacking:
            logger.warning(f"The resume is not exact: the checkpoint lacks {', '.join(lacking)}.")
