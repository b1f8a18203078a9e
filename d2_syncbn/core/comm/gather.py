"""Gathering per-sample results so that each sample counts once."""

import io
import numbers
import pickle
from collections.abc import Iterable, Mapping
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from ..errors import InputError, format_list
from . import collectives as comm


def gather_samples(
    samples: Mapping[Any, Any], *, expected_ids: Iterable[Any] | None = None
) -> dict[Any, Any]:
    """The union of all ranks' results, in id order. Every rank must call this, and gets it all.

    Args:
        samples: this rank's results by sample id, possibly none. An id is a string or an integer.
            A result is anything that pickles, and keeps its structure; its tensors arrive on the
            CPU, and a slice travels without the tensor that it was cut from. If several ranks hold
            an id, as after padding, the lowest rank's result is kept.
        expected_ids: the ids of the entire data set. Missing or unknown ids are then an error.
    """
    return _gather(samples, expected_ids, everywhere=True)


def gather_on_main(samples: Mapping[Any, Any], expected_ids: Iterable[Any]) -> dict[Any, Any]:
    """Like `gather_samples`, but only rank 0 gets the results. Errors still reach every rank."""
    return _gather(samples, expected_ids, everywhere=False)


def _plain(sample_id: Any) -> Any:
    """An id as a Python value. Tensors hash by identity, which would hide duplicates."""
    return sample_id.item() if hasattr(sample_id, "item") else sample_id


def _in_order(ids: Iterable[Any]) -> list[Any]:
    return sorted(ids, key=lambda i: ("" if isinstance(i, numbers.Real) else type(i).__name__, i))


class _SlicePickler(pickle.Pickler):
    """Pickles a copy of each slice, since torch would save all the storage that it views."""

    def reducer_override(self, value: Any) -> Any:
        is_plain = type(value) is torch.Tensor and value.layout == torch.strided
        if not is_plain or value.is_nested or value.untyped_storage().nbytes() <= value.nbytes:
            return NotImplemented
        compact = value.detach().clone().requires_grad_(value.requires_grad)
        vars(compact).update(vars(value))
        return compact.__reduce_ex__(torch.serialization.DEFAULT_PROTOCOL)


def _pack(results: dict[Any, Any]) -> bytes:
    buffer = io.BytesIO()
    torch.save(results, buffer, SimpleNamespace(__name__="pickle", Pickler=_SlicePickler))
    return buffer.getvalue()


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
        payload = None if keep else _pack(mine)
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
    missing = _in_order(expected - found)
    if missing:
        faults.append(
            f"No rank has a result for {len(missing)} of {len(expected)} samples; missing ids: "
            f"{format_list(map(repr, missing), 20)}."
        )
    unknown = _in_order(found - expected)
    if unknown:
        faults.append(f"These ids are not in the data set: {format_list(map(repr, unknown), 20)}.")
    if faults:
        raise InputError(
            f"{' '.join(faults)} Check that every rank ran all of its shard of this data set, and "
            "that the loader drops nothing."
        )
