"""Turning one annotation, as a labelling tool wrote it, into a complete COCO annotation."""

import math
from contextlib import suppress
from typing import Any

import numpy as np
from detectron2.structures import BoxMode
from pycocotools import mask as rle

from ...core.errors import InputError
from ..geometry import Box, Note, clip_box, enclosing_box, order_corners, rotate_box, rotate_point
from ..text import brief
from .fields import flag, numbers
from .run_lengths import compressed_mask

Size = tuple[int, int]


def written_box(entry: dict[str, Any]) -> list[float] | None:
    """The x, y, width and height as written, if they are."""
    if entry.get("bbox") in (None, []):
        return None
    if _is_empty_hull(entry["bbox"]):
        return None if _has_outline(entry) else [0.0] * 4
    box = numbers(entry["bbox"], "bbox")
    if len(box) != 4:
        raise InputError(f'"bbox" is {brief(box)}. Write [x, y, width, height].')
    is_placeholder = len(set(box)) == 1 and box[0] <= 0
    return None if is_placeholder and _has_outline(entry) else box


def _is_empty_hull(box: Any) -> bool:
    """What a minimum and a maximum over no points give."""
    return box == [math.inf, math.inf, -math.inf, -math.inf]


def _has_outline(entry: dict[str, Any]) -> bool:
    mask = entry.get("segmentation")
    has_mask = isinstance(mask, dict) or (isinstance(mask, list) and any(mask))
    return has_mask or any(numbers(entry.get("keypoints") or [], "keypoints")[2::3])


def is_area(value: float | None) -> bool:
    """Tools write 0, 1 or -1 where they do not know it, which makes every keypoint a miss."""
    return value is not None and value > 0 and value != 1


def ordinary_object(entry: dict[str, Any], width: int, height: int) -> dict[str, Any] | None:
    """The record's object for an annotation in which `complete` would find nothing to mend or note.

    Nearly all of a large file's are such. For any other it is None.
    """
    try:
        x, y, wide, tall = entry["bbox"]
        is_inside = 0 <= x < x + wide <= width and 0 <= y < y + tall <= height
        if not is_inside or not 1 < entry["area"] < math.inf or entry.get("iscrowd", 0) != 0:
            return None
        if "ignore" in entry or "attributes" in entry:
            return None
        obj: dict[str, Any] = {
            "iscrowd": 0,
            "bbox": list(map(float, entry["bbox"])),
            "category_id": None,
        }
        polygons = entry.get("segmentation")
        if polygons:
            for part in polygons:
                if len(part) < 6 or len(part) % 2 or not math.hypot(*part) <= 100 * width:
                    return None
            obj["segmentation"] = [list(map(float, part)) for part in polygons]
    except (KeyError, TypeError, ValueError, OverflowError):
        return None
    obj["bbox_mode"] = BoxMode.XYWH_ABS
    return obj


def complete(
    entry: dict[str, Any], size: Size, turn: int | None, keypoint_count: int, note: Note
) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """The annotation for scoring, and for training unless nothing of it is in the image.

    For scoring it keeps what was written, so that the AP is that of pycocotools on the file.

    Args:
        size: the image's width and height after its EXIF rotation.
        turn: the EXIF orientation that the annotation still needs.
    """
    result: dict[str, Any] = {"iscrowd": flag(entry, "iscrowd")}
    mask = _mask(entry.get("segmentation"), size, turn, note)
    if mask:
        result["segmentation"] = mask
    if keypoint_count:
        points = _keypoints(entry.get("keypoints"), keypoint_count, size, turn)
        result["keypoints"] = points
        result["num_keypoints"] = sum(visibility > 0 for visibility in points[2::3])
    written = written_box(entry)
    is_as_written = False
    if written is None:
        box = _bounds(result)
        if entry.get("bbox"):
            note("placeholders for a box, replaced by the bounds of the mask or the keypoints")
    else:
        x, y, width, height = written
        drawn = order_corners((x, y, x + width, y + height), note)
        box = enclosing_box(drawn, 0 if mask else _rotation(entry), note)
        is_as_written = box == drawn and turn is None
        if turn is not None:
            box = rotate_box(box, turn, size)
    result["bbox"] = written if is_as_written else _with_size(box)
    result["area"] = _filled_area(entry, result, size, note)
    if keypoint_count and entry.get("num_keypoints") is not None:
        count = numbers([entry["num_keypoints"]], "num_keypoints")[0]
        if count <= 0 < result["num_keypoints"]:
            note('placeholders for "num_keypoints", counted')
        else:
            result["num_keypoints"] = count
    if box[0] == box[2] or box[1] == box[3]:
        note("boxes without width or height, dropped from training")
        return result, None
    inside = clip_box(box, size, note)
    if inside is None:
        return result, None
    training = result | {"iscrowd": result["iscrowd"] or flag(entry, "ignore")}
    if inside != box or min(result["bbox"]) < 0:
        training["bbox"] = _with_size(inside)
    return result, training


