"""d2-syncbn compare."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import torch

from ..compat import numpy_allowed_in_checkpoints
from ..core.errors import InputError, some
from ..engine.saving.checkpoint import last_checkpoint_in, progress_of
from ..engine.saving.folder import STEPS, differences, read_record, read_rows
from ..engine.saving.rank_state import digest


def run(args: argparse.Namespace) -> int:
    folders = [Path(name) for name in args.runs]
    if missing := [folder for folder in folders if not folder.is_dir()]:
        raise InputError(f"There is no folder {missing[0]}. Give the OUTPUT_DIR of a training run.")
    faults, agreements = compare_runs(folders)
    records = [read_record(folder) for folder in folders]
    for part in ("config", "data", "software"):
        lines = differences(records[0], records[1], part)
        if lines:
            print("\n  ".join([f"The {part} differs:", *lines]))
    print("\n".join([*agreements, *faults]))
    print("The runs differ." if faults else "The runs computed the same bits.")
    return int(bool(faults))


def compare_runs(folders: Sequence[Path]) -> tuple[list[str], list[str]]:
    """Sentences on what differs between two runs' steps and checkpoints, and on what does not."""
    saved = _common_checkpoints(folders)
    found = _compare_steps(folders) + ([_compare_weights(folders, saved[-1])] if saved else [])
    if not found:
        raise InputError(
            f"{folders[0]} and {folders[1]} have no {STEPS} and no checkpoint in common. Give the "
            "OUTPUT_DIRs of two training runs."
        )
    newest = {last_checkpoint_in(folder) for folder in folders} - {"", *saved}
    if newest and all(same for same, _ in found):
        raise InputError(
            f"The weights cannot be compared: {max(newest)} is missing or unreadable in one of the "
            "runs, or is of another iteration. Restore it, or finish that run with --resume."
        )
    return [text for same, text in found if not same], [text for same, text in found if same]


def _compare_steps(folders: Sequence[Path]) -> list[tuple[bool, str]]:
    a, b = ({row["iteration"]: row for row in read_rows(folder / STEPS)} for folder in folders)
    if not (a and b):
        return []
    for step in sorted(a.keys() & b.keys()):
        if a[step]["hash"] != b[step]["hash"]:  # each covers all steps up to its own
            losses = a[step]["total_loss"], b[step]["total_loss"]
            if losses[0] == losses[1]:
                return [(False, f"They differ before iteration {step}, the first that both have.")]
            return [(False, f"They first differ at iteration {step}, with the losses {losses}.")]
    if (end := min(max(a), max(b)) + 1) <= max(*a, *b):
        return [(False, f"Only {folders[max(b) > max(a)]} has iteration {end}.")]
    return [(True, f"The losses of all {end} steps are the same.")]


def _common_checkpoints(folders: Sequence[Path]) -> list[str]:
    """The files that both runs saved at the same iteration, with the newest last."""
    common = []
    for name in {path.name for path in folders[0].glob("*.pth")} - {"model_best.pth"}:
        a, b = (progress_of(folder / name, trusted=False) for folder in folders)
        if a and b and a.iteration == b.iteration:
            common.append((a.iteration, name))
    return [name for _, name in sorted(common)]


def _compare_weights(folders: Sequence[Path], name: str) -> tuple[bool, str]:
    with numpy_allowed_in_checkpoints():
        first, second = (torch.load(f / name, "cpu", weights_only=True)["model"] for f in folders)
    keys = list(first | second)
    if differing := [key for key in keys if digest(first.get(key)) != digest(second.get(key))]:
        count = f"{len(differing)} of {len(keys)}"
        return False, f"In {name}, {count} tensors differ: {some(differing)}."
    return True, f"In {name}, all {len(keys)} tensors are the same."
