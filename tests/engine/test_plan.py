"""What is left to do from each place at which a run can be saved."""

import pytest

from d2_syncbn.engine.saving.plan import ResumePlan, RunProgress, Schedule, plan_resume

FINAL, PRECISE = "final checkpoint", "precise_bn"
NOW = {"max_iter": 10, "eval_period": 4, "precise_bn_period": 4, "patience": 2}
PATIENCE = {"iteration": 7, "stopped": "patience", "patience": 2}
REQUEST = {"iteration": 4, "stopped": "request"}

# What was saved, what the config has changed, and the plan.
TABLE = {
    "a new run": ({}, {}, ResumePlan((), 10)),
    "between two iterations": ({"iteration": 3}, {}, ResumePlan((), 10)),
    "finished": ({"iteration": 9, "is_final": True}, {}, ResumePlan((), 10)),
    "finished, then extended": (
        {"iteration": 9, "is_final": True},
        {"max_iter": 12},
        ResumePlan((), 12),
    ),
    "the last periodic checkpoint": ({"iteration": 9}, {}, ResumePlan((FINAL,), 10)),
    "shortened to here": ({"iteration": 4}, {"max_iter": 5}, ResumePlan((PRECISE, FINAL), 5)),
    "shortened to a pass": ({"iteration": 3}, {"max_iter": 4}, ResumePlan((FINAL,), 4)),
    "shortened, without PreciseBN": (
        {"iteration": 4},
        {"max_iter": 5, "precise_bn_period": None},
        ResumePlan((FINAL,), 5),
    ),
    "asked to stop": (REQUEST, {}, ResumePlan((PRECISE, FINAL), 5)),
    "stopped on request": (REQUEST | {"is_final": True}, {}, ResumePlan((), 5)),
    "stopped on request, then extended": (REQUEST, {"max_iter": 11}, ResumePlan((), 11)),
    "out of patience": (PATIENCE, {}, ResumePlan((FINAL,), 8, evaluates_at_end=False)),
    "the same, and a hook moved the buffers": (
        PATIENCE | {"buffers_moved": True},
        {},
        ResumePlan((PRECISE, FINAL), 8),
    ),
    "the same, then extended": (PATIENCE, {"max_iter": 20}, ResumePlan((FINAL,), 8, False)),
    "more patience": (PATIENCE, {"patience": 3}, ResumePlan((), 10)),
    "no limit to the patience": (PATIENCE, {"patience": 0}, ResumePlan((), 10)),
    "version 1, before a pass": (
        {"iteration": 3, "work_left": (PRECISE, "checkpoint", "evaluation")},
        {},
        ResumePlan((PRECISE, "checkpoint", "evaluation"), 10),
    ),
    "version 1, in an evaluation": (
        {"iteration": 3, "work_left": ("evaluation",)},
        {},
        ResumePlan(("evaluation",), 10),
    ),
}


@pytest.mark.parametrize("saved, changed, plan", TABLE.values(), ids=TABLE)
def test_the_work_that_is_left(saved, changed, plan):
    assert plan_resume(RunProgress(max_iter=10, **saved), Schedule(**NOW | changed)) == plan
