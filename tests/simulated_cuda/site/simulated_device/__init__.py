"""The Python half of the simulated device. Importing it completes ``torch.cuda``.

``counters()`` gives this process's allocated and peak bytes, host syncs and operator calls.
"""

from . import backends, operators  # noqa: F401
from .runtime import counters

__all__ = ["counters"]
