"""A rank from the fork server is like one that was spawned."""

import os
import signal
import sys
from multiprocessing import get_context

import numpy as np
import torch
from commands import Command

from d2_syncbn.launcher.fork_server import process_context


def _report(queue):
    draws = np.random.rand(), torch.rand(()).item()
    queue.put((draws, dict(os.environ), signal.getsignal(signal.SIGTERM), os.getppid()))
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
    assert not set(first[0]) & set(second[0])
    assert "PYTORCH_NVML_BASED_CUDA_CHECK" not in first[1]
    assert first[2] == signal.SIG_DFL
    assert first[3] != os.getpid()


def _in_new_interpreter(argv):
    code = "import test_fork_server; test_fork_server._start_two([])"
    os.execve(sys.executable, [sys.executable, "-c", code], os.environ)


def test_ranks_have_their_own_seeds_and_the_launchers_variables_and_no_server_is_left():
    Command(entry=_in_new_interpreter, env={"PYTHONPATH": os.pathsep.join(sys.path)}).finish()
