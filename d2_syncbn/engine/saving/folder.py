"""A run's OUTPUT_DIR: its lock, its logs, and moving an earlier run's files into a subfolder."""

import errno
import fcntl
import hashlib
import itertools
import json
import os
import platform
import re
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import IO, Any

import torch

from ...compat import get_logger
from ...core.comm.collectives import get_rank, on_rank_0
from ...core.errors import InputError, format_list
from ...core.files import write_atomically
from ...migration.records import comparable_text
from ...recipe import Recipe
from ...recipe.files import dumped_values
from ...recipe.settings import is_local
from ...trust.pickles import Untrusted
from .search import LAST_CHECKPOINT, MOVE_PLAN, read_progress

logger = get_logger(__name__)

METRICS = "metrics.json"
STEPS = "steps.jsonl"
RECORD = "run.json"
_RECORD_VERSION = 3
_CONFIGS = ("config.yaml", "config.yaml.pkl")
_CHECKPOINT_NAME = re.compile(r"model_(\d{7,}|final|best(_\d+)?|unfinished)\.pth")
_RESULTS = (RECORD, STEPS, "events.out.tfevents.*", "inference", "inference_TTA")


def new_subfolder(folder: Path, prefix: str) -> Path:
    """Make the first of prefix_1, prefix_2, ... that does not exist."""
    for number in itertools.count(1):
        with suppress(FileExistsError):
            path = folder / f"{prefix}_{number}"
            path.mkdir()
            break
    return path


def read_rows(path: Path) -> list[dict[str, Any]]:
    """The lines of metrics.json or steps.jsonl, without one that a kill has cut short."""
    rows = []
    lines = path.read_bytes().splitlines() if path.is_file() else []
    for line in lines:
        with suppress(ValueError):
            rows.append(json.loads(line))
    return rows


def read_record(folder: Path, *, trust: bool = False) -> dict[str, Any]:
    """The run's "config" as `Recipe.as_text` gives it, its "software" and its "data", if known."""
    record = folder / RECORD
    dumped = folder / _CONFIGS[0]
    try:
        if record.exists():
            return json.loads(record.read_bytes())
        if dumped.exists():  # a run of another trainer has no other record
            return {"config": dumped_values(dumped, trust=trust)}
    except Untrusted:
        raise
    except Exception as error:
        logger.warning(f"The record in {folder} cannot be read, so it is not compared: {error}")
    return {}


def differences(old: dict[str, Any], new: dict[str, Any], part: str) -> list[str]:
    """A line for each value in one part of two records that differs."""
    saved = old.get(part, {})
    spelled = comparable_text(old, new)
    lines = []
    for key, value in new.get(part, {}).items():
        is_changed = key in saved and spelled(saved[key]) != spelled(value)
        if is_changed and not key.lower().endswith("output_dir"):
            lines.append(f"{key}: {saved[key]} -> {value}")
    return lines


def software(device: str) -> dict[str, Any]:
    """The software and hardware that can change a result, given the config and the data."""
    found: dict[str, Any] = {"python": platform.python_version(), "torch": str(torch.__version__)}
    for package in ("torchvision", "numpy", "pillow", "triton"):
        with suppress(PackageNotFoundError):
            found[package] = version(package)
    if device.startswith("cuda") and torch.cuda.is_available():
        found["GPU"] = torch.cuda.get_device_name()
        found["cuDNN"] = torch.backends.cudnn.version()
        found["CUDA"] = torch.version.cuda
    else:
        found["CPU"] = torch.backends.cpu.get_cpu_capability()
        found["threads"] = torch.get_num_threads()
    return found


