"""Checkpoints that a kill or a full disk cannot damage, and finding the newest whole one."""

import os
import pickle
import zipfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import torch
from detectron2.checkpoint import DetectionCheckpointer

from ..compat import get_logger
from ..core.batch_norm.kinds import is_sharded
from ..core.comm.collectives import all_gather_objects, failing_together, get_rank
from ..core.errors import InputError, some
from .parallel import unshard

logger = get_logger(__name__)


def write_atomically(path: str | Path, write: Callable[[IO[bytes]], object]) -> None:
    """After any failure, ``path`` holds either its old content or all of the new."""
    path = Path(path)
    temporary = path.with_name(f".{path.name}.tmp")  # a fixed name, so that kills leave no pile
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with temporary.open("wb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)
    except (OSError, RuntimeError) as error:  # torch.save turns an OSError into a RuntimeError
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise OSError(
            f"Could not write {path} ({cause}). Files already there are unchanged. Check the "
            "folder's free space and permissions."
        ) from error
    finally:
        with suppress(OSError):
            temporary.unlink()
    with suppress(OSError):  # makes the rename durable, where folders can be synced
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def _damage(path: Path) -> str | None:
    """Why the file is not a whole checkpoint. torch.load alone does not verify checksums."""
    try:
        with zipfile.ZipFile(path) as archive:
            return "a checksum does not match" if archive.testzip() else None
    except Exception as error:
        return str(error)


def _iteration(path: Path) -> int | None:
    """None for a file that holds no training state, such as pretrained weights."""
    with suppress(pickle.UnpicklingError, AttributeError):
        saved = torch.load(path, map_location="cpu", mmap=True, weights_only=True)
        return saved.get("trainer", {}).get("iteration")
    return None


def newest_whole_checkpoint(folder: Path) -> Path | None:
    """The file that last_checkpoint names, or failing that the most advanced whole one."""
    pointer = folder / "last_checkpoint"
    name = pointer.read_text("utf-8-sig", "replace").strip("\0\r\n ") if pointer.exists() else ""
    named = [folder / name] if name else []
    damaged, whole = [], []
    for path in dict.fromkeys([*named, *sorted(folder.glob("model_*.pth"))]):
        if reason := _damage(path):
            logger.warning(f"Skipping the damaged checkpoint {path}: {reason}")
            damaged.append(path.name)
        elif path in named:
            return path
        elif (iteration := _iteration(path)) is not None:
            whole.append((iteration, path.name == "model_final.pth", path.stat().st_mtime, path))
    if whole:
        return max(whole)[-1]
    if damaged or pointer.exists():
        raise InputError(
            f"Cannot resume: nothing in {folder} is whole ({some(damaged or [pointer.name])})."
            " Restore one, or start over without --resume or in another OUTPUT_DIR."
        )
    return None


class SafeCheckpointer(DetectionCheckpointer):
    """Writes ordinary detectron2 checkpoints, atomically. Under FSDP every rank must call `save`.

    A ``save_dir`` that is a URI is left to iopath, with neither atomic writes nor damage checks.
    """

    def save(self, name: str, **kwargs: Any) -> None:
        if not self.save_dir or not (self.save_to_disk or is_sharded(self.model)):
            return
        parts = {"model": self.model, **self.checkpointables}
        data = unshard({key: part.state_dict() for key, part in parts.items()}) | kwargs
        if self.save_to_disk:
            self.logger.info(f"Saving checkpoint to {os.path.join(self.save_dir, name)}.pth")
            self._write(f"{name}.pth", lambda file: torch.save(data, file))
            self.tag_last_checkpoint(f"{name}.pth")

    def tag_last_checkpoint(self, last_filename_basename: str) -> None:
        self._write("last_checkpoint", lambda file: file.write(last_filename_basename.encode()))

    def _write(self, name: str, write: Callable[[IO[bytes]], object]) -> None:
        path = os.path.join(self.save_dir, name)
        if "://" not in path:
            write_atomically(path, write)
            return
        with self.path_manager.open(path, "wb") as file:
            write(file)

    def find_resume_file(self) -> str | None:
        """Rank 0's choice of a checkpoint to resume from. Every rank must call this."""
        if "://" in self.save_dir:
            return self.get_checkpoint_file() if self.has_checkpoint() else None
        folder, found = Path(self.save_dir), None
        with failing_together():
            if get_rank() == 0 and (path := newest_whole_checkpoint(folder)):
                found = os.path.relpath(path, folder), path.stat().st_size
        found = all_gather_objects(found)[0]
        if found is None:
            return None
        path = folder / found[0]
        with failing_together():
            if not path.is_file() or path.stat().st_size != found[1]:
                raise InputError(
                    f"Rank 0 resumes from {found[0]}, and rank {get_rank()} does not have that "
                    f"file at {path}. Copy it to every machine, or use a shared OUTPUT_DIR."
                )
        return str(path)

    def load_weights(self, path: str, *, resume: bool) -> None:
        """Load only the model, from ``path`` or with ``resume`` from the newest checkpoint."""
        self.load((resume and self.find_resume_file()) or path, checkpointables=[])
