"""All that ``d2-syncbn run`` replaces in other packages. docs/run.md has the same list.

Every Python process of the command imports this file, so it imports nothing slow.
"""

import sys
from importlib import import_module
from types import ModuleType

from ..options import choose_gpus, current_options, requested_visible_devices
from . import seeds

# For each module of another package, our module and the function that is called with it.
WATCHED = {
    "random": "seeds.patch_random",
    "numpy.random": "seeds.patch_numpy",
    "multiprocessing.spawn": "seeds.patch_spawn",
    "detectron2.utils.env": "seeds.patch_detectron2",
    "torch": "startup.patch_torch",
    "torch.distributed.fsdp": "entry_points.patch_fsdp",
    "torchvision": "determinism.patch_torchvision",
    "detectron2.layers": "determinism.patch_detectron2",
    "detectron2.engine.hooks": "startup.patch_detectron2_hooks",
}


def after_import(module: ModuleType) -> None:
    ours, _, function = WATCHED[module.__name__].partition(".")
    getattr(import_module(f".{ours}", __name__), function)(module)


def start() -> None:
    choose_gpus(current_options(), requested_visible_devices())
    if current_options().seed is not None:
        seeds.start()
    for name in WATCHED.keys() & sys.modules.keys():  # a .pth file may have imported them
        after_import(sys.modules[name])
