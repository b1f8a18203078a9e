"""The mathematics and the collectives. Nothing here imports detectron2 or sees a cfg."""

import os
from importlib import import_module

from ..migration.moved_names import add_moved_modules

add_moved_modules(__name__)

if "D2_SYNCBN_RUN" in os.environ:
    # Under `d2-syncbn run`, importing torch loads modules of ours, which must not be half loaded.
    import_module("torch")
