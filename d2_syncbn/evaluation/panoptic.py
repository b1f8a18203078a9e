"""The evaluator for panoptic segmentation.

detectron2's own needs panopticapi, which its authors publish on no package index.
"""

import json
from collections.abc import Mapping
from typing import Any

import hotcoco
import numpy as np
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.evaluation import DatasetEvaluator
from detectron2.utils.file_io import PathManager

from ..core.comm.collectives import failing_together, get_rank
from ..core.comm.gather import gather_on_main
from ..core.errors import InputError
from .coco_scores import Entry
from .inference import without_padding

_SUFFIXES = {"All": "", "Things": "_th", "Stuff": "_st"}


class PanopticEvaluator(DatasetEvaluator):
    """COCO's PQ, SQ and RQ over all classes, things and stuff, with each image counted once.

    Every rank must call `evaluate`, and rank 0 gets ``{"panoptic_seg": {...}}``.
    """

    takes = frozenset({"panoptic_seg"})

    def __init__(self, dataset_name: str) -> None:
        self._ids = [record["image_id"] for record in DatasetCatalog.get(dataset_name)]
        metadata = MetadataCatalog.get(dataset_name)
        self._metadata = metadata
        with PathManager.open(metadata.panoptic_json, "rb") as file:
            truth = json.load(file)
        self._truth = {str(entry["image_id"]): entry for entry in truth["annotations"]}
        self._categories = [
            {"id": category["id"], "name": str(category["id"]), "isthing": category["isthing"]}
            for category in truth["categories"]
        ]
        self._things = _inverted(metadata.get("thing_dataset_id_to_contiguous_id"))
        self._stuff = _inverted(metadata.get("stuff_dataset_id_to_contiguous_id"))
        self.reset()

    def reset(self) -> None:
        self._predictions: dict[Any, tuple[tuple[int, ...], list[Entry]]] = {}

    def process(self, inputs: list[dict[str, Any]], outputs: list[dict[str, Any]]) -> None:
        for sample, output in zip(*without_padding(inputs, outputs)):
            ids, segments_info = output["panoptic_seg"]
            pixels = np.asfortranarray(ids.cpu().numpy())
            segments = []
            for key, category in self._categories_of(pixels, segments_info).items():
                mask = pixels == key
                if mask.any():
                    encoded = hotcoco.mask.encode(mask.view(np.uint8))
                    segments.append({"category_id": category, "segmentation": encoded})
            self._predictions.setdefault(sample["image_id"], (pixels.shape, segments))

    def _categories_of(self, pixels: np.ndarray, segments_info: Any) -> dict[int, int]:
        """Each segment's category id in the data set, by the segment's id in ``pixels``."""
        if segments_info is not None:
            return {segment["id"]: self._category_of(segment) for segment in segments_info}
        # Each pixel is then class * label_divisor + instance, or -1 for void.
        known = self._stuff | self._things
        present = [key for key in np.unique(pixels).tolist() if key != -1]
        return {key: known[key // self._metadata.label_divisor] for key in present}

    def _category_of(self, segment: Mapping[str, Any]) -> int:
        if "isthing" not in segment:  # the model has given the data set's own id
            return segment["category_id"]
        table = self._things if segment["isthing"] else self._stuff
        return table[segment["category_id"]]

    def evaluate(self) -> dict[str, dict[str, float]] | None:
        predictions = gather_on_main(self._predictions, self._ids)
        with failing_together():
            return {"panoptic_seg": self._score(predictions)} if get_rank() == 0 else None

    def _score(self, predictions: dict[Any, Any]) -> dict[str, float]:
        """The images get numbers, since hotcoco takes no text for an id."""
        images = []
        expected = []
        found: list[Entry] = []
        for number, (image_id, ((height, width), segments)) in enumerate(predictions.items()):
            images.append({"id": number, "height": height, "width": width})
            expected.append(_labels_of(self._truth[str(image_id)]) | {"image_id": number})
            for segment in segments:
                found.append(segment | {"id": len(found) + 1, "image_id": number})
        common = {"images": images, "categories": self._categories}
        folder = PathManager.get_local_path(str(self._metadata.panoptic_root))
        try:
            scorer = hotcoco.panoptic.PanopticEval(
                common | {"annotations": expected},
                common | {"annotations": found},
                gt_folder=folder,
            )
            scorer.evaluate()
        except (ValueError, OSError) as error:
            raise InputError(
                f"The labels in {folder} do not fit {self._metadata.panoptic_json} or their images "
                f"({error}). Make them again."
            ) from None
        totals = scorer.results()
        results = {}
        for group, suffix in _SUFFIXES.items():
            for key in ("PQ", "SQ", "RQ"):
                has_classes = totals[group]["n"] > 0
                results[key + suffix] = 100 * totals[group][key.lower()] if has_classes else np.nan
        return results


def _labels_of(entry: Entry) -> Entry:
    """An image's segments without their written areas, so that their pixels are counted."""
    segments = [
        {"id": s["id"], "category_id": s["category_id"], "iscrowd": bool(s.get("iscrowd"))}
        for s in entry["segments_info"]
    ]
    return {"file_name": entry["file_name"], "segments_info": segments}


def _inverted(mapping: Mapping[int, int]) -> dict[int, int]:
    return {value: key for key, value in mapping.items()}
