"""Meeting the job's other ranks in its key-value store, before there is a process group."""

import json
import time
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from ..core.errors import InputError
from .cluster import Place


def connect(place: Place, timeout: timedelta) -> dist.Store:
    """A new connection to the job's store. Every rank must call this."""
    store, _, _ = next(dist.rendezvous(place.url, place.rank, place.world_size, timeout=timeout))
    # Older versions of torch prefix the keys with torchrun's restart count; see `agree_on_prefix`.
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    store.set_timeout(timeout)
    return store


def agree_on_prefix(store: dist.Store, place: Place, timeout: timedelta) -> str:
    """A key prefix that no earlier start of this job has used. Every rank must call this.

    torchrun keeps its store when it restarts the ranks, and its restart count differs between
    machines. So each rank draws a new ticket number, and rank 0 answers every ticket with its own.
    """
    tickets = dist.PrefixStore("d2_syncbn/tickets", store)
    ticket = tickets.add("drawn", 1)
    if place.rank != 0:
        prefix = tickets.get(str(ticket)).decode()
        store.add(f"{prefix}/arrived", 1)
        return prefix
    prefix = f"d2_syncbn/{ticket}"
    answered = 0
    deadline = time.monotonic() + timeout.total_seconds()
    while True:
        arrived = 1 + store.add(f"{prefix}/arrived", 0)
        if arrived >= place.world_size:
            return prefix
        if time.monotonic() > deadline:
            raise InputError(
                f"Only {arrived} of {place.world_size} ranks joined the job at {place.url} in "
                f"{timeout.total_seconds():g} s. See the logs of the other machines."
            )
        drawn = tickets.add("drawn", 0)
        for number in range(answered + 1, drawn + 1):
            tickets.set(str(number), prefix)
        answered = drawn
        time.sleep(0.02)


def exchange(store: dist.Store, place: Place, value: Any) -> list[Any]:
    """Every rank's JSON ``value``. Every rank must call this, once."""
    store.set(f"device/{place.rank}", json.dumps(value))
    return [json.loads(store.get(f"device/{rank}")) for rank in range(place.world_size)]
