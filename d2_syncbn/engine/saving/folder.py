"""A run's OUTPUT_DIR: locking it, and setting aside what an earlier run left there."""

import errno
import fcntl
import itertools
import json
import os
import re
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from detectron2.config import LazyConfig

from ...compat import get_logger
from ...core.comm.collectives import all_gather_objects, failing_together, get_rank
from ...core.errors import InputError
from ...recipe.base import as_text
from .checkpoint import progress_of, write_atomically

logger = get_logger(__name__)

_RECORD = "run.json"
_RECORD_VERSION = 1
_METRICS = "metrics.json"
_CHECKPOINT_NAME = re.compile(r"model_(\d{7,}|final|best|unfinished)\.pth")
_RESULTS = (_RECORD, "events.out.tfevents.*", "inference")


def is_local(folder: str) -> bool:
    """An empty OUTPUT_DIR turns saving off, and a URI is left to iopath."""
    return bool(folder) and "://" not in folder


def check_writable(folder: str, key: str) -> None:
    if not is_local(folder):
        return
    path = Path(folder).absolute()
    existing = next(parent for parent in (path, *path.parents) if os.path.exists(parent))
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise InputError(
            f"{key} is {folder!r}, and nothing can be written in {existing} ({error.strerror}). "
            "Give a folder that you may write to."
        ) from None


def new_subfolder(folder: Path, prefix: str) -> Path:
    """Make the first of prefix_1, prefix_2, ... that does not exist."""
    for number in itertools.count(1):
        with suppress(FileExistsError):
            (path := folder / f"{prefix}_{number}").mkdir()
            break
    return path


class RunFolder:
    """The folder of a training run. Every rank must call its methods, and rank 0 does the work."""

    def __init__(self, folder: str) -> None:
        self._path = Path(folder)
        self._owner = is_local(folder) and get_rank() == 0
        self._lock: IO[bytes] | None = None

    def _files_of_a_run(self, own: Sequence[str]) -> list[Path]:
        files = [
            path
            for path in self._path.glob("*.pth")
            if _CHECKPOINT_NAME.fullmatch(path.name) or progress_of(path, trusted=False)
        ]
        others = (self._path / "last_checkpoint", self._path / _METRICS)
        files += [path for path in others if path.is_file() and path.stat().st_size]
        return [path for path in files if path.name not in own]

    def lock(self) -> None:
        """Refuse to go on if another process trains here. The lock ends with this process."""
        with failing_together():
            if self._owner and self._lock is None:
                self._path.mkdir(parents=True, exist_ok=True)
                self._lock = self._locked(self._path / ".lock")

    def _locked(self, path: Path) -> IO[bytes]:
        file = path.open("ab")
        try:
            # Unlike flock's, this kind of lock works over NFS and is not passed to loader workers.
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                file.close()
                raise InputError(
                    f"Another run is training in {self._path}. Wait for it to end, or use another "
                    "OUTPUT_DIR."
                ) from None
            logger.warning(
                f"{self._path} cannot be locked ({error.strerror}). Start one run in it."
            )
        return file

    def unlock(self) -> None:
        if self._lock is not None:
            self._lock.close()
            self._lock = None

    def set_aside_earlier_run(self, also: Sequence[str], own: Sequence[str]) -> Path | None:
        """Move an earlier run's files into a subfolder, and return it if there was such a run.

        Args:
            also: patterns of more files that belong to a run.
            own: the names of files that this run has already written.
        """
        target = None
        with failing_together():
            if self._owner and (earlier := self._files_of_a_run(own)):
                target = self._move(earlier, also)
        return all_gather_objects(target)[0]

    def _move(self, earlier: list[Path], also: Sequence[str]) -> Path:
        target = new_subfolder(self._path, "earlier_run")
        others = [path for pattern in (*_RESULTS, *also) for path in self._path.glob(pattern)]
        for path in (*earlier, *others):
            if path.name == _METRICS:  # not renamed, since a writer of the new run may have it open
                shutil.copy2(path, target)
                os.truncate(path, 0)
            else:
                path.rename(target / path.name)
        logger.warning(f"{self._path} held an earlier run, which is now in {target}.")
        return target

    def record_config(self, cfg: Any) -> None:
        """Keep the config for `saved_config`. A user's script may overwrite config.yaml."""
        with failing_together():
            if self._owner:
                text = json.dumps({"version": _RECORD_VERSION, "config": as_text(cfg)}, indent=1)
                write_atomically(self._path / _RECORD, lambda file: file.write(text.encode()))

    def saved_config(self) -> dict[str, str]:
        """The config of the run in this folder, as `as_text` gives it. It is empty if unknown."""
        saved: dict[str, str] = {}
        record, dumped = self._path / _RECORD, self._path / "config.yaml"
        try:
            if self._owner and record.exists():
                saved = json.loads(record.read_bytes())["config"]
            elif self._owner and dumped.exists():  # all that runs of format version 1 have
                saved = as_text(LazyConfig.load(str(dumped)))
        except Exception as error:
            logger.warning(f"The saved config cannot be read, so it is not compared: {error}")
        return all_gather_objects(saved)[0]
