"""CUDA_VISIBLE_DEVICES: the command chooses among the GPUs that it believes in."""

import os
from typing import Any

import torch

from ..options import VISIBLE, Options, choose_gpus, real_visible_devices, requested_visible_devices
from .patching import replace


class VisibleDevices:
    """Keeps torch's view of the variable up to date until CUDA starts.

    Attributes:
        count: how many GPUs the command sees.
        real_count: how many CUDA sees.
    """

    def __init__(self, options: Options) -> None:
        self._options = options
        self._choose(requested_visible_devices())

        @replace(torch.cuda, "_parse_visible_devices")
        def parse(original: Any) -> Any:
            self.update()
            os.environ[VISIBLE] = self._real
            try:
                return original()
            finally:
                self._choose(self._asked)

        @replace(torch.cuda, "_lazy_init")
        def start_cuda(original: Any) -> None:
            self.update()
            original()

    def update(self) -> None:
        """Follow a change of the variable. CUDA reads it only when it starts."""
        if not torch.cuda.is_initialized():
            self._choose(os.environ.get(VISIBLE))

    def _choose(self, asked: str | None) -> None:
        choice = choose_gpus(self._options, asked)
        self.count = choice.virtual_count
        self.real_count = len(choice.real)
        self._asked = asked
        self._real = real_visible_devices(choice.real)
