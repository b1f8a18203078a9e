"""Runs that began under format versions 1 to 4 hold images out by name, with no heed to copies."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from detectron2.data import DatasetCatalog

from ..compat import registered_hooks
from ..core.comm.collectives import on_rank_0
from ..data.catalog import Datasets
from ..data.checks import DataCheck, note_overlaps
from ..data.spec import PARTS, without_part
from .checkpoints import holds_out_by_name, saved_setup


def _divide_by_name(datasets: Datasets) -> None:
    for use in PARTS:
        for name in datasets.names(use):
            if name != without_part(name):
                spec = DatasetCatalog.data[datasets.register(name, use)]
                spec.divide_by(lambda names, paths: names)


def restore_holdout(datasets: Datasets, checkpoint: Mapping[str, Any]) -> None:
    """Hold out the images that the checkpoint's run has held out."""
    if holds_out_by_name(saved_setup(checkpoint)):
        _divide_by_name(datasets)


def restore_trainers_holdout(trainer: Any, state: Mapping[str, Any]) -> bool:
    """The same for a trainer that resumes. Every rank must call this.

    Returns:
        Whether the training set has changed, so that the trainer needs a new loader.
    """
    datasets = trainer.recipe.datasets()
    if not (datasets.holdout and holds_out_by_name(state["d2_syncbn"])):
        return False
    _divide_by_name(datasets)
    setup = trainer.run_state.setup
    setup.holdout_by_name = True  # which its next checkpoints say too
    setup.data = on_rank_0(DataCheck(datasets, {}, ("train", "test")).only_hash)
    on_rank_0(partial(note_overlaps, datasets))
    listed = registered_hooks(trainer)
    if trainer._precise_bn in listed and trainer.recipe.builds_precise_bn_loader:
        index = listed.index(trainer._precise_bn)
        trainer._precise_bn = trainer._build_precise_bn_hook()
        trainer.register_hooks([trainer._precise_bn])
        listed[index] = listed.pop()
    return True
