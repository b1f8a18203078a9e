"""Turning the trainer's state of any released format, or of detectron2's, into today's."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from ..core.errors import InputError, check_version

VERSION = 5

# The work that a checkpoint of version 1 left undone.
_PENDING = {
    "long_pass": ("precise_bn", "checkpoint", "evaluation"),
    "evaluation": ("evaluation",),
}


def upgrade(state: Mapping[str, Any]) -> dict[str, Any]:
    """A checkpoint's "trainer" entry in today's format. ``state`` itself is not changed.

    Our part of it then has "version", "phase" and "saved_by", which is 0 for detectron2's trainer.
    """
    ours = dict(state.get("d2_syncbn", {}))
    version = ours.get("version", 0)
    if ours and version not in (1, 2, 3, 4):
        check_version(ours, VERSION, "the trainer")
    hooks = dict(state.get("hooks", {}))
    iteration = state["iteration"]
    if version <= 1:
        steps_taken = hooks.get("LRScheduler", {}).get("last_epoch")
        if steps_taken == iteration:  # a file from after_train counts one step too many
            iteration -= 1
        ours["phase"] = "between"
    if version == 1:
        normalizers = ours["loss_normalizers"]
        ours["ranks"] = [{"loss_normalizer": value} if value else {} for value in normalizers]
        ours["work_left"] = _PENDING.get(ours["pending"], ())
    if version == 2:
        ours["phase"] = "hooks" if ours["mid_step"] else "between"
    if version <= 3:
        if hooks.get("KeepBest"):
            # These versions took a metric for a loss by that word, which a class's name may hold.
            name = re.sub(r"\b(AP|IoU|BoundaryIoU|ACC)\w*-.*", "", hooks["KeepBest"]["metric"])
            mode = "min" if "loss" in name.rpartition("/")[2] else "max"
            hooks["KeepBest"] = {**hooks["KeepBest"], "mode": mode}
        if ours.get("data_loader") == {"version": 1}:  # detectron2's samplers saved no position
            ours["data_loader"] = {"version": 1, "batches": iteration + 1}
    ours["holdout_by_name"] = holds_out_by_name(ours)
    # detectron2's lazy script keeps the optimizer at the top, and 0.6's DefaultTrainer drops it.
    step = state.get("_trainer", state)
    ours |= {"version": VERSION, "saved_by": ours.get("saved_by", version)}
    return {"iteration": iteration, "hooks": hooks, "_trainer": step, "d2_syncbn": ours}


def holds_out_by_name(ours: Mapping[str, Any]) -> bool:
    """Whether the run began before format version 5, whose HOLDOUT keeps copies together."""
    return ours.get("holdout_by_name", "version" in ours)


def saved_setup(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """The part of a checkpoint that says how the run was set up, or nothing if it has none."""
    return dict(checkpoint.get("trainer", {}).get("d2_syncbn", {}))


def is_first_write(state: Mapping[str, Any]) -> bool:
    """Whether the upgraded state's file was to be written again. Versions 1 to 3 wrote it once."""
    ours = state["d2_syncbn"]
    return ours["phase"] == "hooks" and ours["saved_by"] >= 4


def describe_optimizer(
    saved: Mapping[str, Any], groups: Sequence[Mapping[str, Any]], names: list[str]
) -> dict[str, Any]:
    """Match an optimizer of version 1 or of detectron2's, which has no names, by position."""
    sizes = [len(group["params"]) for group in groups]
    saved_sizes = [len(group["params"]) for group in saved["param_groups"]]
    if sizes != saved_sizes:
        raise InputError(
            f"Cannot resume: the saved optimizer has parameter groups of the sizes {saved_sizes}, "
            f"and the config gives {sizes}. Restore the saved run's options for biases, norms and "
            "frozen layers."
        )
    return {"parameters": names, "options": saved["param_groups"]}


def count_of_updates(average: Mapping[str, Any], iteration: int) -> int:
    """`AverageWeights` saves it from version 4 on. A stock trainer does not call `upgrade`."""
    return average.get("updates", iteration + 1)
