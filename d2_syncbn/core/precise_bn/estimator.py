"""Population statistics for BN layers, over the data of all ranks.

Simpler fixes of fvcore's function make the ranks agree, but on a wrong value:

- Syncing the batch size cannot undo that naiveSyncBN has averaged the ranks with equal weights, and
  local BN still never sees the other ranks' data.
- Broadcasting rank 0 keeps one rank's weights, and with local BN one rank's data.
- Averaging the buffers ignores the ranks' counts and the variance between their means.
"""

import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.distributed import ProcessGroup
from tqdm import tqdm

from ..batch_norm.kinds import BatchNorm, group_of, has_known_forward, is_sharded, is_synced, unwrap
from ..batch_norm.moments import pool_layers
from ..comm import collectives as comm
from ..errors import InputError, format_list
from .coordinator import PassCoordinator
from .recorder import Recorder

Forward = Callable[[Any, Any], object]


@dataclass(frozen=True)
class PreciseBNReport:
    """What `update_bn_stats` did. It is the same on every rank, and layers are given by name."""

    batches: list[int] = field(default_factory=list)  # counted on each rank
    counts: dict[str, int] = field(
        default_factory=dict
    )  # values in each updated layer's busiest channel
    skipped: list[str] = field(default_factory=list)  # got no usable input; statistics were kept
    reused: list[str] = field(default_factory=list)  # called more than once in a forward
    non_finite: dict[str, int] = field(default_factory=dict)  # calls that were left out

    def __str__(self) -> str:
        text = f"PreciseBN updated {len(self.counts)} layers from {sum(self.batches)} batches."
        if self.skipped:
            text += (
                f" No usable input reached {format_list(self.skipped)}; old statistics were kept."
            )
        if self.non_finite:
            text += f" Inputs that were not finite were left out of {format_list(self.non_finite)}."
        return text


def update_bn_stats(
    model: nn.Module,
    data_loader: Iterable[Any],
    num_iters: int | None = 200,
    progress: str | None = None,
    *,
    forward: Forward | None = None,
    process_group: ProcessGroup | None = None,
    sync: bool = True,
) -> PreciseBNReport:
    """Set each BN layer's statistics to those of all the values that it normalises, on all ranks.

    Every rank of ``process_group`` must call this. If call i of the batch-norm operator brings a
    channel n_i values with mean m_i and variance v_i, then over all calls on all ranks

        mean = sum(n_i * m_i) / sum(n_i),    var = sum(n_i * (v_i + (m_i - mean)^2)) / sum(n_i).

    The buffers are written in place and end bit-identical on all ranks. The random generators go
    back to what they were, and so does the modules' own state: their other buffers, their frozen
    parameters, and their attributes with the plain containers, tensors, arrays and generators in
    them. A layer that updates its statistics without the operator is refused. After an error
    nothing has changed.

    Args:
        data_loader: this rank's batches. Ranks may have different numbers of them, or none.
        num_iters: the most batches to take from it. None takes them all.
        progress: ``"tqdm"`` shows a progress bar on rank 0.
        forward: called as ``forward(model, batch)`` in place of ``model(batch)``.
        process_group: the ranks whose data is pooled. The default is the world.
        sync: False runs no collective, for a caller on one rank. Synced layers then normalise
            by this rank's batches.
    """
    recorder = Recorder(model, sync=sync)
    coordinator = PassCoordinator(process_group, sync and comm.get_world_size(process_group) > 1)
    with coordinator.failing_together():
        _check_arguments(model, num_iters, progress, sync)
    coordinator.check_same_layers(recorder)
    if not recorder.layers:
        warnings.warn(
            "update_bn_stats found no BN layer in training mode and did nothing. If the model has "
            "BN layers, call model.train() first.",
            stacklevel=2,
        )
        return PreciseBNReport()

    collective = coordinator.synced and bool(_communicating_layers(model) or is_sharded(model))
    eager = getattr(model, "_orig_mod", model)  # torch 2.4 cannot suspend torch.compile
    done = 0
    hidden = progress is None or (sync and comm.get_rank(process_group) != 0)
    limits = [limit for limit in (length_of(data_loader), num_iters) if limit is not None]
    total = min(limits, default=None)
    with recorder.attached(), tqdm(total=total, desc="PreciseBN", disable=hidden) as bar:

        def run(batch: Any, has_weight: bool) -> None:
            nonlocal done
            recorder.begin_batch(has_weight=has_weight)
            with recorder:
                if forward is None:
                    eager(batch)
                else:
                    forward(eager, batch)
            if has_weight:
                done += 1
                bar.update()

        coordinator.run_batches(_take(data_loader, num_iters), run, collective=collective)
        with coordinator.failing_together():
            recorder.check_all_updates_seen()
    report = _write_statistics(recorder, coordinator, done)
    _warn_about(report, num_iters)
    return report


