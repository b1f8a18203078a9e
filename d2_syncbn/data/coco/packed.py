"""Keeping a COCO file's records and labels in little memory, without a second copy of its masks."""

import pickle
from typing import Any, NamedTuple

from detectron2.structures import BoxMode

Entry = dict[str, Any]

_OBJECT_KEYS = ("iscrowd", "bbox", "keypoints", "category_id", "segmentation")


class PackedLabels(NamedTuple):
    """What scoring needs beyond the records. `Packer.add` says what each image has."""

    categories: list[Entry]
    images: list[bytes]


def as_object(annotation: Entry) -> Entry:
    """The annotation as detectron2's records hold it."""
    obj = {key: annotation[key] for key in _OBJECT_KEYS if key in annotation}
    if "keypoints" in obj:  # COCO's are pixel indices, and detectron2's are coordinates
        obj["keypoints"] = [v if n % 3 == 2 else v + 0.5 for n, v in enumerate(obj["keypoints"])]
    return obj | {"bbox_mode": BoxMode.XYWH_ABS}


class Packer:
    def __init__(self) -> None:
        self._images: dict[Any, tuple[bytes, bytes]] = {}

    def add(self, record: Entry, lvis_lists: Entry, labels: list[Any]) -> None:
        """``labels`` has an item for each annotation of the image.

        That is its area if the record's next object says all the rest. Otherwise it is the complete
        annotation, with whether the record has an object for it.
        """
        self._images[record["image_id"]] = pickle.dumps(record), pickle.dumps((lvis_lists, labels))

    def finish(self, categories: list[Entry]) -> tuple[list[bytes], PackedLabels]:
        """The images are in the order of their ids, as detectron2 has them."""
        images = [self._images[image_id] for image_id in sorted(self._images)]
        labels = PackedLabels(categories, [labels for _, labels in images])
        return [record for record, _ in images], labels


def unpack_labels(records: list[Entry], packed: PackedLabels) -> Entry:
    """The content of a complete COCO file, apart from its annotations' ids."""
    images = []
    annotations = []
    for record, pickled in zip(records, packed.images):
        lvis_lists, labels = pickle.loads(pickled)
        image_id = record["image_id"]
        size = {key: record[key] for key in ("file_name", "width", "height")}
        images.append({"id": image_id, **size, **lvis_lists})
        objects = iter(record["annotations"])
        for label in labels:
            if isinstance(label, tuple):
                annotation, has_object = label
                if has_object:
                    next(objects)
            else:
                annotation = next(objects)
                del annotation["bbox_mode"]
                category = packed.categories[annotation["category_id"]]
                annotation.update(area=label, category_id=category["id"])
            annotations.append(annotation | {"image_id": image_id})
    categories = [dict(category) for category in packed.categories]
    return {"categories": categories, "images": images, "annotations": annotations}
