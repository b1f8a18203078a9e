"""Starting the ranks of a GPU job, which here stop before they would use a GPU."""

import argparse
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from d2_syncbn.launcher.fork_server import process_context

from .timing import compare

RANKS = 4


def _rank() -> None:
    for name in ("d2_syncbn.engine.trainer", "torch._dynamo"):  # an optimizer imports the second
        import_module(name)


def _start(context: Any) -> None:
    ranks = [context.Process(target=_rank) for _ in range(RANKS)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
        assert rank.exitcode == 0


def _from_server() -> None:
    with process_context("spawn", RANKS) as context:
        _start(context)


def rows(args: argparse.Namespace, folder: Path) -> list[list[str]]:
    work = f"starting {RANKS} ranks as for GPUs"
    return [compare(work, "spawning", _from_server, lambda: _start(get_context("spawn")), rounds=2)]
