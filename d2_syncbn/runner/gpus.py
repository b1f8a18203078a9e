"""Which real GPU stands for each GPU that the command believes in."""

import json
import os
from collections.abc import Callable
from typing import Any

import torch

from .request import TRANSLATED, VISIBLE, RunRequest, visible_gpus


class GPUs:
    """The command's GPU n is the real GPU n modulo their number, or the CPU if there is none.

    Args:
        count_real: torch's own ``device_count``.
    """

    def __init__(self, request: RunRequest, count_real: Callable[[], int]) -> None:
        self._request = request
        self._count_real = count_real

    def count(self) -> int:
        """How many GPUs the command sees.

        A command that sets CUDA_VISIBLE_DEVICES chooses among the GPUs that it believes in. This
        translates the variable, which CUDA reads only when it starts.
        """
        asked = os.environ.get(VISIBLE)
        if asked is None:
            return self._request.ranks
        known, count = json.loads(os.environ.get(TRANSLATED, "[null, 0]"))
        if asked == known:
            return count
        numbers = []
        for word in asked.split(","):
            if not word.strip().isdigit() or int(word) >= self._request.ranks:
                break  # as CUDA does
            numbers.append(int(word))
        real = self._request.gpus
        chosen = dict.fromkeys(real[number % len(real)] for number in numbers if real)
        os.environ.update(visible_gpus(chosen, len(numbers)))
        return len(numbers)

    def real_count(self) -> int:
        self.count()  # which translates CUDA_VISIBLE_DEVICES before CUDA reads it
        return self._count_real()

    def real(self, device: Any) -> Any:
        """The real form of a device, its name or a GPU's number. All else stays as it is."""
        if isinstance(device, str) and device.startswith("cuda"):
            return str(self.real(torch.device(device)))
        is_number = isinstance(device, int) and not isinstance(device, bool) and device >= 0
        if not is_number and not (isinstance(device, torch.device) and device.type == "cuda"):
            return device
        index = device if is_number else device.index
        if index is not None and index >= self.count():
            raise RuntimeError(
                f"The command uses GPU {index}, and `d2-syncbn run` shows it {self.count()}. Give "
                "--num-ranks the number of GPUs that the command was written for."
            )
        real_count = self.real_count()
        if not real_count:
            return torch.device("cpu")
        if index is None:
            return device
        return index % real_count if is_number else torch.device("cuda", index % real_count)
