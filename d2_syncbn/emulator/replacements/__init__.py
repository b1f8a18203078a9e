"""All that ``d2-syncbn run`` replaces in other packages. docs/run.md has the same list.

Every Python process of the command imports this file, so it imports nothing slow.
"""

import sys
from importlib import import_module
from types import ModuleType

from ..options import asked_gpus, choose_gpus, current_options
from . import seeds

# For each module of another package, our module and the function that is called with it.
WATCHED = {
    "random": "seeds.in_random",
    "numpy.random": "seeds.in_numpy",
    "multiprocessing.spawn": "seeds.in_spawn",
    "detectron2.utils.env": "seeds.in_detectron2",
    "torch": "startup.in_torch",
    "torch.distributed.fsdp": "entry_points.in_fsdp",
    "torchvision": "determinism.in_torchvision",
    "detectron2.layers": "determinism.in_detectron2",
    "detectron2.engine.hooks": "startup.in_detectron2_hooks",
}


def after_import(module: ModuleType) -> None:
    ours, _, function = WATCHED[module.__name__].partition(".")
    getattr(import_module(f".{ours}", __name__), function)(module)


def start() -> None:
    choose_gpus(current_options(), asked_gpus())
    if current_options().seed is not None:
        seeds.start()
    for name in WATCHED.keys() & sys.modules.keys():  # a .pth file may have imported them
        after_import(sys.modules[name])
