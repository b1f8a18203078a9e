"""Checkpoint files that a kill or a full disk cannot damage."""

import copy
import hashlib
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import torch
from detectron2.checkpoint import DetectionCheckpointer

from ...compat import get_logger, loading_options
from ...core.batch_norm.kinds import is_sharded
from ...core.comm.collectives import failing_together, get_rank, on_rank_0
from ...core.errors import Diverged, InputError, format_list
from ...core.files import write_atomically
from ...core.state.values import bytes_of, unequal
from ...trust.pickles import load_pickle, load_torch
from ..parallel import unshard
from .packing import pack
from .rank_state import digest
from .search import LAST_CHECKPOINT, newest_intact_checkpoint, non_finite_tensors

logger = get_logger(__name__)


def fingerprint(state: Mapping[str, Any]) -> str:
    """Twelve hex digits that change with any bit of a model's parameters and buffers."""
    digest = hashlib.blake2b(digest_size=6)
    for name, value in sorted(state.items()):
        if isinstance(value, torch.Tensor):
            digest.update(name.encode())
            digest.update(bytes_of(value))
    return digest.hexdigest()


@dataclass
class PendingCheckpoint:
    """A file that was written during an iteration, and is completed at the iteration's end."""

    name: str
    model: dict[str, Any]  # a copy, as it was written
    extras: Mapping[str, Any]
    resume_from: bool = True  # whether last_checkpoint names it
    replaces: Sequence[str] = ()  # checkpoints to delete once it is complete


def _replace_model_with_snapshot(checkpoint: dict[str, Any], earlier: dict[str, Any]) -> None:
    """Save ``earlier`` as the model, and the later changes to it in the trainer's state."""
    now = checkpoint["model"]
    names = [name for name in now if torch.is_tensor(now[name]) and name in earlier]
    differs = unequal([(now[name].cpu(), earlier[name]) for name in names])
    is_changed = dict(zip(names, differs))
    for name in now.keys() - is_changed.keys():
        is_changed[name] = digest(now[name]) != digest(earlier.get(name))
    later_changes = {name: value for name, value in now.items() if is_changed[name]}
    if later_changes:
        checkpoint["trainer"]["d2_syncbn"]["later_changes"] = later_changes
    checkpoint["model"] = earlier


def _pack_trainer(state: dict[str, Any]) -> None:
    """Pickle the values of the trainer's state that ``weights_only`` would refuse."""
    for key in ("hooks", "d2_syncbn"):
        if key in state:
            state[key] = pack(state[key])


def _copy_on_cpu(state: dict[str, Any]) -> dict[str, Any]:
    copied = copy.copy(state)  # keeps its _metadata
    for name, value in state.items():
        if torch.is_tensor(value):
            copied[name] = value.to("cpu", copy=True)
    return copied


