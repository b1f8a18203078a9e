"""Installing the exact backend. This is the one module that changes torch's tables of groups."""

import ctypes
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from ..comm.collectives import PLAIN, is_exact, quiet_gloo, transfer_world_state
from ..memory.memory_table import RankEntry, SharedMemoryTable
from ..memory.sharing import share_gpus
from .group import ExactGroup
from .shared import share_memory

# Decides, when the default group is made, whether NCCL may carry it. Only `run` has one.
WorldPolicy = Callable[[dist.Store, int, int], bool]


def _make_exact(carrier: Any, name: str) -> ExactGroup:
    """Put an exact group in the carrier's place in torch's tables, under the backend ``name``."""
    group = ExactGroup(carrier)
    tables: Any = c10d._world
    for table in ("pg_map", "pg_names", "pg_group_ranks", "pg_backend_config", "pg_to_tag"):
        entries = getattr(tables, table)
        if carrier in entries:
            entries[group] = entries.pop(carrier)
    _, store = tables.pg_map[group]
    tables.pg_map[group] = (name, store)
    for listed in tables.tags_to_pg.values():
        listed[:] = [group if other is carrier else other for other in listed]
    c10d._unregister_process_group(tables.pg_names[group])
    c10d._register_process_group(tables.pg_names[group], group)
    return group


def _share_gpus_in(world: ExactGroup) -> None:
    """Let the ranks of each machine take turns on its GPUs. Under NCCL each has its own."""
    memory_table = None
    if not world.transport.has_nccl:
        rank = world.rank()
        shared = share_memory(world.transport.stack, rank, world.size() * ctypes.sizeof(RankEntry))
        if shared is not None and len(shared.ranks) > 1:
            memory_table = SharedMemoryTable(
                shared.memory, len(shared.ranks), shared.ranks.index(rank)
            )
    share_gpus(memory_table)


def _keep_batches_grouped() -> None:
    """torch 2.10 groups a batch of sends only for its own class, and NCCL would hang in a ring."""
    original = c10d.batch_isend_irecv

    @functools.wraps(original)
    def batch(p2p_op_list: list[Any]) -> list[Any]:
        c10d._check_p2p_op_list(p2p_op_list)
        group: Any = p2p_op_list[0].group or dist.group.WORLD
        tensor = p2p_op_list[0].tensor
        if not is_exact(group):
            return original(p2p_op_list)
        is_grouped = group.transport.is_on_nccl(tensor)
        if is_grouped:
            group.transport.carrier._start_coalescing(tensor.device)
        works = [op.op(op.tensor, op.peer, group, op.tag) for op in p2p_op_list]
        return [group.transport.carrier._end_coalescing(tensor.device)] if is_grouped else works

    c10d.batch_isend_irecv = dist.batch_isend_irecv = batch


@functools.cache
def make_new_groups_exact(may_use_nccl: WorldPolicy | None) -> None:
    """``init_process_group`` and ``new_group`` both pass through this helper."""
    original: Any = c10d._new_process_group_helper
    signature = inspect.signature(original)

    @functools.wraps(original)
    def new_group(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        asked = given["backend"]
        world: Any = dist.group.WORLD
        if world is None and may_use_nccl is not None and asked != "mpi":
            on_nccl = may_use_nccl(given["store"], given["group_rank"], given["group_size"])
        elif is_exact(world) and given.get("group_desc") != PLAIN:
            on_nccl = world.transport.has_nccl
        else:
            return original(*args, **kwargs)
        if not on_nccl:
            given["backend"] = dist.Backend("gloo")
            given.pop("backend_options", None)
            given.pop("pg_options", None)  # their name in older versions of torch
        given.pop("device_id", None)  # it would make later groups split off NCCL's communicator
        with quiet_gloo():
            group, store = original(**given)
        if isinstance(group, dist.ProcessGroup) and not is_exact(group):
            group = _make_exact(group, asked)
            if world is None:
                _share_gpus_in(group)
        return group, store

    c10d._new_process_group_helper = new_group
    _keep_batches_grouped()


def use_exact_backend() -> None:
    """Make the default process group exact, and all groups that are made from now on."""
    if dist.is_initialized() and not is_exact(dist.group.WORLD):
        make_new_groups_exact(None)
        group = _make_exact(dist.group.WORLD, dist.get_backend())
        transfer_world_state(group)
        dist.group.WORLD = group
        _share_gpus_in(group)
