"""The settings that a resumed run must share with the saved one."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from ...compat import get_logger
from ...core.batch_norm.paths import kernels_in_use
from ...core.comm import collectives as comm
from ...core.errors import InputError
from ...core.state.definition import rank_local_state
from ...data.classes import check_class_order
from ...recipe import Recipe
from .part import StatePart
from .rank_state import digest_of_tensors

logger = get_logger(__name__)


class RunSetup(StatePart):
    """The seed, the number of ranks, the classes and the digests of the ``data``."""

    def __init__(self, recipe: Recipe, model: nn.Module, data: Mapping[str, str]) -> None:
        self._recipe = recipe
        self._classes = {kind: recipe.class_names("train", kind) for kind in ("thing", "stuff")}
        self._built_tensors = digest_of_tensors(rank_local_state(model).others)
        self._seed = recipe.settings.seed
        self.data = dict(data)
        self.holdout_by_name = False

    def entries(self) -> dict[str, Any]:
        return {
            "seed": self._seed,
            "built_tensors": self._built_tensors,
            "world_size": comm.get_world_size(),
            "class_names": self._classes["thing"],
            "stuff_names": self._classes["stuff"],
            "data": self.data,
            "holdout_by_name": self.holdout_by_name,
        }

    def load(self, state: Mapping[str, Any]) -> None:
        ours = state["d2_syncbn"]
        self._seed = ours.get("seed", self._seed)
        self._built_tensors = ours.get("built_tensors", self._built_tensors)

    def check(self, state: Mapping[str, Any]) -> None:
        """Refuse or warn if the ranks, classes, seed or data differ. Every rank must call this."""
        ours = state["d2_syncbn"]
        key = self._recipe.key
        self._check_rank_count(ours.get("world_size", comm.get_world_size()))
        check_class_order(ours.get("class_names"), self._classes["thing"], "Cannot resume")
        seed = ours.get("seed", self._seed)
        if seed != self._seed:
            saved_tensors = ours.get("built_tensors", self._built_tensors)
            if comm.broadcast_object(saved_tensors != self._built_tensors):
                raise InputError(
                    "Cannot resume: the model has tensors outside its state dict that the saved "
                    f"run's seed gave other values. Set {key('seed')} to {seed}."
                )
            logger.info(f"Continuing with the saved run's seed, {seed}.")
        saved = ours.get("data", {})
        changed = [what for what, now in self.data.items() if saved.get(what, now) != now]
        if changed:
            logger.warning(f"The {' and the '.join(changed)} have changed since the run was saved.")

    def _check_rank_count(self, saved: int) -> None:
        count = comm.get_world_size()
        if saved == count:
            return
        key = self._recipe.key("virtual_ranks")
        if self._recipe.reference_world_size:
            raise InputError(
                f"Cannot resume: the run was saved on {saved} rank(s) and now has {count}, so "
                "SOLVER.REFERENCE_WORLD_SIZE gives it another batch and schedule, in which the "
                f"saved iteration means something else. Resume on {saved} rank(s), or on fewer "
                f"GPUs with {key} {saved}."
            )
        logger.warning(
            f"The run was saved on {saved} ranks. Its data continues, but on {count} it takes "
            f"other steps than it would have. With {key} a run takes the same steps on any number "
            "of GPUs."
        )


class KernelChoice(StatePart):
    """Whether the SyncBN layers have used Triton's kernels or torch's, which round differently."""

    def __init__(self) -> None:
        self._used: dict[str, str] = {}
        self._saved: str | None = None

    def gather(self) -> None:
        kernels = comm.all_gather_objects(kernels_in_use())
        self._used = {"kernels": "both" if len(set(kernels)) > 1 else kernels[0]}

    def entries(self) -> dict[str, Any]:
        return self._used

    def load(self, state: Mapping[str, Any]) -> None:
        self._saved = state["d2_syncbn"].get("kernels") if state["iteration"] >= 0 else None

    def warn_of_change(self) -> None:
        """Warn if the saved run used other kernels. Call this after a step, which chooses them."""
        if self._saved is not None and self._saved != kernels_in_use():
            logger.warning(
                f"The saved run's SyncBN layers used the kernels {self._saved!r}, and now use "
                f"{kernels_in_use()!r}, which round differently. MODEL.SYNC_BN.KERNELS pins them."
            )
        self._saved = None