class SafeCheckpointer(DetectionCheckpointer):
    """Writes ordinary detectron2 checkpoints, atomically. Under FSDP every rank must call `save`.

    A ``save_dir`` that is a URI is left to iopath, with neither atomic writes nor damage checks.

    Attributes:
        written: the files by name, until the trainer takes them.
        while_writing: gives the context in which the model has the weights to be saved.
        trust: whether a file that is loaded may run code.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.trust = False
        self.written: dict[str, PendingCheckpoint] = {}
        self.while_writing: Callable[[], AbstractContextManager[Any]] = nullcontext

    def save(self, name: str, **kwargs: Any) -> None:
        if self.write(name, kwargs):
            self.tag_last_checkpoint(f"{name}.pth")

    def write(
        self, name: str, extras: Mapping[str, Any], model: dict[str, Any] | None = None
    ) -> PendingCheckpoint | None:
        """Write a checkpoint and leave last_checkpoint alone. Ranks that write nothing get None.

        Args:
            model: an earlier state dict to write as ``model``. What has changed since then goes
                into the trainer's state.
        """
        if not self.save_dir or not (self.save_to_disk or is_sharded(self.model)):
            return None
        with self.while_writing():
            parts = {"model": self.model, **self.checkpointables}
            data = unshard({key: part.state_dict() for key, part in parts.items()})
            if not self.save_to_disk:  # this rank was only needed to gather the shards
                return None
            data.update(extras)
            self._check_finite(name, data["model"])
            if model is not None:
                _replace_model_with_snapshot(data, model)
            _pack_trainer(data.get("trainer", {}))
            save = partial(self._write, f"{name}.pth", partial(torch.save, data))
            if model is not None:
                save()
                return PendingCheckpoint(name, model, extras)
            kept = _copy_on_cpu(data["model"])
            with ThreadPoolExecutor(1) as pool:  # hashing takes as long as writing
                hashed = pool.submit(fingerprint, kept)
                save()
        logger.info(f"Saved {self.path_of(name)}, with the fingerprint {hashed.result()}.")
        self.written[name] = PendingCheckpoint(name, kept, extras)
        return self.written[name]

    def _check_finite(self, name: str, state: Mapping[str, Any]) -> None:
        names = non_finite_tensors(state, dict(self.model.named_parameters()))
        if names:
            raise Diverged(
                f"{format_list(names, 3)} are not finite, so {name}.pth was not written, and the "
                "earlier checkpoints are kept. A gradient was NaN or infinite. Lower "
                "SOLVER.BASE_LR or check the data, and continue with --resume."
            )

    def path_of(self, name: str) -> str:
        """The path of the checkpoint with this name, which has no suffix."""
        return os.path.join(self.save_dir, f"{name}.pth")

    def exists(self, name: str) -> bool:
        return bool(self.save_dir) and self.path_manager.exists(self.path_of(name))

    def remove(self, name: str) -> None:
        if self.save_to_disk and self.exists(name):
            self.path_manager.rm(self.path_of(name))

    def _load_file(self, filename: str) -> dict[str, Any]:
        """Read the formats that detectron2 reads, without running code from the file."""
        if filename.endswith((".pkl", ".pyth")):
            # detectron2 tells the zoo's formats apart, and may do so once the file has been vetted.
            if not self.trust:
                vet = load_pickle if filename.endswith(".pkl") else load_torch
                vet(filename, trust=False)
            return super()._load_file(filename)
        loaded = load_torch(filename, trust=self.trust)
        loaded = loaded if "model" in loaded else {"model": loaded}
        return loaded | loading_options(self)

    def tag_last_checkpoint(self, last_filename_basename: str) -> None:
        self._write(LAST_CHECKPOINT, lambda file: file.write(last_filename_basename.encode()))

    def _write(self, name: str, write: Callable[[IO[bytes]], object]) -> None:
        path = os.path.join(self.save_dir, name)
        if "://" not in path:
            write_atomically(path, write)
            return
        with self.path_manager.open(path, "wb") as file:
            write(file)

    def find_resume_file(self, prefix: str = "model", *, to_resume: bool = True) -> str | None:
        """Rank 0's choice of a checkpoint to resume from. Every rank must call this."""
        if "://" in self.save_dir:
            return self.get_checkpoint_file() if self.has_checkpoint() else None
        folder = Path(self.save_dir)

        def choose() -> tuple[str, int] | None:
            path = newest_intact_checkpoint(folder, prefix, to_resume=to_resume)
            return (os.path.relpath(path, folder), path.stat().st_size) if path else None

        found = on_rank_0(choose)
        if found is None:
            return None
        name, size = found
        path = folder / name
        with failing_together():
            if not path.is_file() or path.stat().st_size != size:
                raise InputError(
                    f"Rank 0 resumes from {name}, and rank {get_rank()} does not have that "
                    f"file at {path}. Copy it to every machine, or use a shared OUTPUT_DIR."
                )
        return str(path)
