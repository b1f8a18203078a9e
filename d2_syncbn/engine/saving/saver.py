"""When a run is saved and stopped.

A checkpoint is first written at its hook's place, as in detectron2, with the model of that moment.
When all hooks of the iteration have run, it is written again with the same ``model`` and every
rank's state. Only then can a run resume from it, so no hook ever has to run twice.
"""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...compat import get_logger
from ...core.comm.collectives import broadcast_object, failing_together, meet
from ...core.errors import InputError, describe
from ...launcher.failure import Preempted, StopRequest
from ...recipe.settings import Settings
from ...trust.pickles import load_torch
from .checkpoint import SafeCheckpointer, Written
from .packing import unpack
from .rank_state import digest
from .search import damage_of
from .state import RunState
from .upgrade import upgrade

logger = get_logger(__name__)

UNFINISHED = "model_unfinished"


class Upcoming(NamedTuple):
    """What follows the next iteration's step, on any rank."""

    long_pass: bool = False  # PreciseBN or an evaluation
    checkpoint: bool = False


class _Checkpoint(NamedTuple):
    iteration: int = -1
    name: str = ""


def read_checkpoint(path: str, *, trust: bool) -> dict[str, Any]:
    """A run's checkpoint, whose trainer's state is upgraded and whose model is the trainer's."""
    damage = damage_of(path)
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


class Saver:
    """Every rank must call each of its methods, apart from `stop_early`."""

    def __init__(self, checkpointer: SafeCheckpointer, state: RunState, settings: Settings) -> None:
        self._checkpointer = checkpointer
        self._state = state
        self._settings = settings
        self._final = f"{settings.checkpoint_prefix}_final"
        self._saved = _Checkpoint()  # the last one that is complete
        self._early_stop = ""
        self._upcoming = Upcoming()
        self._scored_buffers: object = None
        self.signals = StopRequest()

    def note_resumed(self, path: str) -> None:
        """Take the file that the run has resumed from as its last checkpoint, if it is its own."""
        folder, name = os.path.split(path)
        is_own = os.path.realpath(folder) == os.path.realpath(self._checkpointer.save_dir)
        if is_own and self._state.progress.is_complete:
            self._saved = _Checkpoint(self._state.progress.iteration, name.removesuffix(".pth"))
        self._state.note(is_final=self._saved.name == self._final)

    def anchor(self) -> None:
        """Make sure that a resumed run which is killed now would resume from the same place."""
        if self._saved.iteration != self._state.progress.iteration:
            self._state.note(phase="between")
            self.save(UNFINISHED)
            return
        with failing_together():
            if self._checkpointer.save_to_disk and self._checkpointer.save_dir:
                self._checkpointer.tag_last_checkpoint(f"{self._saved.name}.pth")

    def save(self, name: str, *, resume_from: bool = True, replaces: Sequence[str] = ()) -> None:
        """Write a checkpoint, and return when it is on disk. `Written` explains the options."""
        state = self._state
        checkpointer = self._checkpointer
        is_last_write = state.progress.phase in ("between", "ended")
        meet()  # rank 0 must not write what a rank that has just failed has had a part in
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
        state.note(is_final=state.progress.is_final or name == self._final)
        if is_last_write:
            checkpointer.written.pop(name, None)
            self._count_as_saved(file or Written(name, {}, {}, resume_from))

    def _count_as_saved(self, file: Written) -> None:
        if file.resume_from and self._state.progress.is_complete:
            self._saved = _Checkpoint(self._state.progress.iteration, file.name)
            for name in {*file.replaces, UNFINISHED} - {file.name}:
                self._checkpointer.remove(name)

    def before_iteration(self, *, is_last: bool) -> None:
        """Save the run if a death in this iteration would otherwise cost it more than a period."""
        self._checkpointer.written.clear()  # what was saved outside an iteration is complete
        has_nothing_before = self._upcoming.checkpoint and not self._saved.name
        would_be_overwritten = is_last and self._saved.name == self._final
        if would_be_overwritten:
            self.save(UNFINISHED)
        elif self._upcoming.long_pass or has_nothing_before:
            self.save_unfinished()
        self._state.note(phase="step", buffers_moved=False, is_final=False)

    def save_unfinished(self) -> None:
        if self._saved.iteration != self._state.progress.iteration:
            self.save(UNFINISHED)

    def _buffers(self) -> object:
        return digest(list(self._checkpointer.model.buffers()))

    def note_scored_buffers(self) -> None:
        """Remember the buffers at the checkpointer's place, to notice a later hook's change."""
        self._scored_buffers = self._buffers()

    def stop_early(self, reason: str) -> None:
        self._early_stop = self._early_stop or reason

    def end_iteration(self, upcoming: Upcoming, max_iter: int) -> None:
        """Agree on whether to stop, and complete the files that this iteration has written."""
        state = self._state
        self.signals.set_all_saved(False)
        files = self._checkpointer.written
        self._checkpointer.written = {}
        scored = self._scored_buffers
        told = self._tell_each_other(
            signal=self.signals.requested,
            patience=self._early_stop == "patience",
            request=self._early_stop == "request",
            files=bool(files),
            buffers_moved=scored is not None and scored != self._buffers(),
            **upcoming._asdict(),
        )
        self._scored_buffers = None
        self._early_stop = ""
        self._upcoming = Upcoming("long_pass" in told, "checkpoint" in told)
        state.note(phase="between", buffers_moved="buffers_moved" in told)
        steps = state.progress.iteration + 1
        reasons = [reason for reason in ("request", "patience") if reason in told]
        if reasons and steps < (state.progress.max_iter or 0):
            state.note(stopped=reasons[0])
        if "files" in told:
            self._complete(files)
        if "signal" in told and steps < max_iter:
            if self._saved.iteration != steps - 1:
                self.save(f"{self._settings.checkpoint_prefix}_{steps - 1:07d}")
            raise Preempted(
                f"Stopped by a signal, and saved {self._saved.name}.pth. Continue with --resume."
            )

    def _tell_each_other(self, **flags: bool) -> set[str]:
        """The flags that are set on any rank. They travel as one bit each."""
        masks = {name: 1 << number for number, name in enumerate(flags)}
        own = sum(masks[name] for name, is_set in flags.items() if is_set)
        of_ranks = meet("the end of an iteration's hooks", flag=own)
        return {name for name, mask in masks.items() if any(bits & mask for bits in of_ranks)}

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
