"""Checking a run's data sets before the first step, for both kinds of config."""

import os
from collections.abc import Callable, Sequence
from functools import partial

from detectron2.data import DatasetCatalog, MetadataCatalog

from ..core.errors import Check, InputError, problems_of
from .catalog import is_voc


def dataset_checks(
    train: Sequence[str],
    test: Sequence[str],
    *,
    prepare: Callable[[str], object],
    class_count: tuple[str, int] | None,
) -> list[Check]:
    """The checks for a run's training and test sets.

    Args:
        prepare: registers a name, or raises an `InputError` that says why it cannot.
        class_count: the config key that sets the model's number of classes, and its value.
    """

    def check(name: str) -> None:
        prepare(name)
        _check_paths(name)
        checks: list[Check] = [partial(_check_records, name, training=name in train)]
        if class_count is not None:
            checks.append(partial(_check_class_count, name, *class_count))
        if problems := problems_of(checks):
            raise InputError("\n".join(problems))

    return [partial(check, name) for name in dict.fromkeys([*train, *test])]


def _check_paths(name: str) -> None:
    metadata = MetadataCatalog.get(name)
    for key in ("json_file", "image_root"):
        path = metadata.get(key)
        if path and "://" not in str(path) and not os.path.exists(path):
            raise InputError(
                f"The data set {name!r} needs {path}, which does not exist. Put it there, or for "
                "a built-in name set DETECTRON2_DATASETS."
            )


def _check_records(name: str, *, training: bool) -> None:
    """Reading a VOC folder checks its files. A COCO file tells its classes only once it is read."""
    metadata = MetadataCatalog.get(name)
    if not (is_voc(name) or (metadata.get("json_file") and metadata.get("thing_classes") is None)):
        return
    if not any(record.get("annotations") for record in DatasetCatalog.get(name)):
        use = "learn from" if training else "score against"
        raise InputError(
            f"The data set {name!r} has no boxes, so there is nothing to {use}. Check that its "
            "annotation files are in place; `d2-syncbn check-data` shows what was found."
        )


def _check_class_count(name: str, key: str, count: int) -> None:
    classes = MetadataCatalog.get(name).get("thing_classes")
    if classes and len(classes) != count:
        raise InputError(
            f"{key} is {count}, and the data set {name!r} has {len(classes)} classes. Set it to "
            f"{len(classes)}."
        )
