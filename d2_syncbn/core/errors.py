"""Errors that the user can fix, and the pieces of their messages."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

Check = Callable[[], object]


class InputError(ValueError):
    """Bad input. The message gives the cause and the way out, so commands print no traceback."""


class Diverged(InputError, FloatingPointError):
    """The loss or the weights are not finite. detectron2's trainers raise the second base."""


class VirtualRanksRequested(InputError):
    """The job lacks a process for each virtual rank. Our launcher answers by starting them."""

    def __init__(self, count: int) -> None:
        super().__init__(count)
        self.count = count

    def __str__(self) -> str:
        return (
            f"The config has {self.count} virtual ranks, and d2_syncbn's launcher must start their "
            "processes. Move the script's work into a function, and start it with "
            "`d2_syncbn.launch(main, num_gpus, args=(cfg,))`, also under torchrun or srun."
        )


class PeerError(RuntimeError):
    """Raised on the other ranks when one rank has failed."""


class PeerInputError(InputError, PeerError):
    """Raised on the other ranks when one rank has raised an `InputError`."""


def problems_of(checks: Iterable[Check]) -> list[str]:
    problems = []
    for check in checks:
        try:
            check()
        except InputError as problem:
            problems.append(str(problem))
    return list(dict.fromkeys(problems))


def format_list(items: Iterable[object], limit: int = 5) -> str:
    """List the first ``limit`` items and count the rest."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def check_version(state: Mapping[str, Any], supported: int, what: str) -> None:
    """Refuse saved state that this release cannot read."""
    if state.get("version") != supported:
        raise InputError(
            f"The saved state of {what} has format version {state.get('version')}, and this "
            f"release reads version {supported}. Upgrade d2_syncbn, or check where it came from."
        )
