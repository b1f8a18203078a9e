"""Noticing ranks that draw different epochs, through the process group's store."""

import hashlib
import numbers
import os
import traceback
from collections import Counter
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves
from torch.utils.data import get_worker_info

from ..comm.collectives import get_rank, get_world_size
from ..errors import InputError

_COMPARED_ITEMS = 4096

_built: Counter[str] = Counter()


def _digest(value: object) -> str:
    return hashlib.blake2b(repr(value).encode(), digest_size=12).hexdigest()


def _comparable(item: Any) -> object:
    """What of an item is the same on all machines. A folder or an object's address is not."""
    if isinstance(item, numbers.Integral):
        return int(item)
    if isinstance(item, torch.Tensor):
        return item.tolist()
    return os.path.basename(item) if isinstance(item, str | os.PathLike) else None


class Agreement:
    """Compares the start of a sampler's first epoch with that of the first rank to draw it.

    No rank waits for another. Samplers count as the same one if the same calls have built them, so
    one that only some ranks have is compared with no other.
    """

    def __init__(self, sampler: Any) -> None:
        calls = [(frame.f_code.co_name, line) for frame, line in traceback.walk_stack(None)]
        origin = _digest((type(sampler).__name__, calls))
        _built[origin] += 1
        self._key = f"d2_syncbn/sampler/{origin}/{_built[origin]}"
        self._is_checked = False

    def check(self, epoch_items: Any, seed: int, epoch: int) -> None:
        if self._is_checked or get_world_size() == 1 or get_worker_info() is not None:
            return
        items = tree_leaves(list(epoch_items[:_COMPARED_ITEMS]))
        own = _digest([seed, *map(_comparable, items)])
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT")  # torchrun keeps its store
        first = own
        with suppress(dist.DistError):  # the rank that held the store has finished
            store = dist.distributed_c10d._get_default_store()
            first = store.compare_set(f"{self._key}/{epoch}/{attempt}", "", own).decode()
        if first != own:
            raise InputError(
                f"Rank {get_rank()} draws another epoch than the other ranks, so some samples "
                "would be lost and others repeated. The sampler was built differently on each "
                "rank, as by a randperm under the rank's own seed. Build it from the same values "
                "and the same seed on all ranks, and leave the shuffling to its __iter__."
            )
        self._is_checked = True
