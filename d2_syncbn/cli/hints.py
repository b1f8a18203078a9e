"""What a run's folder tells of a command that lacks one of the run's flags."""

import argparse
import shlex
from pathlib import Path

from ..core.errors import InputError
from ..engine.saving.folder import RECORD, read_record
from ..engine.saving.search import LAST_CHECKPOINT


def folder_of_run(args: argparse.Namespace) -> Path | None:
    """The folder that the command names, itself or by its config.yaml."""
    if getattr(args, "run", None):
        return Path(args.run)
    config = Path(getattr(args, "config_file", ""))
    has_run = any(config.parent.joinpath(name).exists() for name in (LAST_CHECKPOINT, RECORD))
    return config.parent if config.name == "config.yaml" and has_run else None


def _missing_imports(folder: Path | None, args: argparse.Namespace) -> str:
    """They are only named, since a run's folder must not choose the code that runs."""
    if folder is None or getattr(args, "imports", None) or not (folder / RECORD).is_file():
        return ""
    names = read_record(folder).get("imports", ())
    return " ".join(f"--import {shlex.quote(str(name))}" for name in names)


def check_imports(folder: Path | None, args: argparse.Namespace) -> None:
    """Without its modules a resumed run could silently get another mapper or optimizer."""
    flags = _missing_imports(folder, args)
    if flags:
        raise InputError(f"The run in {folder} was started with {flags}. Add that to resume it.")


def with_hints(message: str, args: argparse.Namespace) -> str:
    folder = folder_of_run(args)
    flags = _missing_imports(folder, args)
    if flags and flags not in message:
        message += f" The run was started with {flags}, which this command may need too."
    is_of_weights = "MODEL.WEIGHTS" in message or "init_checkpoint" in message
    if folder and is_of_weights and getattr(args, "eval_only", False) and not args.resume:
        message += " To evaluate the run's own checkpoint, add --resume."
    return message
