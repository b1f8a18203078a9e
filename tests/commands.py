"""Running d2-syncbn commands in real child processes."""

import os
import signal
import socket
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from detectors import tiny_options
from ranks import CONTEXT

from d2_syncbn.cli import main


def _launcher(entry, argv, log, env, prepare):
    os.setsid()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.environ.update(env)
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    sys.stdout.reconfigure(line_buffering=True)
    if prepare is not None:
        prepare()
    sys.exit(entry(argv))


class Command:
    """A launcher in a session of its own. It calls ``prepare()`` and then ``entry(argv)``."""

    def __init__(self, *argv, env=None, prepare=None, entry=main):
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        arguments = (entry, [str(word) for word in argv], self._log.name, env or {}, prepare)
        self._process = CONTEXT.Process(target=_launcher, args=arguments)
        self._process.start()
        self.pid = self._process.pid

    @property
    def output(self):
        return Path(self._log.name).read_text()

    @property
    def last_line(self):
        return self.output.strip().splitlines()[-1]

    def wait_for(self, text, timeout=90):
        deadline = time.monotonic() + timeout
        while text not in self.output:
            if not self._process.is_alive() or time.monotonic() > deadline:
                self.finish(0, timeout=0)
                assert text in self.output, self.output[-3000:]
            time.sleep(0.02)

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with suppress(OSError, psutil.Error):
                if os.getsid(process.pid) == self.pid and process.status() != "zombie":
                    found.append(process)
        return found

    def finish(self, status=0, timeout=120):
        """Check the exit status, and that the launcher left no process behind."""
        self._process.join(timeout)
        deadline = time.monotonic() + 5
        while (left := self.processes()) and time.monotonic() < deadline:
            time.sleep(0.05)
        for process in left:
            with suppress(psutil.Error):
                process.kill()
        assert self._process.exitcode == status, self.output[-5000:]
        assert not left
        return self


def train_command(data, output, *overrides, flags=(), ranks=2, **options):
    config = ("--config-file", "demo_R_50_C4_narrow.yaml", "--num-gpus", ranks)
    return Command("train", *config, *flags, *tiny_options(data, output), *overrides, **options)


def torchrun(argv):
    from torch.distributed.run import main

    main(argv)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
