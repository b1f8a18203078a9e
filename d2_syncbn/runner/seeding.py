"""--seed: giving each process of a command its own repeatable random numbers."""

import multiprocessing
import os
import random

import numpy as np
import torch


class Seeder:
    """Seeds the global generators at the start. A seed that the command then sets has its way."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._given: list[object] = []

    def seed_for(self, *parts: object) -> int:
        return random.Random(repr((self._seed, *parts))).getrandbits(31)

    def _states(self) -> list[object]:
        return [random.getstate(), repr(np.random.get_state()), torch.initial_seed()]

    def seed_process(self) -> None:
        """torchrun tells its processes apart by RANK, and multiprocessing by their names."""
        seed = self.seed_for(os.environ.get("RANK"), multiprocessing.current_process().name)
        random.seed(seed)
        np.random.seed(seed)
        torch.manual_seed(seed)
        self._given = self._states()
        # Python reseeds this one from the system in a forked child.
        parent = [random.getstate()]
        os.register_at_fork(
            before=lambda: parent.append(random.getstate()),
            after_in_parent=parent.pop,
            after_in_child=lambda: random.setstate(parent.pop()),
        )

    def seed_rank(self, rank: int) -> None:
        """Processes that a shell has started differ only once they know their ranks."""
        seeders = [random.seed, np.random.seed, torch.manual_seed]
        for seeder, now, given in zip(seeders, self._states(), self._given):
            if now == given:
                seeder(self.seed_for("rank", rank))  # type: ignore[operator]