def _with_size(box: Box) -> list[float]:
    x0, y0, x1, y1 = box
    return [x0, y0, x1 - x0, y1 - y0]


def _rotation(entry: dict[str, Any]) -> float:
    with suppress(InputError, LookupError, TypeError):  # a user's own attribute may have that name
        return numbers([entry["attributes"]["rotation"]], "rotation")[0]
    return 0.0


def _filled_area(entry: dict[str, Any], result: dict[str, Any], size: Size, note: Note) -> float:
    if entry.get("area") in (None, ""):
        return _area(result, size)
    if _is_empty_hull(entry.get("bbox")):  # its area is made of infinities too
        return _area(result, size)
    [written] = numbers([entry["area"]], "area")
    area = written if is_area(written) else _area(result, size)
    if area != written:
        note('placeholders for "area", computed')
    return area


def _area(result: dict[str, Any], size: Size) -> float:
    mask = result.get("segmentation")
    if mask is None:
        return abs(result["bbox"][2] * result["bbox"][3])
    if isinstance(mask, list):
        mask = rle.merge(rle.frPyObjects(mask, size[1], size[0]))
    return float(rle.area(mask))


def _bounds(result: dict[str, Any]) -> Box:
    """The box of an annotation that gives only a mask or keypoints."""
    mask = result.get("segmentation")
    if isinstance(mask, dict):
        x, y, width, height = rle.toBbox(mask).tolist()
        return x, y, x + width, y + height
    if mask:
        points = np.concatenate(mask).reshape(-1, 2)
    else:
        points = np.reshape(result.get("keypoints", []), (-1, 3))
        points = points[points[:, 2] > 0, :2]
    if not len(points):
        raise InputError('it has no "bbox", and no mask or keypoints to take one from. Add it.')
    x0, y0 = points.min(axis=0).tolist()
    x1, y1 = points.max(axis=0).tolist()
    return x0, y0, x1, y1


def _mask(written: Any, size: Size, turn: int | None, note: Note) -> Any:
    if not written:
        return None
    if isinstance(written, dict):
        return compressed_mask(written, size, turn)
    is_nested = isinstance(written, list) and isinstance(written[0], list)
    polygons = [numbers(part, "segmentation") for part in (written if is_nested else [written])]
    valid = [part for part in polygons if len(part) >= 6 and len(part) % 2 == 0]
    if len(valid) < sum(map(bool, polygons)):
        note("polygons without three complete points, dropped")
    if any(max(part) > 100 * max(size) or min(part) < -100 * max(size) for part in valid):
        raise InputError('"segmentation" has a point far outside the image. Fix it.')
    if turn is None:
        return valid
    return [_rotated_polygon(part, turn, size) for part in valid]


def _rotated_polygon(polygon: list[float], turn: int, size: Size) -> list[float]:
    points = zip(polygon[::2], polygon[1::2])
    return [value for x, y in points for value in rotate_point(x, y, turn, size)]


def _keypoints(written: Any, count: int, size: Size, turn: int | None) -> list[float]:
    points = numbers(written or [0] * (3 * count), "keypoints")
    if len(points) != 3 * count:
        raise InputError(
            f'"keypoints" has {len(points)} numbers, and the file\'s {count} keypoints take '
            f"{3 * count}. Write x, y and visibility for each."
        )
    for n in range(0, len(points), 3):
        if turn is not None and points[n + 2]:  # keypoints are pixel indices, not coordinates
            x, y = rotate_point(points[n] + 0.5, points[n + 1] + 0.5, turn, size)
            points[n : n + 2] = x - 0.5, y - 0.5
    return points
