"""One PreciseBN pass over a detector, on real or virtual ranks."""

import itertools
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from typing import Any

import torch
from detectron2.utils.events import EventStorage
from torch import nn

from ..compat import get_logger
from ..core.comm.collectives import get_rank, process_count, process_rank
from ..core.comm.virtual.context import hosted_ranks
from ..core.comm.virtual.ranks import VirtualRanks, run_on_replicas
from ..core.precise_bn.estimator import PreciseBNReport, update_bn_stats
from ..modeling.bn_forward import choose_forward
from .virtual_step import VirtualStep

logger = get_logger(__name__)


def recalibrate(
    model: nn.Module,
    batches: Iterable[Any],
    num_iter: int | None,
    virtual_ranks: int = 0,
    step: VirtualStep | None = None,
) -> PreciseBNReport:
    """Run `update_bn_stats`, and log its report. Every process must call this.

    Args:
        virtual_ranks: that of the loader that ``batches`` come from.
        step: the step that already has replicas of the model, if there is one.
    """
    logger.info("Running PreciseBN.")
    with EventStorage():  # detectors log to it as they run; this one is thrown away
        if virtual_ranks:
            report = _on_virtual_ranks(model, batches, num_iter, virtual_ranks, step)
        else:
            report = _update(model, batches, num_iter)
    logger.info(report)
    return report


def _update(model: nn.Module, batches: Iterable[Any], num_iter: int | None) -> PreciseBNReport:
    progress = "tqdm" if sys.stderr.isatty() else None
    return update_bn_stats(model, batches, num_iter, progress, forward=choose_forward(model))


def _on_virtual_ranks(
    model: nn.Module,
    batches: Iterable[Any],
    num_iter: int | None,
    count: int,
    step: VirtualStep | None,
) -> PreciseBNReport:
    hosted = hosted_ranks(count, process_count())[process_rank()]
    stream = itertools.islice(batches, num_iter)
    # The first batch starts the loader's workers, which must be children of the main thread.
    waiting = [deque([share]) for batch in itertools.islice(stream, 1) for share in batch.shares()]

    def own_batches(slot: int) -> Iterator[Any]:
        while waiting:
            if not waiting[slot]:
                if (batch := next(stream, None)) is None:
                    return
                for queue, share in zip(waiting, batch.shares()):
                    queue.append(share)
            if share := waiting[slot].popleft():
                yield share

    def update(replica: nn.Module) -> PreciseBNReport:
        return _update(replica, own_batches(get_rank() - hosted.start), num_iter)

    # Each rank sets this global switch and puts back what it found, but not in the reverse order.
    stance = getattr(torch.compiler, "set_stance", lambda _: nullcontext())
    with stance("force_eager"):
        if step is not None:
            return step.on_each_rank(update)[0]
        return run_on_replicas(VirtualRanks(model, count), update, seed=("precise_bn",))[0]
