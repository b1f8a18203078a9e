"""Starting ranks from a server that has imported torch and detectron2 once, and has not used CUDA.

Each job has a server of its own, since a process inherits its server's variables and streams.
"""

import json
import multiprocessing
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing import forkserver
from typing import Any

# The variables that the server has only for its imports, with the values that the ranks get.
RESTORED = "D2_SYNCBN_RESTORED"


@contextmanager
def process_context(start_method: str, count: int) -> Iterator[Any]:
    """multiprocessing's context for ``count`` ranks. A fork server is a faster form of "spawn"."""
    server: Any = forkserver._forkserver
    is_free = server._forkserver_pid is None  # a script may have its own
    is_under_run = "D2_SYNCBN_RUN" in os.environ  # which seeds each new interpreter
    if (
        start_method != "spawn"
        or count < 2
        or sys.platform != "linux"
        or is_under_run
        or not is_free
    ):
        yield multiprocessing.get_context(start_method)
        return
    preloaded = server._preload_modules
    server.set_forkserver_preload([f"{__package__}.preload"])
    try:
        _start(server)
        yield multiprocessing.get_context("forkserver")
    finally:
        server.set_forkserver_preload(preloaded)
        if server._forkserver_pid is not None:
            os.kill(server._forkserver_pid, signal.SIGKILL)
            server._stop()


def _start(server: Any) -> None:
    variables = {
        "PYTHONPATH": os.pathsep.join(sys.path),  # older Pythons do not pass it on
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # or an import's is_available would start CUDA
    }
    before = {name: os.environ.get(name) for name in (*variables, RESTORED)}
    os.environ.update(variables)
    os.environ[RESTORED] = json.dumps(before)
    try:
        server.ensure_running()
    finally:
        set_variables(before)


def set_variables(values: dict[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
