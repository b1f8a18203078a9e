"""The evaluator for panoptic segmentation.

detectron2's own needs panopticapi, which its authors publish on no package index.
"""

import json
import os
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.evaluation import DatasetEvaluator
from detectron2.utils.file_io import PathManager
from PIL import Image

from ..core.comm.collectives import get_rank
from ..core.comm.gather import gather_on_main
from ..core.errors import InputError
from .inference import without_padding

_VOID = 0
_MATCHES, _ERRORS, _IOU = range(3)

# For each category id: its matches, its missed plus false segments, and its matches' summed IoU.
Tally = dict[int, list[float]]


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
        self._is_thing = {category["id"]: category["isthing"] for category in truth["categories"]}
        self._things = _inverted(metadata.get("thing_dataset_id_to_contiguous_id"))
        self._stuff = _inverted(metadata.get("stuff_dataset_id_to_contiguous_id"))
        self.reset()

    def reset(self) -> None:
        self._tallies: dict[Any, Tally] = {}

    def process(self, inputs: list[dict[str, Any]], outputs: list[dict[str, Any]]) -> None:
        for sample, output in zip(*without_padding(inputs, outputs)):
            entry = self._truth[str(sample["image_id"])]
            path = os.path.join(self._metadata.panoptic_root, entry["file_name"])
            with PathManager.open(path, "rb") as file:
                colours = np.asarray(Image.open(file).convert("RGB"), np.int64)
            truth = colours @ [1, 256, 256**2]  # a colour's channels are the bytes of a segment id
            predicted, categories = self._prediction(*output["panoptic_seg"])
            if truth.shape != predicted.shape:
                raise InputError(f"{path} does not have the size of its image. Make it again.")
            segments = {segment["id"]: segment for segment in entry["segments_info"]}
            tally = _match(truth, segments, predicted, categories)
            self._tallies.setdefault(sample["image_id"], tally)

    def _prediction(self, ids: Any, segments: Any) -> tuple[np.ndarray, dict[int, int]]:
        """Each pixel's segment id, and each segment's category id in the data set."""
        ids = ids.cpu().numpy().astype(np.int64)
        if segments is None:  # each pixel is then class * label_divisor + instance, or -1 for void
            ids = ids + 1
            divisor = self._metadata.label_divisor
            known = self._stuff | self._things
            present = [key for key in np.unique(ids).tolist() if key != _VOID]
            return ids, {key: known[(key - 1) // divisor] for key in present}
        return ids, {segment["id"]: self._category_of(segment) for segment in segments}

    def _category_of(self, segment: Mapping[str, Any]) -> int:
        if "isthing" not in segment:  # the model has given the data set's own id
            return segment["category_id"]
        table = self._things if segment["isthing"] else self._stuff
        return table[segment["category_id"]]

    def evaluate(self) -> dict[str, dict[str, float]] | None:
        gathered = gather_on_main(self._tallies, self._ids)
        if get_rank() != 0:
            return None
        totals: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(3))
        for tally in gathered.values():
            for category, counts in tally.items():
                totals[category] += counts
        results = {}
        for suffix, kinds in (("", (0, 1)), ("_th", (1,)), ("_st", (0,))):
            rows = [totals[key] for key in sorted(totals) if self._is_thing[key] in kinds]
            matches, errors, iou = np.reshape(rows, (-1, 3)).T
            sq = iou / np.maximum(matches, 1)
            rq = matches / (matches + errors / 2)
            for key, values in (("PQ", sq * rq), ("SQ", sq), ("RQ", rq)):
                results[key + suffix] = 100 * float(values.mean()) if rows else np.nan
        return {"panoptic_seg": results}


def _inverted(mapping: Mapping[int, int]) -> dict[int, int]:
    return {value: key for key, value in mapping.items()}


def _match(
    truth: np.ndarray,
    segments: Mapping[int, Mapping[str, Any]],
    predicted: np.ndarray,
    categories: Mapping[int, int],
) -> Tally:
    """Segments of one class match above an IoU of 0.5, so each has at most one match."""
    # Each pixel's two ids are packed into one number, so that np.unique counts the pairs.
    pairs, counts = np.unique(truth << 32 | predicted, return_counts=True)
    shared = Counter({divmod(pair, 1 << 32): n for pair, n in zip(pairs.tolist(), counts.tolist())})
    true_area: Counter[int] = Counter()
    area: Counter[int] = Counter()
    for (real, found), pixels in shared.items():
        true_area[real] += pixels
        area[found] += pixels
    missed = {key for key, segment in segments.items() if not segment.get("iscrowd")}
    # As in panopticapi, only the last crowd segment of a class excuses a detection.
    crowds = {s["category_id"]: key for key, s in segments.items() if key not in missed}
    unmatched = categories.keys() & area.keys()
    tally: Tally = defaultdict(lambda: [0, 0, 0.0])
    for (real, found), pixels in shared.items():
        if real in missed and categories.get(found) == segments[real]["category_id"]:
            iou = pixels / (true_area[real] + area[found] - pixels - shared[_VOID, found])
            if iou > 0.5:
                tally[categories[found]][_MATCHES] += 1
                tally[categories[found]][_IOU] += iou
                missed.remove(real)
                unmatched.discard(found)
    for real in missed:
        tally[segments[real]["category_id"]][_ERRORS] += 1
    for found in unmatched:  # one that lies mostly on void or on a crowd of its class is no error
        excused = {_VOID, crowds.get(categories[found], _VOID)}
        if sum(shared[real, found] for real in excused) <= area[found] / 2:
            tally[categories[found]][_ERRORS] += 1
    return dict(tally)
