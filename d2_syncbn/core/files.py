"""Writing files so that a kill or a full disk cannot damage them."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO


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
