"""When a run writes checkpoints, and when it stops early.

A checkpoint is first written when its hook runs, as in detectron2, with the model of that moment.
When all hooks of the iteration have run, it is written again with the same ``model`` and every
rank's state. Only then can a run resume from it, so no hook ever has to run twice.
"""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...compat import get_logger
from ...core.comm.collectives import broadcast_object, checked_barrier, failing_together
from ...core.errors import InputError, describe
from ...launcher.failure import Preempted, StopRequest
from ...migration.checkpoints import upgrade
from ...recipe.settings import Settings
from ...trust.pickles import load_torch
from .checkpoint import PendingCheckpoint, SafeCheckpointer
from .packing import unpack
from .rank_state import digest
from .search import archive_error
from .state import RunState

logger = get_logger(__name__)

UNFINISHED = "model_unfinished"


class NextIteration(NamedTuple):
    """Whether any rank's hooks will run a long pass or save after the next step."""

    long_pass: bool = False  # PreciseBN or an evaluation
    checkpoint: bool = False


class _Checkpoint(NamedTuple):
    iteration: int = -1
    name: str = ""


def read_checkpoint(path: str, *, trust: bool) -> dict[str, Any]:
    """A run's checkpoint, whose trainer's state is upgraded and whose model is the trainer's."""
    damage = archive_error(path)
    if damage is not None:
        raise InputError(f"Cannot resume from {path} ({damage}). Give an intact checkpoint.")
    try:
        checkpoint = load_torch(path, trust=trust)
        state = unpack(checkpoint.get("trainer"), path, trust=trust)
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"Cannot resume: {path} is intact but cannot be loaded ({describe(error)}). Resume "
            "with the code that saved it."
        ) from error
    if state is None:
        raise InputError(
            f"{path} holds no training state. To start from its weights, give it as MODEL.WEIGHTS "
            "and leave out --resume."
        )
    checkpoint["trainer"] = upgrade(state)
    checkpoint["model"].update(checkpoint["trainer"]["d2_syncbn"].get("later_changes", {}))
    return checkpoint


