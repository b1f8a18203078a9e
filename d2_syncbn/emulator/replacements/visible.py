"""CUDA_VISIBLE_DEVICES: the command chooses among the GPUs that it believes in."""

import os
from typing import Any

import torch

from ..options import TRANSLATED, VISIBLE, Options, asked_gpus, visible_gpus
from .patching import replace


def _show(value: str | None) -> None:
    if value is None:
        os.environ.pop(VISIBLE, None)
    else:
        os.environ[VISIBLE] = value


class Visible:
    """``os.environ`` keeps the command's value, and the C library, which CUDA asks, gets ours.

    Attributes:
        count: how many GPUs the command sees.
        real_count: how many CUDA sees.
    """

    def __init__(self, options: Options) -> None:
        self._options = options
        self._choose(asked_gpus())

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
        ranks = self._options.ranks
        numbers = list(range(ranks)) if asked is None else []
        for word in (asked or "").split(","):
            if not word.strip().isdigit() or int(word) >= ranks:
                break  # as CUDA does
            numbers.append(int(word))
        gpus = self._options.gpus
        chosen = dict.fromkeys(gpus[number % len(gpus)] for number in numbers if gpus)
        variables = visible_gpus(chosen, asked)
        self.count = len(numbers)
        self.real_count = len(chosen)
        self._asked = asked
        self._real = variables[VISIBLE]
        os.environ[TRANSLATED] = variables[TRANSLATED]
        _show(asked)
        os.putenv(VISIBLE, self._real)