def check_layers(model: nn.Module) -> None:
    """Refuse now a layer that a pass would refuse, as far as a trial shows. All ranks must call.

    Each BN layer with a ``forward`` of its own is tried on a small input of the usual layout.
    """
    recorder = Recorder(model, sync=False)
    unknown = [layer for layer in recorder.layers.values() if not has_known_forward(layer)]
    with recorder.attached() if unknown else nullcontext():
        for layer in unknown:
            with recorder, suppress(Exception):  # it wants another input, so only a pass can tell
                layer.forward(_trial_input(layer))
        with comm.failing_together():
            recorder.check_all_updates_seen()


def _trial_input(layer: BatchNorm) -> torch.Tensor:
    assert layer.running_mean is not None
    sizes = {nn.BatchNorm1d: (), nn.BatchNorm3d: (2, 2, 2)}
    size = next((size for cls, size in sizes.items() if isinstance(layer, cls)), (2, 2))
    return layer.running_mean.new_empty(4, len(layer.running_mean), *size).normal_()


def _take(data_loader: Iterable[Any], num_iters: int | None) -> Iterator[Any]:
    # A generator, so that a loader that fails to start does so where errors are shared.
    yield from itertools.islice(data_loader, num_iters)


def length_of(data_loader: Iterable[Any]) -> int | None:
    try:
        return len(data_loader) if isinstance(data_loader, Sized) else None
    except TypeError:  # a DataLoader over an endless data set
        return None


def _communicating_layers(model: nn.Module) -> dict[str, nn.Module]:
    return {n: m for n, m in unwrap(model).named_modules() if m.training and is_synced(m)}


def _pooling_by_themselves(model: nn.Module) -> list[str]:
    return [
        name
        for name, layer in _communicating_layers(model).items()
        if not has_known_forward(layer) and comm.get_world_size(group_of(layer)) > 1
    ]


def _check_arguments(
    model: nn.Module, num_iters: int | None, progress: str | None, sync: bool
) -> None:
    if num_iters is not None and num_iters < 1:
        raise InputError(f"num_iters is {num_iters}. Pass 1 or more, or None for the whole loader.")
    if progress not in (None, "tqdm"):
        raise InputError(f"progress is {progress!r}. Pass 'tqdm' or None.")
    if sync or comm.get_world_size() == 1:
        return
    collective = _pooling_by_themselves(model)
    if collective or is_sharded(model):
        raise InputError(
            f"With sync=False, {format_list(collective) or 'FSDP'} could wait for the other ranks. "
            "Call update_bn_stats on every rank with sync=True."
        )


def _write_statistics(
    recorder: Recorder, coordinator: PassCoordinator, batches: int
) -> PreciseBNReport:
    layers = recorder.statistics.by_name
    moments = [layer.moments() for layer in layers.values()]
    if coordinator.synced:
        moments = pool_layers(moments, coordinator.group)
    dropped = {name: int(layer.non_finite) for name, layer in layers.items()}
    reused = {name for name, layer in layers.items() if layer in recorder.reused}
    all_batches, all_dropped, all_reused = zip(*coordinator.gather((batches, dropped, reused)))
    if not any(all_batches):
        raise InputError(
            "data_loader gave no batch on any rank. Pass a loader with data; an iterator can be "
            "used only once."
        )

    counts = {}
    for (name, layer), (weight, mean, var) in zip(layers.items(), moments):
        mean = mean.to(layer.mean.dtype)
        var = var.to(layer.var.dtype)
        if weight.any() and mean.isfinite().all() and var.isfinite().all():  # half can overflow
            has_run = (weight > 0).to(layer.mean.device)
            for buffer, value in ((layer.mean, mean), (layer.var, var)):
                buffer.detach().copy_(value.to(buffer.device).where(has_run, buffer))
            counts[name] = int(weight.max())
    non_finite = {name: sum(dropped[name] for dropped in all_dropped) for name in layers}
    return PreciseBNReport(
        batches=list(all_batches),
        counts=counts,
        skipped=[name for name in layers if name not in counts],
        reused=[name for name in layers if any(name in names for names in all_reused)],
        non_finite={name: count for name, count in non_finite.items() if count},
    )


def _warn_about(report: PreciseBNReport, num_iters: int | None) -> None:
    if report.skipped or report.non_finite:
        warnings.warn(str(report), stacklevel=3)
    if report.reused:
        warnings.warn(
            f"BN layers were called more than once in a forward, and their calls were pooled: "
            f"{format_list(report.reused)}. If the calls see different distributions, such as FPN "
            "levels, detectron2's CycleBatchNormList may be what you want.",
            stacklevel=3,
        )
    if num_iters is not None and max(report.batches) < num_iters:
        warnings.warn(
            f"data_loader ended after {max(report.batches)} of {num_iters} batches. Pass "
            "num_iters=None if one pass over it is what you want.",
            stacklevel=3,
        )
