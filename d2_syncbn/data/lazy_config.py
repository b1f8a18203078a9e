"""COCO paths and a held-out share in a LazyConfig: train.coco_image_root and train.holdout."""

from functools import partial
from typing import Any

from detectron2.data import DatasetCatalog, MetadataCatalog
from omegaconf import DictConfig, ListConfig, OmegaConf

from ..core.errors import InputError
from .catalog import adopt, is_coco_path, register_coco_file
from .holdout import check_share, part_names, register_parts, without_part
from .spec import DeferredEntry, Entry

_NAMES = ("dataloader.train.dataset.names", "dataloader.test.dataset.names")
_EVALUATED = "dataloader.evaluator.dataset_name"


def bind_datasets(cfg: DictConfig) -> None:
    """Point the loaders at their parts of a divided set, and register the names that they use.

    No file is read until a set is first loaded.
    """
    share = OmegaConf.select(cfg, "train.holdout") or 0
    image_root = OmegaConf.select(cfg, "train.coco_image_root") or ""
    check_share(share, "train.holdout")
    train, test = (_names(cfg, key) for key in _NAMES)
    divided = set(train) & set(test) if share else set()
    for key, side in ((_EVALUATED, 1), (_NAMES[1], 1), (_NAMES[0], 0)):
        old = _names(cfg, key)
        new = [part_names(name)[side] if name in divided else name for name in old]
        if new != old:
            is_one = isinstance(OmegaConf.select(cfg, key), str)
            OmegaConf.update(cfg, key, new[0] if is_one else new, merge=False)
    for name in dict.fromkeys(name for key in _NAMES for name in _names(cfg, key)):
        source = without_part(name)
        entry = DatasetCatalog.data.get(name)
        if (source != name or is_coco_path(name)) and (entry is None or isinstance(entry, Entry)):
            _forget(name)  # an earlier config in this process may have had other settings
            register = partial(_register, name, image_root, share)
            DatasetCatalog.register(name, DeferredEntry(name, register))


def _names(cfg: DictConfig, key: str) -> list[str]:
    value: Any = OmegaConf.select(cfg, key, throw_on_resolution_failure=False)
    names = list(value) if isinstance(value, ListConfig) else [value]
    return names if all(isinstance(name, str) for name in names) else []


def _forget(name: str) -> None:
    DatasetCatalog.pop(name, None)
    MetadataCatalog.pop(name, None)


def _register(name: str, image_root: str, share: float) -> None:
    source = without_part(name)
    entry = DatasetCatalog.data.get(source)
    is_stale = isinstance(entry, Entry) and entry.settings != image_root
    if is_coco_path(source) and (entry is None or is_stale):
        register_coco_file(source, image_root)
    elif entry is None:
        raise InputError(f"The data set {source!r} is not registered. Register it in the config.")
    adopt(source)
    if source != name:
        register_parts(source, share)
