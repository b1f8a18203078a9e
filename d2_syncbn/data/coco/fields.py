"""The small values of a COCO file: numbers, ids, flags and categories."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from ...core.errors import InputError, format_list
from ..findings import Findings
from ..text import brief, check_decoded, class_name, fold

_FLAGS = {"none": 0, "": 0, "0": 0, "0.0": 0, "false": 0, "1": 1, "1.0": 1, "true": 1}


def numbers(values: Any, field: str) -> list[float]:
    """A list of finite numbers, which may be written as strings."""
    try:
        result = [float(value) for value in values] if isinstance(values, list) else [math.nan]
    except (TypeError, ValueError, OverflowError):
        result = [math.nan]
    if not math.isfinite(sum(result)):
        raise InputError(f'"{field}" is {brief(values)}. Write numbers, such as 12 or 12.5.')
    return result


def identifier(entry: dict[str, Any], field: str) -> int | str:
    """An id. 7, 7.0 and "7" are the same one."""
    value = entry.get(field)
    if type(value) is int:
        return value
    if not isinstance(value, str | float) or value == "":
        raise InputError(f'"{field}" is {brief(value)}. Give it a number.')
    check_decoded(str(value), f'the "{field}"')
    whole = re.fullmatch(r"(0|-?[1-9]\d{0,30})(\.0)?", str(value).strip())
    return int(whole[1]) if whole else str(value)


def flag(entry: dict[str, Any], field: str) -> int:
    value = _FLAGS.get(str(entry.get(field)).strip().lower())
    if value is None:
        raise InputError(f'"{field}" is {brief(entry[field])}. Write 0 or 1.')
    return value


def read_categories(
    entries: list[dict[str, Any]], used: set[str], findings: Findings
) -> dict[int | str, dict[str, Any]]:
    """The categories by their id in the file, in order. Ids that are text get numbers.

    Args:
        used: the category ids that annotations have, as text.
    """
    found: dict[int | str, dict[str, Any]] = {}
    for number, entry in enumerate(entries, 1):
        try:
            key = identifier(entry, "id")
            name = class_name("" if entry.get("name") is None else str(entry["name"]))
            if not name:
                raise InputError('it has no "name". Give it one.')
            points = entry.get("keypoints")
            points = [str(point) for point in points] if isinstance(points, list) else []
            for point in points:
                check_decoded(point, "the keypoint name")
            if key in found and found[key]["name"] != name:
                raise InputError(f"{brief(found[key]['name'])!r} has the same id. Renumber one.")
        except InputError as error:
            findings.error(f"category {number}: {error}")
            continue
        if str(key) not in used and _is_roboflow_parent(entry, entries):
            findings.note("categories that only group the others, left out", name)
            continue
        # VIA lists a category again for each object that has it.
        category = found.setdefault(key, {"name": name, "keypoints": points})
        if "frequency" in entry:  # LVIS scores rare, common and frequent classes apart
            category["frequency"] = entry["frequency"]
    counts = Counter(category["name"] for category in found.values())
    repeated = [brief(name) for name, count in counts.items() if count > 1]
    if repeated:
        findings.error(
            f"several categories are named {format_list(repeated)}. Give each its own name."
        )
    order = sorted(found, key=lambda key: (isinstance(key, str), key))
    ids = order if all(isinstance(key, int) for key in order) else range(1, len(order) + 1)
    return {key: {**found[key], "id": number} for key, number in zip(order, ids)}


def match_classes(
    categories: dict[Any, dict[str, Any]], used: set[str], classes: Sequence[str] | None
) -> dict[Any, dict[str, Any]]:
    """One category for each of ``classes``, by name. Those that the file lacks get new ids."""
    if not classes:
        return categories
    exact = {category["name"]: key for key, category in categories.items()}
    spelled = {fold(name): key for name, key in exact.items() if name not in classes}
    free = max((category["id"] for category in categories.values()), default=0) + 1
    matched: dict[Any, dict[str, Any]] = {}
    for number, name in enumerate(classes, free):
        key = exact.get(name, spelled.get(fold(name)))
        if key is None or key in matched:
            matched[(name,)] = {"name": name, "keypoints": [], "id": number, "frequency": "r"}
        else:
            matched[key] = categories[key]
    is_any_lost = any(str(key) in used for key in categories.keys() - matched.keys())
    return categories if is_any_lost else matched


def _is_roboflow_parent(entry: dict[str, Any], entries: list[dict[str, Any]]) -> bool:
    """Roboflow lists the project's name as a first category, and as the parent of all others."""
    if entry.get("supercategory") != "none" or len(entries) < 2:
        return False
    return all(other is entry or other.get("supercategory") == entry["name"] for other in entries)
