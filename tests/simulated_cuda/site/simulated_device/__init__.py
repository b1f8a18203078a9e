"""The Python half of the simulated device. Importing it completes ``torch.cuda``.

It has errors for mixed devices and for use after a fork, a current device for each thread, CUDA's
autocast, generators, gradient scaler and deterministic mode, a card's memory that processes share,
and an "nccl" that takes only CUDA tensors and one rank a device. It lacks a GPU's speed, rounding
and atomic adds, streams that run ahead of the host, cuDNN, contexts, the allocator's slack, CUDA
graphs, and a real NCCL, which may wait in silence.

``counters()`` gives this process's allocated and peak bytes, host syncs, operator calls, emptied
caches, and its copies and bytes to and from the host. These variables set the device up:

- SIMULATED_CUDA_GIB is the size of a card, which all processes share.
- SIMULATED_CUDA_CARDS is the file that holds their shares. Name a new one for `peaks` to read.
"""

from . import backends, operators  # noqa: F401
from .runtime import counters, peaks

__all__ = ["counters", "peaks"]
