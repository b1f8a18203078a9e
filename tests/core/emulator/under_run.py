"""Starting `d2-syncbn run` in a test."""

import os
import re
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
TORCHRUN = (sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1")
REPEATABLY = ("--seed", 0, "--deterministic")


def start(*command, flags=(), ranks=3, **env):
    words = [sys.executable, "-m", "d2_syncbn", "run", "--num-ranks", ranks, *flags, "--", *command]
    return start_plainly(*words, **env)


def start_plainly(*words, **env):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    words = list(map(str, words))
    return subprocess.Popen(words, env=os.environ | env, start_new_session=True, **pipes)


def finish(process, status=0):
    output = process.communicate(timeout=240)[0]
    assert process.returncode == status, output
    assert "Exception ignored" not in output, output
    return output


def fingerprint(output):
    return re.fullmatch(r"The fingerprint .* is (\w{12})\.", output.splitlines()[-1])[1]
