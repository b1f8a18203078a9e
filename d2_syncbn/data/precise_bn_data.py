"""The batches of PreciseBN's passes, and its position in them."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog, build_detection_train_loader
from detectron2.engine import DefaultTrainer, HookBase

from ..compat import stock_sampler_names
from ..config import editable_copy
from ..core.comm.collectives import all_gather_objects, get_rank
from ..core.errors import InputError
from ..core.precise_bn.estimator import length_of
from ..core.sampling.seeds import build_seeded, precise_bn_seed, preserved_rng


def precise_bn_config(cfg: CfgNode) -> CfgNode:
    """``cfg`` with the seed of PreciseBN's own data stream."""
    cfg = editable_copy(cfg)
    cfg.SEED = precise_bn_seed(cfg.SEED)
    return cfg


def _loader_of_config(cfg: CfgNode) -> Iterable[Any]:
    """detectron2's loader, unless the config asks for something that only ours does."""
    has_stock_sampler = cfg.DATALOADER.SAMPLER_TRAIN in stock_sampler_names(cfg)
    is_registered = all(name in DatasetCatalog for name in cfg.DATASETS.TRAIN)
    has_stock_data = is_registered and not cfg.DATASETS.HOLDOUT
    is_exact = cfg.TEST.PRECISE_BN.NUM_ITER == -1
    if has_stock_sampler and has_stock_data and not is_exact:
        return build_detection_train_loader(cfg)
    from .train_loader import build_train_loader  # it loads all of our readers

    options = {}
    if has_stock_sampler and has_stock_data:
        stock = build_detection_train_loader.from_config(cfg)
        options = {"dataset": stock["dataset"], "mapper": stock["mapper"]}
    if is_exact:
        cfg = editable_copy(cfg)
        cfg.DATALOADER.SAMPLER_TRAIN = "PaddedTrainingSampler"
    return build_train_loader(cfg, **options)


def _is_ours(loader: object) -> bool:
    """Whether it is a `TrainLoader`, whose module a stock trainer has no need to load."""
    return hasattr(loader, "every_image_once")


class TrainersLoader:
    """Stands for the loader of the trainer that a hook will be registered with.

    A hook built from a config does not know its trainer yet, and that trainer's
    ``build_train_loader`` may use a mapper or a data set that the config does not show.
    """

    def __init__(self, cfg: CfgNode) -> None:
        self._cfg = precise_bn_config(cfg)
        self.hook: HookBase | None = None

    def build(self) -> Iterable[Any]:
        """Every rank must call this."""
        trainer = getattr(self.hook, "trainer", None)
        build = getattr(trainer, "build_train_loader", None)
        is_stock = getattr(build, "__func__", None) is DefaultTrainer.build_train_loader.__func__
        if build is None or is_stock:
            build = _loader_of_config
        return build_seeded(partial(build, self._cfg), self._cfg.SEED)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.build())


class PassData:
    """Every rank must call each method, apart from `state_dict`."""

    def __init__(self, loader: Iterable[Any], num_iter: int | None) -> None:
        self._loader: Any = loader
        self._is_exact = num_iter is None
        self._running: Iterator[Any] | None = None
        self._places: list[Any] = []  # each rank's position; pickled hooks hold this name
        if not isinstance(loader, TrainersLoader):
            self.loader()

    def loader(self) -> Any:
        """The first call builds the trainer's."""
        if isinstance(self._loader, TrainersLoader):
            self._loader = self._loader.build()
        has_end = _is_ours(self._loader) or length_of(self._loader) is not None
        if self._is_exact and not has_end:
            raise InputError(
                "One exact PreciseBN pass needs to know where the data ends. Use a loader that has "
                "a len(), or build_train_loader's with PaddedTrainingSampler, or give a number of "
                "batches."
            )
        return self._loader

    @contextmanager
    def batches(self) -> Iterator[Iterable[Any]]:
        loader = self.loader()
        if not _is_ours(loader):
            yield loader if self._is_exact else self._continued(loader)
            self.note_places()
            return
        try:
            yield loader.every_image_once() if self._is_exact else iter(loader)
        finally:
            loader.close()  # its workers would idle until the next pass

    def _continued(self, loader: Any) -> Iterable[Any]:
        if length_of(loader) is not None:
            if self._places and hasattr(loader, "load_state_dict"):  # as it is after a resume
                loader.load_state_dict(copy.deepcopy(self._own_position()))
            return loader
        if self._running is None:
            with preserved_rng():  # a DataLoader draws its workers' seed here
                self._running = iter(loader)
        return self._running

    @contextmanager
    def place_kept(self) -> Iterator[None]:
        position = self.state_dict()
        yield
        if position:
            self.load_state_dict(position)

    def _own_position(self) -> Any:
        """A resumed run may have more ranks than positions."""
        return self._places[get_rank() % len(self._places)]

    def note_places(self) -> None:
        """Gather the loaders' positions now, since one rank alone may call `state_dict`."""
        if hasattr(self._loader, "state_dict") and not _is_ours(self._loader):
            self._places = all_gather_objects(copy.deepcopy(self._loader.state_dict()))

    def state_dict(self) -> dict[str, Any]:
        if _is_ours(self._loader):
            return {"data_loader": self._loader.state_dict()}
        return {"data_loaders": self._places} if self._places else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        loader = self.loader()
        if _is_ours(loader):
            if "data_loader" in state:
                loader.load_state_dict(state["data_loader"])
        elif state.get("data_loaders") and hasattr(loader, "load_state_dict"):
            self._places = state["data_loaders"]
            self._running = None
            loader.load_state_dict(self._own_position())
