"""Gathering per-sample results so that each sample counts once."""

import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import torch.distributed as dist

from ..errors import InputError, some
from . import collectives as comm


def gather_samples(
    samples: Mapping[Any, Any], *, expected_ids: Iterable[Any] | None = None
) -> dict[Any, Any]:
    """The union of all ranks' results, in id order. Every rank must call this, and gets it all.

    Args:
        samples: this rank's results by sample id, possibly none. An id is a string or an integer.
            A result is anything that pickles, and keeps its structure; its tensors arrive on the
            CPU. Of an id that several ranks hold, as after padding, the lowest rank's is kept.
        expected_ids: the ids of the whole data set. Missing or unknown ids are then an error.
    """
    return _gather(samples, expected_ids, everywhere=True)


def gather_on_main(samples: Mapping[Any, Any], expected_ids: Iterable[Any]) -> dict[Any, Any]:
    """Like `gather_samples`, but only rank 0 gets the results. Errors still reach every rank."""
    return _gather(samples, expected_ids, everywhere=False)


def _plain(sample_id: Any) -> Any:
    """Tensors hash by identity, so equal ids would not be seen as duplicates."""
    return sample_id.item() if hasattr(sample_id, "item") else sample_id


def _in_order(ids: Iterable[Any]) -> list[Any]:
    return sorted(ids, key=lambda i: ("" if isinstance(i, numbers.Real) else type(i).__name__, i))


def _gather(
    samples: Mapping[Any, Any], expected_ids: Iterable[Any] | None, *, everywhere: bool
) -> dict[Any, Any]:
    with comm.failing_together():
        if not isinstance(samples, Mapping):
            raise InputError(f"samples is a {type(samples).__name__}. Pass {{sample id: result}}.")
        mine: dict[Any, Any] = {}
        for sample_id, result in samples.items():
            mine.setdefault(_plain(sample_id), result)
        # A main rank that gathers only for itself has no need to serialise its own results.
        keep = not everywhere and comm.get_rank() == 0
        payload = None if keep else comm.to_bytes(mine)
    ids = set().union(*comm.all_gather_objects(set(mine)))
    with comm.failing_together():
        if expected_ids is not None:
            _check_ids(ids, {_plain(sample_id) for sample_id in expected_ids})

    payloads = [payload] * comm.get_world_size()
    if everywhere:
        payloads = comm.all_gather_objects(payload)
    elif len(payloads) > 1:
        dist.gather_object(payload, payloads if keep else None, 0, comm.host_group())
        if not keep:
            return {}
    union: dict[Any, Any] = {}
    for packed in reversed(payloads):
        union.update(mine if packed is None else comm.from_bytes(packed))
    return {sample_id: union[sample_id] for sample_id in _in_order(union)}


def _check_ids(found: set[Any], expected: set[Any]) -> None:
    faults = []
    if missing := _in_order(expected - found):
        faults.append(
            f"No rank has a result for {len(missing)} of {len(expected)} samples; missing ids: "
            f"{some(map(repr, missing), 20)}."
        )
    if unknown := _in_order(found - expected):
        faults.append(f"These ids are not in the data set: {some(map(repr, unknown), 20)}.")
    if faults:
        raise InputError(
            f"{' '.join(faults)} Check that every rank ran its whole shard of this data set, and "
            "that the loader drops nothing."
        )
