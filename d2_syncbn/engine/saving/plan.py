"""How far a saved run had got, and what a resume must still do."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal

from ..hooks.schedule import is_due

# "between" two iterations, the state is complete. In "step" and "hooks" an iteration is under way,
# and once training has "ended" a script may have put other weights into the model.
Phase = Literal["between", "step", "hooks", "ended"]
Work = Literal["precise_bn", "checkpoint", "evaluation", "final checkpoint"]


@dataclass(frozen=True)
class RunProgress:
    """How far a run had got when a checkpoint was written.

    Attributes:
        iteration: the last one whose step has run.
        phase: where in that iteration the loop was.
        max_iter, patience: as the run was configured.
        stopped: "patience" or "request" if the run has stopped early.
        buffers_moved: whether a hook after the checkpointer changed the model's buffers.
        is_final: whether the final checkpoint of this iteration is on disk.
        work_left: what an upgraded checkpoint has left undone of its iteration.
    """

    iteration: int = -1
    phase: Phase = "between"
    max_iter: int | None = None
    patience: int = 0
    stopped: str = ""
    buffers_moved: bool = False
    is_final: bool = False
    work_left: tuple[Work, ...] = ()

    @classmethod
    def of(cls, state: Mapping[str, Any]) -> "RunProgress":
        """The progress in a trainer's state that has been through `upgrade`."""
        ours = state["d2_syncbn"]
        known = {field.name: ours[field.name] for field in fields(cls) if field.name in ours}
        return cls(**known | {"iteration": state["iteration"]})

    @property
    def is_complete(self) -> bool:
        return self.phase == "between"


@dataclass(frozen=True)
class Schedule:
    """The length and the periods in the config of the run that resumes."""

    max_iter: int
    eval_period: int = 0
    precise_bn_period: int | None = None  # None without PreciseBN
    patience: int = 0


@dataclass(frozen=True)
class ResumePlan:
    """Do ``work`` for the saved iteration, train until ``end``, and then perhaps evaluate."""

    work: tuple[Work, ...]
    end: int
    evaluates_at_end: bool = True


def plan_resume(saved: RunProgress, now: Schedule) -> ResumePlan:
    """Decide what a resumed or stopped run still has to do, and at which iteration it ends."""
    done = saved.iteration + 1
    work = list(saved.work_left)
    if saved.stopped == "patience":
        stays_stopped = 0 < now.patience <= saved.patience
    else:
        stays_stopped = bool(saved.stopped) and now.max_iter <= (saved.max_iter or 0)
    end = done if stays_stopped else now.max_iter
    if done == end and not saved.is_final and "checkpoint" not in work:
        period = now.precise_bn_period
        has_run = is_due(saved.iteration, period or 0, saved.max_iter or done)
        if period is not None and (saved.buffers_moved or not has_run):
            work.append("precise_bn")
        work.append("final checkpoint")
    is_scored = (
        stays_stopped and is_due(saved.iteration, now.eval_period) and not saved.buffers_moved
    )
    return ResumePlan(tuple(work), end, evaluates_at_end=not is_scored)
