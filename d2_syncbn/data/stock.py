"""Going on from a position in a loader that keeps no state, as detectron2's own does not."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from typing import Any

from detectron2.data.common import AspectRatioGroupedDataset, MapDataset, ToIterableDataset
from torch.utils.data import DataLoader, Sampler

from ..compat import records_of
from ..core.comm.collectives import get_rank
from ..core.errors import check_version
from ..core.sampling.seeds import derive_seed, seeded_rng
from ..progress import Progress
from .workers import shielding

_STATE_VERSION = 1


class _Skipping(Sampler[int]):
    """A sampler without the indices of its first batches.

    Args:
        records: given if the loader groups by aspect ratio. The indices that were still waiting
            for their batch to fill then come first.
    """

    def __init__(self, sampler: Iterable[int], batches: int, size: int, records: Any) -> None:
        self.sampler: Iterable[int] = sampler.sampler if isinstance(sampler, _Skipping) else sampler
        self._drawn = 0
        self._waiting: list[int] = []
        if records is None:
            self._drawn = batches * size
            return

        @cache
        def is_wide(index: int) -> bool:
            record = records[index]
            return record.get("width", 0) > record.get("height", 0)

        tall: list[int] = []
        wide: list[int] = []
        indices = iter(self.sampler)
        while batches:
            index = int(next(indices))
            self._drawn += 1
            group = wide if is_wide(index) else tall
            group.append(index)
            if len(group) == size:
                group.clear()
                batches -= 1
        self._waiting = tall + wide

    def __iter__(self) -> Iterator[int]:
        yield from self._waiting
        yield from itertools.islice(self.sampler, self._drawn, None)


def _layers(loader: Any) -> list[Any]:
    """What detectron2 wraps around a data set and a sampler, from the outside in."""
    layers = [loader]
    while isinstance(layers[-1], AspectRatioGroupedDataset | DataLoader):
        layers.append(layers[-1].dataset)
    return layers


def skip_in_sampler(loader: Any, batches: int) -> bool:
    """Make a loader of detectron2's start after its first batches, without loading their images.

    Returns:
        False for any other loader, which is then left as it is.
    """
    layers = _layers(loader)
    source = layers[-1]
    if len(layers) == 1 or not isinstance(source, ToIterableDataset):
        return False
    is_grouped = isinstance(loader, AspectRatioGroupedDataset)
    records = source.dataset
    if isinstance(records, MapDataset):
        records = records_of(records)
    skipping = _Skipping(
        source.sampler, batches, loader.batch_size, records if is_grouped else None
    )
    source.sampler = skipping
    return True


def draw_and_drop(batches: Iterator[Any], count: int) -> None:
    """Bring any other loader to its position in the only way that there is."""
    for _ in Progress(range(count), "Skipping the batches that were trained on"):
        next(batches, None)


class StockLoader:
    """detectron2's own loader, for samplers that shard themselves."""

    def __init__(self, loader: Iterable[Any], seed: int) -> None:
        self._loader = loader
        self.sampler = getattr(_layers(loader)[-1], "sampler", None)
        self._seed = seed
        self._batches = 0
        self._running: Iterator[Any] | None = None

    def __iter__(self) -> "StockLoader":
        return self

    def __next__(self) -> Any:
        batch = self._start() if self._running is None else next(self._running)
        self._batches += 1
        return batch

    def _start(self) -> Any:
        """The workers start at the first batch, since grouping by aspect ratio is lazy."""
        [inner] = [layer for layer in _layers(self._loader) if isinstance(layer, DataLoader)]
        position = [self._batches] if self._batches else []
        seed = derive_seed(self._seed, "workers", get_rank(), *position)
        with seeded_rng(seed), shielding(inner):
            self._running = iter(self._loader)
            return next(self._running)

    def seek(self, batch: int) -> None:
        """Make that batch the next one."""
        self._running = None
        self._batches = batch
        if isinstance(self._loader, AspectRatioGroupedDataset):  # it keeps its waiting images
            self._loader = AspectRatioGroupedDataset(self._loader.dataset, self._loader.batch_size)
        if not skip_in_sampler(self._loader, batch) and batch:
            self._start()
            assert self._running is not None
            draw_and_drop(self._running, batch - 1)

    def state_dict(self) -> dict[str, int]:
        return {"version": _STATE_VERSION, "batches": self._batches}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        check_version(state, _STATE_VERSION, "a training loader")
        self.seek(state.get("batches", state.get("next_batch", 0)))
