"""Checkpoint files that a kill or a full disk cannot damage, and finding the newest intact one."""

import copy
import hashlib
import os
import zipfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import torch
from detectron2.checkpoint import DetectionCheckpointer

from ...compat import get_logger, numpy_allowed_in_checkpoints
from ...core.batch_norm.kinds import is_sharded
from ...core.comm.collectives import failing_together, get_rank, on_rank_0
from ...core.errors import InputError, some
from ...core.precise_bn.audit import bytes_of
from ..parallel import unshard
from .plan import Progress
from .rank_state import digest
from .state import progress_in, wrap

logger = get_logger(__name__)


def write_atomically(path: str | Path, write: Callable[[IO[bytes]], object]) -> None:
    """After any failure, ``path`` holds either its old content or all of the new."""
    path = Path(path)
    temporary = path.with_name(f".{path.name}.tmp")  # the next write replaces what a kill left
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


def fingerprint(state: Mapping[str, Any]) -> str:
    """Twelve hex digits that change with any bit of a model's parameters and buffers."""
    digest = hashlib.blake2b(digest_size=6)
    for name, value in sorted(state.items()):
        if isinstance(value, torch.Tensor):
            digest.update(name.encode())
            digest.update(bytes_of(value))
    return digest.hexdigest()


def damage_of(path: str | Path) -> str | None:
    """Why the file is not an intact archive. torch.load alone does not verify checksums."""
    try:
        with zipfile.ZipFile(path) as archive:
            return "a checksum does not match" if archive.testzip() else None
    except Exception as error:
        return str(error)


def progress_of(path: Path, *, trusted: bool = True) -> Progress | None:
    """The `Progress` saved in a file, or None if it has none, as pretrained weights do not.

    Args:
        trusted: the file may hold any Python object, as the states of users' hooks can.
    """
    with suppress(Exception), numpy_allowed_in_checkpoints():
        return progress_in(torch.load(path, "cpu", mmap=True, weights_only=not trusted))
    return None


def checkpoints_in(folder: Path, prefix: str) -> list[Path]:
    return sorted(p for p in folder.glob("*.pth") if p.name.startswith(("model_", f"{prefix}_")))


def last_checkpoint_in(folder: Path) -> str:
    """The name that the file last_checkpoint holds, or ""."""
    pointer = folder / "last_checkpoint"
    return pointer.read_text("utf-8-sig", "replace").strip("\0\r\n ") if pointer.exists() else ""


def newest_intact_checkpoint(folder: Path, prefix: str = "model") -> Path | None:
    """The file that last_checkpoint names, if it is complete, or else the best intact one."""
    pointer, name = folder / "last_checkpoint", last_checkpoint_in(folder)
    named = [folder / name] if name else []
    damaged, intact = [], []
    for path in dict.fromkeys([*named, *checkpoints_in(folder, prefix)]):
        if reason := damage_of(path):
            logger.warning(f"Skipping the damaged checkpoint {path}: {reason}")
            damaged.append(path.name)
            continue
        progress = progress_of(path)
        if path in named and (progress is None or progress.phase == "between"):
            return path
        if progress is None and path.stem.rpartition("_")[2].isdigit():
            return path  # skipping it would lose work, so let the load fail with its reason
        if progress is not None:
            intact.append(
                (progress.preference, path.stem == f"{prefix}_final", path.stat().st_mtime, path)
            )
    if intact:
        return max(intact)[-1]
    if damaged or pointer.exists():
        raise InputError(
            f"Cannot resume: nothing in {folder} is intact ({some(damaged or [pointer.name])})."
            " Restore one, or start over without --resume or in another OUTPUT_DIR."
        )
    return None


@dataclass
class Written:
    """A file that was written during an iteration, and is completed at the iteration's end."""

    name: str
    model: dict[str, Any]  # a copy, as it was written
    extras: Mapping[str, Any]
    resume_from: bool = True  # whether last_checkpoint names it
    replaces: Sequence[str] = ()  # checkpoints to delete once it is complete


class SafeCheckpointer(DetectionCheckpointer):
    """Writes ordinary detectron2 checkpoints, atomically. Under FSDP every rank must call `save`.

    A ``save_dir`` that is a URI is left to iopath, with neither atomic writes nor damage checks.

    Attributes:
        written: the files by name, until the trainer takes them.
        while_writing: gives the context in which the model has the weights to be saved.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.written: dict[str, Written] = {}
        self.while_writing: Callable[[], AbstractContextManager[Any]] = nullcontext

    def save(self, name: str, **kwargs: Any) -> None:
        if self.write(name, kwargs):
            self.tag_last_checkpoint(f"{name}.pth")

    def write(
        self, name: str, extras: Mapping[str, Any], model: dict[str, Any] | None = None
    ) -> Written | None:
        """Write a checkpoint and leave last_checkpoint alone. Ranks that write nothing get None.

        Args:
            model: an earlier state dict to write as ``model``. What has changed since then goes
                into the trainer's state.
        """
        if not self.save_dir or not (self.save_to_disk or is_sharded(self.model)):
            return None
        with self.while_writing():
            parts = {"model": self.model, **self.checkpointables}
            data = unshard({key: part.state_dict() for key, part in parts.items()}) | dict(extras)
            if not self.save_to_disk:
                return None
            now, state = data["model"], data.get("trainer", {})
            if model is not None:
                data["model"] = model
                if later := {k: v for k, v in now.items() if digest(v) != digest(model.get(k))}:
                    state["d2_syncbn"]["later_changes"] = later
            state.update({key: wrap(state[key]) for key in state.keys() & {"hooks", "d2_syncbn"}})
            self._write(f"{name}.pth", lambda file: torch.save(data, file))
            if model is not None:
                return Written(name, model, extras)
            kept = copy.copy(now)  # with its _metadata
            kept.update({k: v.to("cpu", copy=True) for k, v in now.items() if torch.is_tensor(v)})
        logger.info(f"Saved {self.path_of(name)}, with the fingerprint {fingerprint(kept)}.")
        self.written[name] = Written(name, kept, extras)
        return self.written[name]

    def path_of(self, name: str) -> str:
        return os.path.join(self.save_dir, f"{name}.pth")

    def exists(self, name: str) -> bool:
        return bool(self.save_dir) and self.path_manager.exists(self.path_of(name))

    def remove(self, name: str) -> None:
        if self.save_to_disk and self.exists(name):
            self.path_manager.rm(self.path_of(name))

    def load(self, path: str, *args: Any, **kwargs: Any) -> dict[str, Any]:
        with numpy_allowed_in_checkpoints():
            return super().load(path, *args, **kwargs)

    def tag_last_checkpoint(self, last_filename_basename: str) -> None:
        self._write("last_checkpoint", lambda file: file.write(last_filename_basename.encode()))

    def _write(self, name: str, write: Callable[[IO[bytes]], object]) -> None:
        path = os.path.join(self.save_dir, name)
        if "://" not in path:
            write_atomically(path, write)
            return
        with self.path_manager.open(path, "wb") as file:
            write(file)

    def find_resume_file(self, prefix: str = "model") -> str | None:
        """Rank 0's choice of a checkpoint to resume from. Every rank must call this."""
        if "://" in self.save_dir:
            return self.get_checkpoint_file() if self.has_checkpoint() else None
        folder = Path(self.save_dir)

        def choose() -> tuple[str, int] | None:
            path = newest_intact_checkpoint(folder, prefix)
            return (os.path.relpath(path, folder), path.stat().st_size) if path else None

        found = on_rank_0(choose)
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
