"""The registry behind MODEL.SYNC_BN.GROUP, which says which ranks pool their statistics."""

from collections import Counter

import torch.distributed as dist
from detectron2.config import CfgNode, configurable
from detectron2.utils.registry import Registry
from torch.distributed import ProcessGroup

from .compat import get_logger, machines
from .config import editable_copy, look_up
from .core.comm.collectives import all_gather_objects, get_world_size
from .core.comm.groups import check_group_size, new_sync_group, require_virtual_ranks
from .core.errors import InputError

logger = get_logger(__name__)

SYNC_GROUP_REGISTRY = Registry("SYNC_GROUP")
SYNC_GROUP_REGISTRY.__doc__ = """
Groups for MODEL.SYNC_BN.GROUP. An entry is called as ``entry(cfg)`` on every rank, and returns
that rank's process group, usually from `new_sync_group`.
"""


@SYNC_GROUP_REGISTRY.register()
def World(cfg: CfgNode | None = None) -> ProcessGroup | None:
    """All ranks."""
    return new_sync_group()


@SYNC_GROUP_REGISTRY.register()
def Node(cfg: CfgNode | None = None) -> ProcessGroup | None:
    """The ranks of one machine."""
    if cfg is not None and editable_copy(cfg).SOLVER.VIRTUAL_RANKS:
        raise InputError(
            "'Node' groups depend on the machines, and a run on virtual ranks must not. Use "
            "'Contiguous' groups, with the size of the recipe's machines."
        )
    return new_sync_group(ranks=machines())


def _group_size(cfg: CfgNode) -> dict[str, int]:
    size = editable_copy(cfg).MODEL.SYNC_BN.GROUP_SIZE
    check_group_size(size, get_world_size(), "MODEL.SYNC_BN.GROUP_SIZE")
    return {"group_size": size}


@SYNC_GROUP_REGISTRY.register()
@configurable(from_config=_group_size)
def Contiguous(group_size: int) -> ProcessGroup | None:
    """``group_size`` consecutive ranks."""
    return new_sync_group(group_size)


def build_sync_group(cfg: CfgNode) -> ProcessGroup | None:
    """This rank's group for MODEL.SYNC_BN.GROUP. Every rank must call this."""
    cfg = editable_copy(cfg)
    options = cfg.MODEL.SYNC_BN
    if options.GROUP_SIZE and options.GROUP in ("World", "Node"):
        logger.warning(
            f"MODEL.SYNC_BN.GROUP_SIZE is ignored, because GROUP is {options.GROUP!r}. Set GROUP "
            "to 'Contiguous' to use it."
        )
    entry = look_up(SYNC_GROUP_REGISTRY, options.GROUP, "MODEL.SYNC_BN.GROUP")
    if entry is not World:
        require_virtual_ranks(cfg.SOLVER.VIRTUAL_RANKS)
    group = entry(cfg)
    if get_world_size() > 1:
        _warn_if_uneven(group)
    return group


def _warn_if_uneven(group: ProcessGroup | None) -> None:
    machine_of = {rank: n for n, ranks in enumerate(machines()) for rank in ranks}
    mine = tuple(dist.get_process_group_ranks(group or dist.group.WORLD))
    for ranks in sorted(set(all_gather_objects(mine))):
        shares = list(Counter(machine_of[rank] for rank in ranks).values())
        if len(set(shares)) > 1:
            logger.warning(
                f"The SyncBN group of ranks {list(ranks)} straddles machines unevenly, with "
                f"{shares} ranks on each, so its every layer waits for the network. Use 'Node' "
                "groups, or a size that divides the ranks of a machine."
            )
            return
