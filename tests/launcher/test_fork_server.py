"""A rank from the fork server is like one that was spawned."""

import os
import signal
import sys
from multiprocessing import get_context
from types import SimpleNamespace

import numpy as np
import torch
from commands import Command

from d2_syncbn.launcher.fork_server import process_context


def _report(queue):
    draws = np.random.rand(), torch.rand(()).item()
    handler = signal.getsignal(signal.SIGTERM)
    queue.put(
        SimpleNamespace(
            draws=draws, variables=dict(os.environ), handler=handler, parent=os.getppid()
        )
    )
    sys.exit(3)


def _start_two(argv):
    queue = get_context("spawn").SimpleQueue()
    with process_context("spawn", 2) as context:
        ranks = [context.Process(target=_report, args=(queue,)) for _ in range(2)]
        for rank in ranks:
            rank.start()
        first, second = queue.get(), queue.get()
        for rank in ranks:
            rank.join()
    assert [rank.exitcode for rank in ranks] == [3, 3]
    assert not set(first.draws) & set(second.draws)
    assert first.variables["PYTORCH_NVML_BASED_CUDA_CHECK"] == "0"
    assert first.handler == signal.SIG_DFL
    assert first.parent != os.getpid()


def _in_new_interpreter(argv):
    code = "import test_fork_server; test_fork_server._start_two([])"
    os.execve(sys.executable, [sys.executable, "-c", code], os.environ)


def test_ranks_have_their_own_seeds_and_the_launchers_variables_and_no_server_is_left():
    env = {"PYTHONPATH": os.pathsep.join(sys.path), "PYTORCH_NVML_BASED_CUDA_CHECK": "0"}
    Command(entry=_in_new_interpreter, env=env).finish()