class CheckpointScheduler:
    """Writes checkpoints at safe moments. Every rank must call each method but `stop_early`."""

    def __init__(self, checkpointer: SafeCheckpointer, state: RunState, settings: Settings) -> None:
        self._checkpointer = checkpointer
        self._state = state
        self._settings = settings
        self._final = f"{settings.checkpoint_prefix}_final"
        self._saved = _Checkpoint()  # the last one that is complete
        self._early_stop = ""
        self._upcoming = NextIteration()
        self._scored_buffers: object = None
        self.signals = StopRequest()

    def set_resumed_checkpoint(self, path: str) -> None:
        """Treat the resumed file as the last checkpoint, if it is in this run's folder."""
        folder, name = os.path.split(path)
        is_own = os.path.realpath(folder) == os.path.realpath(self._checkpointer.save_dir)
        if is_own and self._state.progress.is_complete:
            self._saved = _Checkpoint(self._state.progress.iteration, name.removesuffix(".pth"))
        self._state.update_progress(is_final=self._saved.name == self._final)

    def save_resume_point(self) -> None:
        """Point last_checkpoint at the resumed iteration, and save that first if it has no file."""
        if self._saved.iteration != self._state.progress.iteration:
            self._state.update_progress(phase="between")
            self.save(UNFINISHED)
            return
        with failing_together():
            if self._checkpointer.save_to_disk and self._checkpointer.save_dir:
                self._checkpointer.tag_last_checkpoint(f"{self._saved.name}.pth")

    def save(self, name: str, *, resume_from: bool = True, replaces: Sequence[str] = ()) -> None:
        """Write a checkpoint, and wait until it is on disk. See `PendingCheckpoint`."""
        state = self._state
        checkpointer = self._checkpointer
        is_last_write = state.progress.phase in ("between", "ended")
        checked_barrier()  # so that nothing is written if a rank has just failed
        with checkpointer.while_writing():
            if is_last_write:
                state.gather()
            with failing_together():
                file = checkpointer.write(name, {"iteration": state.progress.iteration})
                if file is not None:
                    file.resume_from = resume_from
                    file.replaces = replaces
                    if resume_from:
                        checkpointer.tag_last_checkpoint(f"{name}.pth")
        state.update_progress(is_final=state.progress.is_final or name == self._final)
        if is_last_write:
            checkpointer.written.pop(name, None)
            self._mark_complete(file or PendingCheckpoint(name, {}, {}, resume_from))

    def _mark_complete(self, file: PendingCheckpoint) -> None:
        """Record the file as the last complete checkpoint, and delete those that it replaces."""
        if file.resume_from and self._state.progress.is_complete:
            self._saved = _Checkpoint(self._state.progress.iteration, file.name)
            for name in {*file.replaces, UNFINISHED} - {file.name}:
                self._checkpointer.remove(name)

    def before_iteration(self, *, is_last: bool) -> None:
        """Save now if a crash in this iteration would lose more than one checkpoint period."""
        self._checkpointer.written.clear()  # what was saved outside an iteration is complete
        has_nothing_before = self._upcoming.checkpoint and not self._saved.name
        would_be_overwritten = is_last and self._saved.name == self._final
        if would_be_overwritten:
            self.save(UNFINISHED)
        elif self._upcoming.long_pass or has_nothing_before:
            self.save_unfinished()
        self._state.update_progress(phase="step", buffers_moved=False, is_final=False)

    def save_unfinished(self) -> None:
        """Save model_unfinished.pth, unless this iteration has a checkpoint already."""
        if self._saved.iteration != self._state.progress.iteration:
            self.save(UNFINISHED)

    def _buffers(self) -> object:
        return digest(list(self._checkpointer.model.buffers()))

    def record_buffers_at_save(self) -> None:
        """Hash the buffers when the checkpoint hook runs, to notice a later hook's change."""
        self._scored_buffers = self._buffers()

    def stop_early(self, reason: str) -> None:
        """Ask all ranks to stop at the end of this iteration."""
        self._early_stop = self._early_stop or reason

    def end_iteration(self, upcoming: NextIteration, max_iter: int) -> None:
        """Agree on whether to stop, and complete the files that this iteration has written."""
        state = self._state
        self.signals.set_all_saved(False)
        files = self._checkpointer.written
        self._checkpointer.written = {}
        scored = self._scored_buffers
        flags = self._any_rank_flags(
            signal=self.signals.requested,
            patience=self._early_stop == "patience",
            request=self._early_stop == "request",
            files=bool(files),
            buffers_moved=scored is not None and scored != self._buffers(),
            **upcoming._asdict(),
        )
        self._scored_buffers = None
        self._early_stop = ""
        self._upcoming = NextIteration("long_pass" in flags, "checkpoint" in flags)
        state.update_progress(phase="between", buffers_moved="buffers_moved" in flags)
        steps = state.progress.iteration + 1
        reasons = [reason for reason in ("request", "patience") if reason in flags]
        if reasons and steps < (state.progress.max_iter or 0):
            state.update_progress(stopped=reasons[0])
        if "files" in flags:
            self._complete(files)
        if "signal" in flags and steps < max_iter:
            if self._saved.iteration != steps - 1:
                self.save(f"{self._settings.checkpoint_prefix}_{steps - 1:07d}")
            raise Preempted(
                f"Stopped by a signal, and saved {self._saved.name}.pth. Continue with --resume."
            )

    def _any_rank_flags(self, **flags: bool) -> set[str]:
        """Exchange the flags in one collective, and return the names of those set on any rank."""
        masks = {name: 1 << number for number, name in enumerate(flags)}
        own = sum(masks[name] for name, is_set in flags.items() if is_set)
        of_ranks = checked_barrier("the end of an iteration's hooks", flag=own)
        return {name for name, mask in masks.items() if any(bits & mask for bits in of_ranks)}

    def _complete(self, files: dict[str, PendingCheckpoint]) -> None:
        """Write the iteration's checkpoints again, now with every rank's final state."""
        checkpointer = self._checkpointer
        kept = [(name, f.resume_from) for name, f in files.items() if checkpointer.exists(name)]
        with checkpointer.while_writing():
            self._state.gather()
            for name, resume_from in broadcast_object(kept):
                file = files.get(name) or PendingCheckpoint(name, {}, {}, resume_from)
                with failing_together():
                    checkpointer.write(name, file.extras, file.model)
                self._mark_complete(file)
