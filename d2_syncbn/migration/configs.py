"""The keys that are gone, and that the dumped configs of earlier releases still have."""

from collections.abc import Callable
from typing import Any

from detectron2.config import CfgNode

from ..core.errors import InputError

# Format versions 1 to 3 act on these switches. Each maps to the key that replaced it.
_RANK_INVARIANT = {
    "SOLVER.RANK_INVARIANT": "SOLVER.VIRTUAL_RANKS",
    "train.rank_invariant": "train.virtual_ranks",
}


def add_removed_keys(cfg: CfgNode) -> None:
    """Let ``cfg`` merge a dump that has them."""
    cfg.SOLVER.setdefault("RANK_INVARIANT", False)
    # yacs then passes over the key of version 4. Its own method refuses a second call.
    vars(cfg)[CfgNode.DEPRECATED_KEYS].add("SOLVER.VIRTUAL_RANKS_AS")


def check_removed_keys(get: Callable[[str], Any]) -> None:
    """Refuse to train with a switch that no longer acts. ``get`` reads a dotted key."""
    for key, successor in _RANK_INVARIANT.items():
        if get(key):
            raise InputError(
                f"{key} has been removed, since its runs still drifted apart. Set it to False, and "
                f"{successor} to the recipe's number of GPUs."
            )


def upgrade_loader_config(node: Any) -> None:
    """Format version 2 has dumped ``build_train_loader`` with an argument that is gone."""
    node.pop("virtual_ranks", None)
