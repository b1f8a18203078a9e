"""Meeting the other ranks in the job's store, before there is a process group."""

import time
from datetime import timedelta

import torch.distributed as dist

from ..core.errors import InputError
from .cluster import Place


def connect(place: Place, timeout: timedelta) -> dist.Store:
    """A new connection to the job's store. Every rank must call this."""
    store = next(dist.rendezvous(place.url, place.rank, place.world_size, timeout=timeout))[0]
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
    prefix, answered = f"d2_syncbn/{ticket}", 0
    deadline = time.monotonic() + timeout.total_seconds()
    while (arrived := 1 + store.add(f"{prefix}/arrived", 0)) < place.world_size:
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
    return prefix


def claim_gpu(store: dist.Store, rank: int, uuid: str) -> None:
    """Refuse a GPU that another rank has claimed, since NCCL cannot share one."""
    owner = int(store.compare_set(f"gpu/{uuid}", "", str(rank)))
    if owner != rank:
        raise InputError(
            f"Ranks {owner} and {rank} were both given GPU {uuid}. Start one rank for each GPU, "
            "and check CUDA_VISIBLE_DEVICES. SOLVER.VIRTUAL_RANKS runs more ranks on fewer GPUs."
        )
