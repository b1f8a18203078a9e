"""Checking that a data set has what the model and its config ask of it."""

from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

import numpy as np
from detectron2.data import MetadataCatalog

from ..compat import get_logger
from ..core.errors import InputError, format_list
from .catalog import format_of
from .keypoints import possible_sides
from .spec import Records, objects_of, without_part

logger = get_logger(__name__)

# For each thing that a model asks of its data, the config key that says so and its value.
Needs = Mapping[str, tuple[str, Any]]

_COCO_KEYPOINTS = 17


def check_needs(needs: Needs, name: str, records: Records, training: bool) -> None:
    """Refuse a set that lacks the masks or keypoints that the model learns or predicts."""
    if training:
        _warn_of_dropped_images(needs, name, records)
        _check_cropping(needs, name, records)
    else:
        _warn_of_crowded_images(needs, name, records)
    objects = [obj for obj in objects_of(records) if not (training and obj.get("iscrowd"))]
    if format_of(name) == "coco" or (training and format_of(name) == "voc"):
        _check_fields(needs, name, objects, training)
    points = next((obj["keypoints"] for obj in objects if "keypoints" in obj), None)
    if "keypoints" in needs and points is not None:
        _check_keypoint_count(needs, name, np.size(points) // 3, training)
    if training and {"keypoints", "flip"} <= needs.keys():
        _check_flip_pairs(name, *needs["flip"])


def _warn_of_dropped_images(needs: Needs, name: str, records: Records) -> None:
    if "filter_empty" not in needs or not records or "annotations" not in records[0]:
        return
    empty = sum(all(obj.get("iscrowd") for obj in objects_of([record])) for record in records)
    if 0 < empty < len(records):
        logger.warning(
            f"{empty} of the {len(records)} images of {name!r} have no objects, and are left out "
            f"of training. Set {needs['filter_empty'][0]} to False to learn from them."
        )


def _warn_of_crowded_images(needs: Needs, name: str, records: Records) -> None:
    key, limit = needs.get("detections", ("", 0))
    crowded = sum(0 < limit < len(objects_of([record])) for record in records)
    if crowded:
        logger.warning(
            f"{crowded} images of {name!r} hold more than {limit} objects, so not even a perfect "
            f"detector finds all. Raise {key}."
        )


def _check_cropping(needs: Needs, name: str, records: Records) -> None:
    has_polygons = any(isinstance(obj.get("segmentation"), list) for obj in objects_of(records))
    if has_polygons and {"crop", "masks"} <= needs.keys() and not find_spec("shapely"):
        raise InputError(
            f"{needs['crop'][0]} crops the polygons of {name!r}, which needs shapely. Run `pip "
            "install shapely`."
        )


def _check_fields(needs: Needs, name: str, objects: list[dict[str, Any]], training: bool) -> None:
    for need, field in (("masks", "segmentation"), ("keypoints", "keypoints")):
        lacking = sum(field not in obj for obj in objects)
        if need in needs and lacking:
            raise InputError(
                f"{needs[need][0]} is set, and {lacking} of {len(objects)} objects of {name!r} "
                f'have no "{field}". Add it, or turn {needs[need][0]} off.'
            )
    key, mask_format = needs.get("mask_format", ("", "bitmask"))
    has_run_lengths = any(isinstance(obj.get("segmentation"), dict) for obj in objects)
    if training and "masks" in needs and has_run_lengths and mask_format != "bitmask":
        raise InputError(f"{name!r} has run-length masks. Set {key} to bitmask.")


def _check_keypoint_count(needs: Needs, name: str, count: int, training: bool) -> None:
    key, learned = needs.get("keypoint_count", ("", count))
    if learned != count:
        raise InputError(f"{name!r} has {count} keypoints. Set {key} to {count}.")
    key, sigmas = needs.get("keypoint_sigmas", ("", ()))
    if key and not training and (len(sigmas) or _COCO_KEYPOINTS) != count:
        raise InputError(
            f"{name!r} has {count} keypoints. Give {key} one tolerance for each, such as 0.05."
        )


def _check_flip_pairs(name: str, key: str, given: Any) -> None:
    """A side that is not swapped would be learned as the other side in half of the samples."""
    metadata = MetadataCatalog.get(name)
    names = metadata.get("keypoint_names", [])
    pairs = metadata.get("keypoint_flip_map", [])
    listed = ", ".join(f"{left} and {right}" for left, right in pairs) or "no keypoints"
    doubtful = possible_sides(names, pairs) if given is None and format_of(name) == "coco" else []
    if doubtful:
        raise InputError(
            f"A flipped image of {name!r} swaps {listed}, and {format_list(doubtful, 8)} may be "
            f"sides too. Set {key} to all the pairs of names, or to [] if there are none."
        )
    logger.info(f"A flipped image of {name!r} swaps {listed}.")


def check_class_count(name: str, needs: Needs, need: str, first: str | None = None) -> None:
    """``first`` is the run's first set, which the model must fit if the two disagree."""
    key, count = needs.get(need, ("", None))
    kind = "thing_classes" if need == "classes" else "stuff_classes"
    classes = MetadataCatalog.get(name).get(kind)
    if not classes or count in (None, -1, len(classes)):
        return
    of_first = MetadataCatalog.get(first or name).get(kind) or classes
    advice = f"Set it to {len(classes)}."
    if len(of_first) != len(classes):
        advice = f"Give it the {len(of_first)} classes of {without_part(first or name)!r}."
    raise InputError(
        f"{key} is {count}, and the data set {without_part(name)!r} has {len(classes)} "
        f"classes. {advice}"
    )
