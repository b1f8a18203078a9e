"""The training loader: global batch t is a function of the seed and t."""

import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from functools import partial
from typing import Any

import numpy as np
from detectron2.config import CfgNode, configurable
from detectron2.data import (
    DatasetFromList,
    MetadataCatalog,
    build_detection_train_loader,
    get_detection_dataset_dicts,
)
from torch.utils.data import Dataset, IterableDataset

from ..compat import get_logger, stock_sampler_names
from ..config import editable_copy, look_up
from ..core.comm.collectives import get_rank, get_world_size
from ..core.comm.groups import require_virtual_ranks
from ..core.errors import InputError, check_version
from ..core.sampling.held import held_generators, preserved, seed_held
from ..core.sampling.seeds import derive_seed, preserved_rng, seed_rng, seeded_rng, shared_seed
from ..migration.moved_names import moved_attribute
from ..samplers import (
    SAMPLER_REGISTRY,
    PaddedTrainingSampler,
    aspect_ratio_groups,
    check_batch_size,
)
from .catalog import Datasets
from .mappers import build_train_mapper
from .stock import StockLoader
from .workers import ShieldedLoader, map_record

logger = get_logger(__name__)

Mapper = Callable[[Any], Any]
Keys = list[tuple[int, int]]  # each sample's dataset index and seed

_STATE_VERSION = 1
_MAX_REPLACEMENTS = 100


__getattr__ = partial(moved_attribute, __name__)


def _unchanged(batch: Any) -> Any:
    return batch


class _Batches(Dataset[list[Any]]):
    """Maps each sample under its own seed, whichever process does it."""

    def __init__(self, records: Any, mapper: Mapper | None) -> None:
        self.records = records
        self.mapper = mapper
        self._held = held_generators(mapper, records)

    def __getitem__(self, keys: Keys) -> list[Any]:
        with preserved_rng(), preserved(self._held):
            return [self._sample(index, seed) for index, seed in keys]

    def _sample(self, index: int, seed: int) -> Any:
        seed_held(self._held, seed)
        seed_rng(seed)  # last, since the mapper may hold the global generators too
        for _ in range(_MAX_REPLACEMENTS):
            sample = map_record(self.mapper, self.records[index])
            if sample is not None:
                return sample
            index = random.randrange(len(self.records))  # the mapper rejected this image
        raise InputError(
            f"The mapper returned None for {_MAX_REPLACEMENTS} images in a row. Check its filter."
        )


def _keys_of(
    sampler: PaddedTrainingSampler, rank: int, ranks: int, number: int, limit: int | None = None
) -> Keys:
    """A rank's share of global batch ``number``, or of its first ``limit`` images."""
    indices = sampler.global_batch(number)[:limit]
    positions = np.array_split(np.arange(len(indices)), ranks)[rank].tolist()
    return [(int(indices[n]), derive_seed(sampler.seed, "sample", number, n)) for n in positions]


