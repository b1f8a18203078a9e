"""When a run is saved and stopped.

A checkpoint is written at its hook's place, as in detectron2, and holds the model of that moment.
When all hooks of the iteration have run, it is written again with the same ``model`` and the
trainer's complete state. An iteration that ends in PreciseBN or an evaluation is preceded by a
checkpoint, so a run that is stopped in such a long pass repeats one step.
"""

from collections.abc import Sequence
from typing import Any

import torch
from detectron2.engine import HookBase

from ...compat import get_logger, registered_hooks
from ...core.batch_norm.kinds import unwrap
from ...core.comm.collectives import broadcast_object, failing_together, meet
from ...core.errors import InputError, describe, some
from ...core.precise_bn.audit import differing_parameters
from ...launcher.failure import Preempted, StopRequest
from ..hooks.schedule import long_pass_is_due
from .checkpoint import SafeCheckpointer, Written
from .rank_state import digest
from .state import RunState, hooks_by_key, our_entry
from .weights import load_saved_model

logger = get_logger(__name__)

_UNFINISHED = "model_unfinished"
# What the ranks tell each other at the end of an iteration, one bit each.
_FLAGS = ("signal", "patience", "request", "files", "buffers_moved", "long_pass_next")


class Saver:
    """Every rank must call each of its methods, apart from `stop_early`."""

    def __init__(self, trainer: Any, state: RunState) -> None:
        self._trainer, self._state, self.signals = trainer, state, StopRequest()
        self._saved: tuple[int, str] = (-1, "")  # the last complete checkpoint's iteration and name
        self._early_stop, self._long_pass_next = "", False
        self._scored_buffers: object = None

    @property
    def _checkpointer(self) -> SafeCheckpointer:
        return self._trainer.checkpointer

    def resume(self, path: str) -> None:
        """Load a run's own checkpoint. It is unpickled in full, as hooks may save any object."""
        with failing_together():
            local_path = self._checkpointer.path_manager.get_local_path(path)
            try:
                checkpoint = torch.load(local_path, map_location="cpu", weights_only=False)
            except Exception as error:
                raise InputError(
                    f"Cannot resume: {path} is intact but cannot be loaded ({describe(error)}). "
                    "Resume with the code that saved it."
                ) from error
            if "trainer" not in checkpoint:
                raise InputError(
                    f"{path} holds no training state. To start from its weights, give it as "
                    "MODEL.WEIGHTS and leave out --resume."
                )
            checkpoint["model"].update(our_entry(checkpoint).get("later_changes", {}))
            load_saved_model(self._checkpointer.model, checkpoint, path)
        for key, part in self._checkpointer.checkpointables.items():
            if key in checkpoint:
                part.load_state_dict(checkpoint[key])
        self._state.note(is_final=path.endswith("_final.pth"))
        self._saved = self._state.progress.iteration, path.rpartition("/")[2].removesuffix(".pth")
        logger.info(f"Resuming from {path}.")

    def save(
        self,
        name: str,
        hook: HookBase | None = None,
        *,
        resume_from: bool = True,
        replaces: Sequence[str] = (),
    ) -> None:
        """Write a checkpoint, and return when it is on disk.

        Args:
            hook: the one that saves, if a resume may go on with the hooks after it.
            resume_from, replaces: see `Written`.
        """
        trainer, state, checkpointer = self._trainer, self._state, self._checkpointer
        if trainer.settings.virtual_ranks and (names := differing_parameters(trainer.model)):
            raise InputError(
                f"The processes have different values of {some(names, 3)}, so the result would "
                "depend on their number. A hook must change the weights alike in all processes."
            )
        if hook is not None and state.progress.phase == "hooks":
            later = registered_hooks(trainer)[registered_hooks(trainer).index(hook) :]
            keys = [key for key, other in hooks_by_key(trainer).items() if other in later[1:]]
            state.note(hooks_left=keys)
        with checkpointer.while_writing():
            state.gather()
            with failing_together():
                if file := checkpointer.write(name, {"iteration": state.progress.iteration}):
                    file.resume_from, file.replaces = resume_from, replaces
                    if resume_from:
                        checkpointer.tag_last_checkpoint(f"{name}.pth")
        state.note(hooks_left=None, is_final=state.progress.is_final or name.endswith("_final"))
        if state.progress.phase in ("between", "ended"):
            checkpointer.written.pop(name, None)
            self._count_as_saved(file or Written(name, {}, {}, resume_from))

    def _count_as_saved(self, file: Written) -> None:
        if file.resume_from and self._state.progress.phase == "between":
            self._saved = self._state.progress.iteration, file.name
            for name in {*file.replaces, _UNFINISHED} - {file.name}:
                self._checkpointer.remove(name)

    def before_iteration(self) -> None:
        self._checkpointer.written.clear()  # what was saved outside an iteration is complete
        if self._long_pass_next:  # on any rank, since a hook may be registered on one alone
            self.save_unfinished()
        self._state.note(phase="step", buffers_moved=False, is_final=False)

    def save_unfinished(self) -> None:
        if self._saved[0] != self._state.progress.iteration:
            self.save(_UNFINISHED)

    def note_scored_buffers(self) -> None:
        """Remember the buffers at the checkpointer's place, to notice a later hook's change."""
        if long_pass_is_due(self._trainer):
            self._scored_buffers = digest(list(unwrap(self._trainer.model).buffers()))

    def stop_early(self, reason: str) -> None:
        self._early_stop = self._early_stop or reason

    def end_iteration(self) -> None:
        """Agree on whether to stop, and complete the files that this iteration has written."""
        trainer, state, checkpointer = self._trainer, self._state, self._checkpointer
        self.signals.set_all_saved(False)
        scored, self._scored_buffers = self._scored_buffers, None
        files, checkpointer.written = checkpointer.written, {}
        mine = {
            "signal": self.signals.requested,
            self._early_stop: True,
            "files": bool(files),
            "long_pass_next": long_pass_is_due(trainer, ahead=1),
            "buffers_moved": scored and scored != digest(list(unwrap(trainer.model).buffers())),
        }
        bits = sum(bool(mine.get(name)) << bit for bit, name in enumerate(_FLAGS))
        ranks = meet("the end of an iteration's hooks", flag=bits)
        told = {name for bit, name in enumerate(_FLAGS) if any(flag >> bit & 1 for flag in ranks)}
        state.note(phase="between", hooks_left=None, pending=None)
        state.note(buffers_moved=state.progress.buffers_moved or "buffers_moved" in told)
        self._long_pass_next = "long_pass_next" in told
        steps, self._early_stop = state.progress.iteration + 1, ""
        if steps < state.progress.max_iter and (reasons := told & {"patience", "request"}):  # type: ignore[operator]
            state.note(stopped=max(reasons))
        if "files" in told:
            self._complete(files)
        if "signal" in told and steps < trainer.max_iter:
            if self._saved[0] != steps - 1:
                self.save(f"{trainer.settings.checkpoint_prefix}_{steps - 1:07d}")
            raise Preempted(
                f"Stopped by a signal, and saved {self._saved[1]}.pth. Continue with --resume."
            )

    def _complete(self, files: dict[str, Written]) -> None:
        checkpointer = self._checkpointer
        kept = [(name, f.resume_from) for name, f in files.items() if checkpointer.exists(name)]
        with checkpointer.while_writing():
            self._state.gather()
            for name, resume_from in broadcast_object(kept):
                file = files.get(name) or Written(name, {}, {}, resume_from)
                with failing_together():
                    checkpointer.write(name, file.extras, file.model)
                self._count_as_saved(file)
