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
from ...core.errors import InputError, some
from ...trust.pickles import peek
from .plan import RunProgress
from .upgrade import upgrade

logger = get_logger(__name__)

POINTER = "last_checkpoint"
MOVING = ".moving"  # it exists while an earlier run is being set aside
_LEARNED = ("weight", "bias", "running_mean", "running_var")


def non_finite(state: Mapping[str, Any], parameters: Collection[str] = ()) -> list[str]:
    """The learned tensors that hold NaN or infinity. Other buffers may do so on purpose."""
    return [
        name
        for name, value in state.items()
        if name in parameters or str(name).endswith(_LEARNED)
        if torch.is_tensor(value) and value.is_floating_point() and not _is_finite(value)
    ]


def _is_finite(tensor: torch.Tensor) -> bool:
    """A sum is much faster, and proves it unless the sum itself overflows."""
    return math.isfinite(tensor.sum()) or bool(tensor.isfinite().all())


def damage_of(path: str | Path) -> str | None:
    """Why the file is not an intact archive. torch.load alone does not verify checksums."""
    try:
        status = os.stat(path)
        return _damage_of(os.path.abspath(path), status.st_ino, status.st_size, status.st_ctime_ns)
    except Exception as error:
        return str(error)


@lru_cache(maxsize=1)
def _damage_of(path: str, *version: int) -> str | None:
    """A file is checked when it is chosen and when it is loaded, and is read for that once."""
    with zipfile.ZipFile(path) as archive:
        return "a checksum does not match" if archive.testzip() else None


def _fault_of(path: Path) -> str | None:
    fault = damage_of(path)
    if fault is None:
        with suppress(Exception):  # loading it will give the reason
            names = non_finite(peek(path)["model"])
            fault = f"{some(names, 3)} are not finite" if names else None
    return fault


def saved_state(path: str | Path) -> dict[str, Any] | None:
    """The plain data of the trainer's state in a file. Pretrained weights have none."""
    with suppress(Exception):
        return upgrade(peek(path)["trainer"])
    return None


def progress_of(path: str | Path) -> RunProgress | None:
    state = saved_state(path)
    return None if state is None else RunProgress.of(state)


def checkpoints_in(folder: Path, prefix: str) -> list[Path]:
    return sorted(p for p in folder.glob("*.pth") if p.name.startswith(("model_", f"{prefix}_")))


def last_checkpoint_in(folder: Path) -> str:
    """The name that the file last_checkpoint holds, or ""."""
    pointer = folder / POINTER
    return pointer.read_text("utf-8-sig", "replace").strip("\0\r\n ") if pointer.exists() else ""


def newest_intact_checkpoint(
    folder: Path, prefix: str = "model", *, to_resume: bool = True
) -> Path | None:
    """The file that last_checkpoint names, if it is complete, or else the newest that is.

    Args:
        to_resume: leave out the files whose iteration was never completed. Their weights are
            sound, but a run cannot go on from them exactly.
    """
    if (folder / MOVING).exists():  # all checkpoints are that run's
        return None
    name = last_checkpoint_in(folder)
    named = [folder / name] if name else []
    faults = {}
    merits = {}  # a complete file is preferred, then a later one, then the final one
    has_first_writes = False
    for path in dict.fromkeys([*named, *checkpoints_in(folder, prefix)]):
        fault = _fault_of(path)
        if fault is not None:
            logger.warning(f"Skipping the damaged checkpoint {path}: {fault}")
            faults[path.name] = fault
            continue
        state = saved_state(path)
        if state is None:
            if path in named or path.stem.rpartition("_")[2].isdigit():
                return path  # skipping it would lose work, so let the load fail with its reason
            continue
        progress = RunProgress.of(state)
        if path in named and progress.is_complete:
            return path
        is_first_write = progress.phase == "hooks" and state["d2_syncbn"]["saved_by"] >= 4
        if is_first_write and to_resume:
            has_first_writes = True
            continue
        is_final = path.stem == f"{prefix}_final"
        merits[path] = (progress.is_complete, progress.iteration, is_final, path)
    if merits:
        return max(merits, key=merits.__getitem__)
    if faults or ((folder / POINTER).exists() and not has_first_writes):
        listed = some(f"{name}: {fault}" for name, fault in faults.items()) or POINTER
        raise InputError(
            f"Cannot resume: nothing in {folder} is intact ({listed}). Restore a checkpoint, or "
            "start over without --resume or in another OUTPUT_DIR."
        )
    return None
