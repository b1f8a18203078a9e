"""The Python half of the simulated device. Importing it completes ``torch.cuda``.

``counters()`` gives this process's allocated and peak bytes, host syncs, operator calls, emptied
caches, and its copies and bytes to and from the host. These variables set the device up:

- SIMULATED_CUDA_GIB is the size of a card, which all processes share.
- SIMULATED_CUDA_CARDS is the file that holds their shares. Name a new one for `peaks` to read.
"""

from . import backends, operators  # noqa: F401
from .runtime import counters, peaks

__all__ = ["counters", "peaks"]
