"""Finding the checkpoint that a run goes on from. Nothing in a file is run while looking."""

import math
import os
import zipfile
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch

from ...compat import get_logger
from ...core.errors import InputError, format_list
from ...migration.checkpoints import is_first_write, upgrade
from ...trust.pickles import peek
from .plan import RunProgress

logger = get_logger(__name__)

LAST_CHECKPOINT = "last_checkpoint"
MOVE_PLAN = ".moving"  # it exists while an earlier run is being set aside
_LEARNED = ("weight", "bias", "running_mean", "running_var")


def non_finite_tensors(state: Mapping[str, Any], parameters: Collection[str] = ()) -> list[str]:
    """The names of weights and BN statistics that hold NaN or infinity. Other buffers may do so."""
    return [
        name
        for name, value in state.items()
        if name in parameters or str(name).endswith(_LEARNED)
        if torch.is_tensor(value) and value.is_floating_point() and not _is_finite(value)
    ]


def _is_finite(tensor: torch.Tensor) -> bool:
    """A sum is much faster, and proves it unless the sum itself overflows."""
    return math.isfinite(tensor.sum()) or bool(tensor.isfinite().all())


def archive_error(path: str | Path) -> str | None:
    """Why the file is not an intact zip archive, or None. torch.load does not verify checksums."""
    try:
        status = os.stat(path)
        return _cached_archive_error(
            os.path.abspath(path), status.st_ino, status.st_size, status.st_ctime_ns
        )
    except Exception as error:
        return str(error)


@lru_cache(maxsize=1)
def _cached_archive_error(path: str, *version: int) -> str | None:
    """A file is checked when it is chosen and when it is loaded, and is read for that once."""
    with zipfile.ZipFile(path) as archive:
        return "a checksum does not match" if archive.testzip() else None


def _checkpoint_error(path: Path) -> str | None:
    """Why a run cannot resume from the file, or None if it is intact and finite."""
    fault = archive_error(path)
    if fault is None:
        with suppress(Exception):  # loading it will give the reason
            names = non_finite_tensors(peek(path)["model"])
            fault = f"{format_list(names, 3)} are not finite" if names else None
    return fault


def peek_trainer_state(path: str | Path) -> dict[str, Any] | None:
    """Read the trainer's state from a checkpoint without running its code. None if it has none."""
    with suppress(Exception):
        return upgrade(peek(path)["trainer"])
    return None


def read_progress(path: str | Path) -> RunProgress | None:
    """How far the checkpoint's run had got. None if the file has no trainer's state."""
    state = peek_trainer_state(path)
    return None if state is None else RunProgress.of(state)


def list_checkpoints(folder: Path, prefix: str) -> list[Path]:
    return sorted(p for p in folder.glob("*.pth") if p.name.startswith(("model_", f"{prefix}_")))


def read_last_checkpoint_name(folder: Path) -> str:
    """The name that the file last_checkpoint holds, or ""."""
    pointer = folder / LAST_CHECKPOINT
    return pointer.read_text("utf-8-sig", "replace").strip("\0\r\n ") if pointer.exists() else ""


def newest_intact_checkpoint(
    folder: Path, prefix: str = "model", *, to_resume: bool = True
) -> Path | None:
    """The file that last_checkpoint names, if it is complete, or else the newest that is.

    Args:
        to_resume: leave out the files whose iteration was never completed. Their weights are
            sound, but a run cannot go on from them exactly.
    """
    if (folder / MOVE_PLAN).exists():  # all checkpoints are that run's
        return None
    name = read_last_checkpoint_name(folder)
    named = [folder / name] if name else []
    faults = {}
    merits = {}  # a complete file is preferred, then a later one, then the final one
    has_first_writes = False
    for path in dict.fromkeys([*named, *list_checkpoints(folder, prefix)]):
        fault = _checkpoint_error(path)
        if fault is not None:
            logger.warning(f"Skipping the damaged checkpoint {path}: {fault}")
            faults[path.name] = fault
            continue
        state = peek_trainer_state(path)
        if state is None:
            if path in named or path.stem.rpartition("_")[2].isdigit():
                return path  # skipping it would lose work, so let the load fail with its reason
            continue
        progress = RunProgress.of(state)
        if path in named and progress.is_complete:
            return path
        if is_first_write(state) and to_resume:
            has_first_writes = True
            continue
        is_final = path.stem == f"{prefix}_final"
        merits[path] = (progress.is_complete, progress.iteration, is_final, path)
    if merits:
        return max(merits, key=merits.__getitem__)
    if faults or ((folder / LAST_CHECKPOINT).exists() and not has_first_writes):
        listed = (
            format_list(f"{name}: {fault}" for name, fault in faults.items()) or LAST_CHECKPOINT
        )
        raise InputError(
            f"Cannot resume: nothing in {folder} is intact ({listed}). Restore a checkpoint, or "
            "start over without --resume or in another OUTPUT_DIR."
        )
    return None
