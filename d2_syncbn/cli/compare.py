"""d2-syncbn compare."""

import argparse
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..core.errors import InputError, format_list
from ..engine.saving.folder import STEPS, differences, read_record, read_rows
from ..engine.saving.rank_state import digest
from ..engine.saving.scheduler import read_checkpoint
from ..engine.saving.search import archive_error, read_last_checkpoint_name, read_progress

Finding = tuple[bool, str]  # whether the runs agree, and a sentence that says in what


def run(args: argparse.Namespace) -> int:
    folders = [Path(name) for name in args.runs]
    for folder in folders:
        if not folder.is_dir():
            raise InputError(f"There is no folder {folder}. Give the OUTPUT_DIR of a training run.")
    records = [read_record(folder, trust=args.trust) for folder in folders]
    faults, agreements = compare_runs(folders, trust=args.trust)
    for part in ("config", "data", "software"):
        lines = differences(records[0], records[1], part)
        if lines:
            print("\n  ".join([f"The {part} differs:", *lines]))
    print("\n".join([*agreements, *faults]))
    print("The runs differ." if faults else "The runs computed the same bits.")
    return int(bool(faults))


def compare_runs(folders: Sequence[Path], *, trust: bool) -> tuple[list[str], list[str]]:
    """Sentences on what differs between two runs' steps and checkpoints, and on what does not.

    Raises:
        InputError: nothing is known to differ, and the runs' last weights cannot be compared.
    """
    saved = [_intact_checkpoints(folder) for folder in folders]
    found = _compare_steps(folders)
    common = saved[0].keys() & saved[1].keys()
    if common:
        found += _compare_checkpoints([own[max(common)] for own in saved], trust)
    if all(same for same, _ in found):
        _check_ends(folders, saved)
        ends = [max(own) for own in saved]
        if ends[0] != ends[1]:
            longer = folders[ends.index(max(ends))]
            found.append((False, f"Only {longer} has iteration {min(ends) + 1}."))
    faults = [text for same, text in found if not same]
    agreements = [text for same, text in found if same]
    return faults, agreements


def _intact_checkpoints(folder: Path) -> dict[int, Path]:
    """By iteration. Of two files with one iteration, it is the one that last_checkpoint names."""
    named = read_last_checkpoint_name(folder)
    found = {}
    for path in sorted(folder.glob("*.pth"), key=lambda path: (path.name == named, path.name)):
        progress = read_progress(path)
        if progress is None or path.name.startswith("model_best"):
            continue
        if archive_error(path) is None:
            found[progress.iteration] = path
    return found


def _check_ends(folders: Sequence[Path], saved: Sequence[Mapping[int, Path]]) -> None:
    for folder, own in zip(folders, saved):
        named = read_last_checkpoint_name(folder)
        steps = [row["iteration"] for row in read_rows(folder / STEPS)]
        if (
            named
            and archive_error(folder / named) is None
            and read_progress(folder / named) is None
        ):
            cause = (
                f"{named} in {folder} is another trainer's, and lacks the state that is compared. "
                "Give two runs of ours, or compare fingerprints under `d2-syncbn run`"
            )
        elif named and folder / named not in own.values():
            cause = f"{named} is missing or unreadable in {folder}. Restore it"
        elif not own:
            cause = f"{folder} has no checkpoint. Give the OUTPUT_DIRs of two training runs"
        elif max(steps, default=0) > max(own):
            cause = f"{folder} has gone on since its last checkpoint. Finish it with --resume"
        else:
            continue
        raise InputError(f"The weights cannot be compared: {cause}.")


def _steps_by_iteration(folder: Path) -> dict[int, dict[str, Any]]:
    return {row["iteration"]: row for row in read_rows(folder / STEPS)}


def _compare_steps(folders: Sequence[Path]) -> list[Finding]:
    """Only the steps that both logs have. A kill may have torn a log's last line."""
    a = _steps_by_iteration(folders[0])
    b = _steps_by_iteration(folders[1])
    common = sorted(a.keys() & b.keys())
    for step in common:
        if a[step]["hash"] != b[step]["hash"]:  # each covers all steps up to its own
            losses = a[step]["total_loss"], b[step]["total_loss"]
            if losses[0] == losses[1]:
                return [(False, f"They differ before iteration {step}, the first that both have.")]
            return [(False, f"They first differ at iteration {step}, with the losses {losses}.")]
    return [(True, f"The losses of all {common[-1] + 1} steps are the same.")] if common else []


def _optimizer_state(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """Each value by its parameter's name, which does not depend on how the groups are formed."""
    state = checkpoint["trainer"]
    optimizer = state["_trainer"].get("optimizer", {})
    names = state["d2_syncbn"].get("optimizer", {}).get("parameters")
    values = {"the gradient scaler": state["_trainer"].get("grad_scaler") or None}
    for group in optimizer.get("param_groups", ()):
        for number in group["params"]:
            name = names[number] if names else f"parameter {number}"
            own = {"lr": group["lr"], **optimizer["state"].get(number, {})}
            values |= {f"{key} of {name}": value for key, value in own.items()}
    trained = state["hooks"].get("AverageWeights", {}).get("trained", {})
    return values | {f"the trained {name}": value for name, value in trained.items()}


def _compare_checkpoints(paths: Sequence[Path], trust: bool) -> list[Finding]:
    first = read_checkpoint(str(paths[0]), trust=trust)
    second = read_checkpoint(str(paths[1]), trust=trust)
    parts = {
        "tensors": (first["model"], second["model"]),
        "values of the optimizer": (_optimizer_state(first), _optimizer_state(second)),
    }
    found = []
    for what, (a, b) in parts.items():
        keys = list(a | b)
        differing = [key for key in keys if digest(a.get(key)) != digest(b.get(key))]
        if differing:
            text = f"{len(differing)} of {len(keys)} {what} differ: {format_list(differing)}"
        else:
            text = f"all {len(keys)} {what} are the same"
        found.append((not differing, f"In {paths[0].name}, {text}."))
    return found
