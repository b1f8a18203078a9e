"""What the fork server runs when it starts. Nothing else may import this."""

import gc
import json
import os
import signal
from importlib import import_module

import numpy as np
import torch

from .failure import STOP_SIGNALS
from .fork_server import RESTORED, set_variables
from .parent import exit_with_parent

_SERVER = os.getpid()


def _become_like_a_new_interpreter() -> None:
    if os.getppid() == _SERVER:  # and not a loader's worker
        np.random.seed()
        torch.default_generator.seed()
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)


exit_with_parent(os.getppid())
for _number in STOP_SIGNALS:  # SLURM signals every process, and the ranks need time to save
    signal.signal(_number, signal.SIG_IGN)
# Without an answer from NVML, these imports would start CUDA, which a fork could then not use.
if not torch.backends.cuda.is_built() or torch.cuda._device_count_nvml() >= 0:
    for _name in ("torch._dynamo", "detectron2.engine"):
        import_module(_name)
set_variables(json.loads(os.environ[RESTORED]))
os.register_at_fork(after_in_child=_become_like_a_new_interpreter)
gc.freeze()  # a collection would otherwise copy all this memory into each rank
