"""Meeting the job's other ranks in its key-value store, before there is a process group."""

import json
import time
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from ..core.errors import InputError
from .cluster import RankInfo


def connect(rank_info: RankInfo, timeout: timedelta) -> dist.Store:
    """A new connection to the job's store. Every rank must call this."""
    store, _, _ = next(
        dist.rendezvous(rank_info.url, rank_info.rank, rank_info.world_size, timeout=timeout)
    )
    # Older versions of torch prefix the keys with torchrun's restart count; see `agree_on_prefix`.
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    store.set_timeout(timeout)
    return store


def agree_on_prefix(store: dist.Store, rank_info: RankInfo, timeout: timedelta) -> str:
    """A key prefix that no earlier start of this job has used. Every rank must call this.

    torchrun keeps its store when it restarts the ranks, and its restart count differs between
    machines. So each rank draws a new ticket number, and rank 0 answers every ticket with its own.
    """
    tickets = dist.PrefixStore("d2_syncbn/tickets", store)
    ticket = tickets.add("drawn", 1)
    if rank_info.rank != 0:
        prefix = tickets.get(str(ticket)).decode()
        store.add(f"{prefix}/arrived", 1)
        return prefix
    prefix = f"d2_syncbn/{ticket}"
    answered = 0
    deadline = time.monotonic() + timeout.total_seconds()
    while True:
        arrived = 1 + store.add(f"{prefix}/arrived", 0)
        if arrived >= rank_info.world_size:
            return prefix
        if time.monotonic() > deadline:
            raise InputError(
                f"Only {arrived} of {rank_info.world_size} ranks joined the job at {rank_info.url} "
                f"in {timeout.total_seconds():g} s. See the logs of the other machines."
            )
        drawn = tickets.add("drawn", 0)
        for number in range(answered + 1, drawn + 1):
            tickets.set(str(number), prefix)
        answered = drawn
        time.sleep(0.02)


def exchange(store: dist.Store, rank_info: RankInfo, value: Any) -> list[Any]:
    """Every rank's JSON ``value``. Every rank must call this, once."""
    store.set(f"device/{rank_info.rank}", json.dumps(value))
    return [json.loads(store.get(f"device/{rank}")) for rank in range(rank_info.world_size)]