class RunFolder:
    """The folder of a training run. Every rank must call its methods, and rank 0 does the work."""

    def __init__(self, folder: str) -> None:
        self._path = Path(folder)
        self._is_local = is_local(folder)
        self._uri = "" if self._is_local else folder
        self._lock: IO[bytes] | None = None
        self._steps: IO[bytes] | None = None

    def _on_rank_0(self, function: Callable[[], Any]) -> Any:
        """Run ``function`` on rank 0 and give all ranks its result. A remote folder is skipped."""
        return on_rank_0(function) if self._is_local else None

    def lock(self) -> None:
        """Refuse to go on if another process trains here. The lock ends with this process."""
        self._on_rank_0(self._take_lock)

    def _take_lock(self) -> None:
        self._path.mkdir(parents=True, exist_ok=True)
        self._lock = (self._path / ".lock").open("ab")
        try:
            # Unlike flock's, this kind of lock works over NFS and is not passed to loader workers.
            fcntl.lockf(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise InputError(
                    f"Another run is training in {self._path}. Wait for it to end, or use another "
                    "OUTPUT_DIR."
                ) from None
            logger.warning(
                f"{self._path} cannot be locked ({error.strerror}). Start one run in it."
            )

    def close(self) -> None:
        """Close steps.jsonl, and release the lock."""
        for file in filter(None, (self._steps, self._lock)):
            file.close()
        self._steps = None

    def holds(self, path: str) -> bool:
        """Whether a checkpoint is of this folder's own history, and not in a subfolder."""
        return not self._is_local or Path(path).parent.resolve() == self._path.resolve()

    def saved_record(self, *, trust: bool) -> dict[str, Any]:
        return self._on_rank_0(lambda: read_record(self._path, trust=trust)) or {}

    def archive_earlier_run(self, also: Sequence[str], own: Sequence[str]) -> Path | None:
        """Move an earlier run's files into a subfolder, and return it if there was such a run.

        Args:
            also: patterns of more files that belong to a run.
            own: the names of files that this run has already written.
        """
        return self._on_rank_0(lambda: self._move_earlier_run(also, own))

    def _move_earlier_run(self, also: Sequence[str], own: Sequence[str]) -> Path | None:
        """Save the list of files and move them, so that the next run can finish after a kill."""
        plan = self._path / MOVE_PLAN
        if not plan.exists():
            names = self._files_of_earlier_run(also, own)
            if not names:
                return None
            text = json.dumps([new_subfolder(self._path, "earlier_run").name, *names])
            write_atomically(plan, lambda file: file.write(text.encode()))
        target, *earlier = (self._path / Path(name).name for name in json.loads(plan.read_bytes()))
        for path in earlier:
            # The metrics are not renamed, since a writer of the new run may have them open.
            if path.name == METRICS and path.stat().st_size:
                shutil.copy2(path, target)
                os.truncate(path, 0)
            elif not os.path.lexists(target / path.name):
                path.rename(target / path.name)
        plan.unlink()
        logger.warning(f"{self._path} held an earlier run, which is now in {target}.")
        return target

    def _files_of_earlier_run(self, also: Sequence[str], own: Sequence[str]) -> list[str]:
        """The names of the files to move, or none if there is no earlier checkpoint or metric."""
        files = [
            path
            for path in self._path.glob("*.pth")
            if _CHECKPOINT_NAME.fullmatch(path.name) or read_progress(path)
        ]
        others = (self._path / LAST_CHECKPOINT, self._path / METRICS)
        files += [path for path in others if path.is_file() and path.stat().st_size]
        earlier = [path for path in files if path.name not in own]
        if not earlier:
            return []
        patterns = {*_RESULTS, *also}
        if self._has_own_config():
            patterns.update(_CONFIGS)
        for pattern in patterns:
            earlier += self._path.glob(pattern)
        return [path.name for path in earlier]

    def archive_later_checkpoints(self, iteration: int) -> None:
        """Move the checkpoints from after ``iteration`` into a subfolder, with their records.

        A run that has gone back has abandoned them, and a later resume must not take one.
        """
        self._on_rank_0(lambda: self._move_later_checkpoints(iteration))

    def _move_later_checkpoints(self, iteration: int) -> None:
        later = []
        for path in sorted(self._path.glob("*.pth")):
            progress = read_progress(path)
            if progress and progress.iteration > iteration:
                later.append(path)
        if not later:
            return
        target = new_subfolder(self._path, "abandoned")
        for name in (*_CONFIGS, RECORD, METRICS, STEPS):
            if (self._path / name).is_file():
                shutil.copy2(self._path / name, target)
        for path in later:
            path.rename(target / path.name)
        names = format_list((path.name for path in later), 3)
        logger.warning(
            f"The run goes on after iteration {iteration}, so {names} moved to {target}."
        )

    def _config_digest(self) -> str | None:
        path = self._path / _CONFIGS[0]
        return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else None

    def _has_own_config(self) -> bool:
        """Whether a trainer wrote config.yaml, and not a script's ``default_setup`` or a user."""
        record = read_record(self._path) if (self._path / RECORD).exists() else {}
        return self._config_digest() == record.get("config.yaml", "")

    def record(self, recipe: Recipe, record: dict[str, Any], *, replace_config: bool) -> None:
        """Write run.json, and config.yaml unless somebody else has."""

        def write() -> None:
            own = {}
            if replace_config or self._config_digest() is None or self._has_own_config():
                recipe.save(str(self._path / _CONFIGS[0]))
                own = {"config.yaml": self._config_digest()}
            text = json.dumps({"version": _RECORD_VERSION, **own, **record}, indent=1)
            write_atomically(self._path / RECORD, lambda file: file.write(text.encode()))

        self._on_rank_0(write)
        if self._uri and replace_config:
            on_rank_0(lambda: recipe.save(f"{self._uri}/{_CONFIGS[0]}"))

    def add_step(self, **row: Any) -> None:
        """Append one line to steps.jsonl."""
        if self._is_local and get_rank() == 0:
            self._steps = self._steps or (self._path / STEPS).open("ab", buffering=0)
            self._steps.write(f"{json.dumps(row)}\n".encode())

    def drop_rows(self, name: str, is_repeated: Callable[[dict[str, Any]], bool]) -> None:
        """Take the lines that a resumed run will write again off the end of a file."""

        def drop() -> None:
            path = self._path / name
            lines = path.read_bytes().splitlines(keepends=True) if path.is_file() else []
            total = sum(map(len, lines))
            size = total
            for line in reversed(lines):
                with suppress(ValueError, LookupError, TypeError):  # a kill can cut a line short
                    if line.endswith(b"\n") and not is_repeated(json.loads(line)):
                        break
                size -= len(line)
            if size < total:
                os.truncate(path, size)

        self._on_rank_0(drop)