class TrainLoader:
    """An endless iterator over this rank's batches. It starts its workers at the first `next`."""

    def __init__(
        self,
        records: Any,
        mapper: Mapper | None,
        sampler: PaddedTrainingSampler,
        num_workers: int,
    ) -> None:
        if isinstance(records, list):
            records = DatasetFromList(records, copy=False)
        self.sampler = sampler
        self.num_workers = num_workers
        self.num_images = len(records)
        self._batches = _Batches(records, mapper)
        # As a method it would make a reference cycle, in which each worker takes 5 s to end.
        self._keys = partial(_keys_of, sampler, get_rank(), get_world_size())
        self._next_batch = 0
        self._running: Iterator[list[Any]] | None = None

    def __iter__(self) -> "TrainLoader":
        return self

    def __next__(self) -> list[Any]:
        if self._running is None:
            numbers = itertools.count(self._next_batch)
            self._running = iter(self._load(map(self._keys, numbers)))
        try:
            batch = next(self._running)
        except BaseException:
            self.close()  # so that another `next` gives this batch, not the one after it
            raise
        self._next_batch += 1
        return batch

    def _load(self, keys: Iterable[Keys]) -> ShieldedLoader:
        return ShieldedLoader(
            self._batches,
            sampler=keys,
            batch_size=None,
            collate_fn=_unchanged,
            num_workers=self.num_workers,
        )

    def first_images(self, count: int) -> Iterable[list[Any]]:
        """This rank's batches of the stream's first ``count`` images, which may be none."""
        size = self.sampler.total_batch_size
        keys = (self._keys(start // size, count - start) for start in range(0, count, size))
        return self._load([batch for batch in keys if batch])

    def every_image_once(self) -> Iterable[list[Any]]:
        """Batches that hold every image of the data set once, ignoring the sampler's weights."""
        sampler = self.sampler.unweighted(self.num_images)
        records = self._batches.records
        mapper = self._batches.mapper
        plain = TrainLoader(records, mapper, sampler, self.num_workers)
        return plain.first_images(self.num_images)

    def seek(self, batch: int) -> None:
        """Make global batch ``batch`` the next one. No image is decoded for it."""
        self.close()
        self._next_batch = batch

    def close(self) -> None:
        """Stop the workers. The next `next` starts them again at the same position."""
        self._running = None

    def state_dict(self) -> dict[str, int]:
        """The position after the last batch that was handed out. It is the same on all ranks."""
        return {
            "version": _STATE_VERSION,
            "seed": self.sampler.seed,
            "next_batch": self._next_batch,
            "total_batch_size": self.sampler.total_batch_size,
            "num_images": self.num_images,
        }

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        check_version(state, _STATE_VERSION, "a training loader")
        if "next_batch" not in state:
            logger.warning("The run was saved with another sampler, so its order is not continued.")
            self.seek(state.get("batches", 0))
            return
        now = self.state_dict()
        for key in ("total_batch_size", "num_images"):
            if state[key] != now[key]:
                logger.warning(
                    f"The data stream was saved with {key} {state[key]} and now has {now[key]}, "
                    "so it does not continue the saved order."
                )
        self.sampler.reseed(state["seed"])
        self.seek(state["next_batch"])


def training_dicts(cfg: CfgNode) -> list[dict[str, Any]]:
    if not cfg.DATASETS.TRAIN:
        raise InputError("DATASETS.TRAIN is empty. Name at least one data set.")
    datasets = Datasets.of(cfg)
    names = [datasets.register(name, "train") for name in datasets.train]
    keypoints = cfg.MODEL.ROI_KEYPOINT_HEAD.MIN_KEYPOINTS_PER_IMAGE
    return get_detection_dataset_dicts(
        names,
        filter_empty=cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS,
        min_keypoints=keypoints if cfg.MODEL.KEYPOINT_ON else 0,
        proposal_files=cfg.DATASETS.PROPOSAL_FILES_TRAIN if cfg.MODEL.LOAD_PROPOSALS else None,
        # Its table of classes fails on a set that has none, such as unlabelled images.
        check_consistency=MetadataCatalog.get(cfg.DATASETS.TRAIN[0]).get("thing_classes") != [],
    )


def sampler_entry(cfg: CfgNode) -> Any:
    """The registry's entry for DATALOADER.SAMPLER_TRAIN, or None for a name of detectron2's."""
    name = cfg.DATALOADER.SAMPLER_TRAIN
    stock = stock_sampler_names(cfg)
    if name in stock and name not in SAMPLER_REGISTRY:
        return None
    return look_up(SAMPLER_REGISTRY, name, "DATALOADER.SAMPLER_TRAIN", also=stock)


def _from_config(
    cfg: CfgNode, *, mapper: Mapper | None = None, dataset: Any = None, sampler: Any = None
) -> dict[str, Any]:
    cfg = editable_copy(cfg)
    require_virtual_ranks(cfg.SOLVER.VIRTUAL_RANKS)
    cfg.SEED = shared_seed(cfg.SEED)
    check_batch_size(cfg.SOLVER.IMS_PER_BATCH, get_world_size())
    entry = sampler_entry(cfg)
    dataset = training_dicts(cfg) if dataset is None else dataset
    mapper = mapper or build_train_mapper(cfg)
    if sampler is None and not isinstance(dataset, IterableDataset):
        with seeded_rng(cfg.SEED):  # a sampler that draws as it is built does so alike on all ranks
            if entry is None:
                stock = build_detection_train_loader.from_config(cfg, mapper, dataset=dataset)
                sampler = stock["sampler"]
            else:
                sampler = entry(cfg, dataset)
    return {
        "dataset": dataset,
        "mapper": mapper,
        "sampler": sampler,
        "total_batch_size": cfg.SOLVER.IMS_PER_BATCH,
        "aspect_ratio_grouping": cfg.DATALOADER.ASPECT_RATIO_GROUPING,
        "num_workers": cfg.DATALOADER.NUM_WORKERS,
        "seed": cfg.SEED,
    }


@configurable(from_config=_from_config)
def build_train_loader(
    dataset: Any,
    *,
    mapper: Mapper | None,
    total_batch_size: int,
    sampler: Any = None,
    aspect_ratio_grouping: bool = True,
    num_workers: int = 0,
    seed: int | None = None,
) -> TrainLoader | StockLoader:
    """Build the endless training loader. Every rank must call this.

    Call it as ``build_train_loader(cfg, mapper=None)``, or with the arguments of detectron2's
    ``build_detection_train_loader``. The images of a global batch and their augmentations depend
    on neither the rank count nor the worker count. The loader starts at its first ``next``, and
    has ``state_dict`` and ``load_state_dict``.

    Args:
        dataset: a list of dicts, or a torch data set. An ``IterableDataset`` must give each rank
            and worker its own share, as detectron2 asks. It is resumed by drawing and dropping the
            batches that were used.
        sampler: a sized sampler of indices, or a `PaddedTrainingSampler`; the default shuffles.
            An endless sampler such as detectron2's gets detectron2's loader. That resumes at
            its position too, but with other augmentations.
        num_workers: for each rank, real or virtual.
        seed: the same on all ranks. If None or negative, all ranks draw one together.
    """
    check_batch_size(total_batch_size, get_world_size())
    is_stream = isinstance(dataset, IterableDataset)
    if is_stream and sampler is not None:
        raise InputError("An IterableDataset has no indices to sample. Leave out the sampler.")
    if not is_stream and (sampler is None or isinstance(sampler, Sized)):
        sampler = PaddedTrainingSampler(
            len(dataset) if sampler is None else sampler,
            total_batch_size=total_batch_size,
            seed=seed,
            group_ids=aspect_ratio_groups(dataset) if aspect_ratio_grouping else None,
        )
    if not isinstance(sampler, PaddedTrainingSampler):
        loader = build_detection_train_loader(
            dataset,
            mapper=partial(map_record, mapper),
            sampler=sampler,
            total_batch_size=total_batch_size,
            aspect_ratio_grouping=aspect_ratio_grouping,
            num_workers=num_workers,
        )
        return StockLoader(loader, shared_seed(seed))
    if sampler.total_batch_size != total_batch_size:
        raise InputError(
            f"The sampler makes batches of {sampler.total_batch_size} and the loader of "
            f"{total_batch_size}. Give both the same total_batch_size."
        )
    logger.debug(f"Streaming {len(dataset)} images.")
    return TrainLoader(dataset, mapper, sampler, num_workers)
