"""The endless training sampler, and the registry behind DATALOADER.SAMPLER_TRAIN.

`PaddedSampler`, for a loop over epochs, needs no detectron2 and is in core/sampling.
"""

import bisect
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode, configurable
from detectron2.utils.registry import Registry
from torch.utils.data import Sampler

from . import compat
from .config import check_choice, editable_copy
from .core.comm.collectives import get_rank, get_world_size
from .core.errors import InputError
from .core.sampling.agreement import Agreement
from .core.sampling.draw import check_sampler, draw_chunks, forward_epoch
from .core.sampling.seeds import derive_seed, shared_seed

SAMPLER_REGISTRY = Registry("SAMPLER")
SAMPLER_REGISTRY.__doc__ = """
Samplers for DATALOADER.SAMPLER_TRAIN. An entry is called as ``entry(cfg, dataset_dicts)``. It
returns a `PaddedTrainingSampler`, a sized sampler for one to wrap, or an endless sampler that
shards itself as detectron2's do.
"""

SOURCES = ("shuffle", "repeat_factor", "weights")


def check_batch_size(total: int, world_size: int, key: str = "SOLVER.IMS_PER_BATCH") -> None:
    if total < 1 or total % world_size:
        below = max(total // world_size, 1) * world_size
        raise InputError(
            f"{key} is {total}, which {world_size} ranks cannot share evenly. Use a multiple of "
            f"{world_size}, such as {below} or {below + world_size}."
        )


def aspect_ratio_groups(dataset_dicts: Sequence[Mapping[str, Any]]) -> list[bool]:
    try:
        return [record["width"] > record["height"] for record in dataset_dicts]
    except KeyError:
        raise InputError(
            "Grouping by aspect ratio needs 'width' and 'height' in every data set dict. Add "
            "them, or set DATALOADER.ASPECT_RATIO_GROUPING False."
        ) from None


def _per_image(values: Any, name: str) -> torch.Tensor | None:
    if values is None:
        return None
    values = torch.as_tensor(values, dtype=torch.float64)
    if values.dim() != 1 or not (values.isfinite() & (values >= 0)).all() or values.sum() == 0:
        raise InputError(f"{name} must be one finite number of 0 or more per image, not all 0.")
    return values


@SAMPLER_REGISTRY.register()
class PaddedTrainingSampler(Sampler[int]):
    """Endless epochs, each padded to whole global batches.

    Global batch t depends only on the seed and t, not on the number of ranks. Iterating gives
    this rank's part of each batch, as with detectron2's ``TrainingSampler``.

    Build it as ``PaddedTrainingSampler(cfg, dataset_dicts)`` or with the arguments below.

    Args:
        sampler: the number of images, to shuffle them, or a sized sampler of their indices.
        total_batch_size: the number of images in a global batch.
        seed: the same on all ranks. If None or negative, all ranks draw one together.
        repeat_factors: how often each image appears in an epoch, on average.
        weights: draw each epoch with replacement, in these proportions.
        group_ids: a label for each image. A batch has images of one label, except for those that
            take up an epoch's leftovers.
    """

    _agreement: Agreement | None = None  # for the samplers that were pickled without one

    @configurable
    def __init__(
        self,
        sampler: Any,
        *,
        total_batch_size: int,
        seed: int | None = None,
        repeat_factors: Any = None,
        weights: Any = None,
        group_ids: Sequence[int] | None = None,
    ) -> None:
        self._repeat_factors = _per_image(repeat_factors, "repeat_factors")
        self._weights = _per_image(weights, "weights")
        given = [v for v in (self._repeat_factors, self._weights) if v is not None]
        if len(given) > 1 or any(not isinstance(sampler, int) or len(v) != sampler for v in given):
            raise InputError(
                "Pass at most one of repeat_factors and weights, with one value per image, and "
                "the number of images in place of a sampler."
            )
        check_sampler(range(sampler) if isinstance(sampler, int) else sampler)
        check_batch_size(total_batch_size, 1)
        self._source = sampler
        self._agreement = Agreement(sampler)
        self._group_ids = None if group_ids is None else np.asarray(group_ids)
        self.total_batch_size = total_batch_size
        # These are noted now, since a loader's workers cannot ask for them.
        self._rank = get_rank()
        self._world_size = get_world_size()
        self.reseed(shared_seed(seed))

    @classmethod
    def from_config(cls, cfg: CfgNode, dataset_dicts: list[dict[str, Any]]) -> dict[str, Any]:
        loader = editable_copy(cfg).DATALOADER
        source = loader.PADDED_SAMPLER.SOURCE
        check_choice(source, SOURCES, "DATALOADER.PADDED_SAMPLER.SOURCE")
        arguments = {
            "sampler": len(dataset_dicts),
            "total_batch_size": cfg.SOLVER.IMS_PER_BATCH,
            "seed": cfg.SEED,
        }
        if loader.ASPECT_RATIO_GROUPING:
            arguments["group_ids"] = aspect_ratio_groups(dataset_dicts)
        if source == "repeat_factor":
            arguments["repeat_factors"] = compat.repeat_factors(cfg, dataset_dicts)
        elif source == "weights":
            if not any("sample_weight" in record for record in dataset_dicts):
                raise InputError(
                    "DATALOADER.PADDED_SAMPLER.SOURCE is 'weights', but no data set dict has a "
                    "'sample_weight'. Add it to those whose weight is not 1."
                )
            arguments["weights"] = [record.get("sample_weight", 1.0) for record in dataset_dicts]
        return arguments

    def reseed(self, seed: int) -> None:
        self.seed = seed
        self._starts = [0]  # the first batch of each epoch, where epochs differ in length
        # The last epoch that was asked for, and its batches. Pickled samplers hold this form.
        self._cached: tuple[int, np.ndarray] | None = None

    def unweighted(self, num_images: int) -> "PaddedTrainingSampler":
        """A plain shuffle of all images, with this stream's seed, batch size and groups."""
        options = {"total_batch_size": self.total_batch_size, "group_ids": self._group_ids}
        return PaddedTrainingSampler(num_images, seed=self.seed, **options)

    def __iter__(self) -> Iterator[int]:
        check_batch_size(self.total_batch_size, self._world_size)
        for number in itertools.count():
            shares = np.split(self.global_batch(number), self._world_size)
            yield from shares[self._rank].tolist()

    def global_batch(self, number: int) -> np.ndarray:
        """The image indices of one batch, for all ranks."""
        epoch, row = self._locate(number)
        if self._cached is None or self._cached[0] != epoch:
            order = self._draw(epoch)
            if self._agreement is not None:
                self._agreement.check(order, self.seed, epoch)
            self._cached = (epoch, self._batches(order))
        _, batches = self._cached
        return batches[row]

    def _locate(self, number: int) -> tuple[int, int]:
        """The epoch of a batch, and its position in that epoch."""

        def batches(images: int) -> int:
            return math.ceil(images / self.total_batch_size)

        if isinstance(self._source, int) and self._repeat_factors is None:
            return divmod(number, batches(self._source))
        while self._starts[-1] <= number:
            last_epoch = len(self._starts) - 1
            self._starts.append(self._starts[-1] + batches(self._length(last_epoch)))
        epoch = bisect.bisect_right(self._starts, number) - 1
        return epoch, number - self._starts[epoch]

    def _length(self, epoch: int) -> int:
        if self._repeat_factors is not None:
            return int(self._repeats(self._generator(epoch)).sum())
        forward_epoch(self._source, seed=self.seed, epoch=epoch)
        return len(self._source)

    def _generator(self, epoch: int) -> torch.Generator:
        return torch.Generator().manual_seed(derive_seed(self.seed, "epoch", epoch))

    def _repeats(self, generator: torch.Generator) -> torch.Tensor:
        """Each factor rounded up or down at random, so that it is right on average."""
        assert self._repeat_factors is not None
        noise = torch.rand(self._source, dtype=torch.float64, generator=generator)
        return (self._repeat_factors + noise).long()

    def _draw(self, epoch: int) -> np.ndarray:
        if not isinstance(self._source, int):
            chunks = draw_chunks(self._source, seed=self.seed, epoch=epoch, size=1 << 16)
            return np.fromiter(itertools.chain.from_iterable(chunks), np.int64)
        generator = self._generator(epoch)
        if self._weights is not None:
            return torch.multinomial(self._weights, self._source, True, generator=generator).numpy()
        indices = torch.arange(self._source)
        if self._repeat_factors is not None:
            indices = indices.repeat_interleave(self._repeats(generator))
        return indices[torch.randperm(len(indices), generator=generator)].numpy()

    def _batches(self, order: np.ndarray) -> np.ndarray:
        """Cut an epoch into batches, one in each row. The padding is at the end of the last."""
        size = self.total_batch_size
        labels = np.zeros(len(order)) if self._group_ids is None else self._group_ids[order]
        full = []
        leftovers = []
        for label in np.unique(labels):
            positions = np.flatnonzero(labels == label)
            whole = len(positions) - len(positions) % size
            full.append(positions[:whole].reshape(-1, size))
            leftovers.append(positions[whole:])
        rows = np.concatenate(full)
        rest = np.concatenate(leftovers)
        rows = rows[np.argsort(rows[:, -1])]  # a batch is due when its last image is drawn
        positions = np.concatenate([rows.ravel(), rest])
        alike = np.flatnonzero(labels == labels[positions[-1]])
        padding = np.resize(alike, -len(positions) % size)
        return order[np.concatenate([positions, padding])].reshape(-1, size)
