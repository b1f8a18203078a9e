"""The evaluator for COCO and LVIS sets."""

import json
import os
import pickle
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import redirect_stdout
from io import StringIO
from types import SimpleNamespace
from typing import IO, Any

import numpy as np
import orjson
import torch
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.datasets.coco import convert_to_coco_dict
from detectron2.evaluation import DatasetEvaluator
from detectron2.evaluation.coco_evaluation import instances_to_coco_json
from detectron2.utils.file_io import PathManager

from ..compat import get_logger, score_proposals
from ..core.collector import collector_paused
from ..core.comm.collectives import failing_together, get_rank
from ..core.comm.gather import gather_on_main
from ..core.errors import InputError
from ..data.catalog import spec_of
from ..data.coco.objects import is_area
from ..data.coco.reader import LVIS_KEYS
from ..data.spec import without_part
from .coco_scores import Entry, Scores, indexed
from .inference import ROTATED, class_table, output_kinds, with_boxes, without_padding
from .precision_recall import Matches

logger = get_logger(__name__)

_COCO_LIMIT = 100
_NO_LIMIT = 1 << 20
_METRICS: dict[str, dict[str, Any]] = {
    "AP": {},
    "AP50": {"iou": 50},
    "AP75": {"iou": 75},
    "APs": {"area": "small"},
    "APm": {"area": "medium"},
    "APl": {"area": "large"},
}


def ground_truth(name: str) -> dict[str, Any]:
    """The entire set's labels as they are now, and never from a file that an earlier run left."""
    spec = spec_of(name)
    file = str(MetadataCatalog.get(name).get("json_file", ""))
    if spec is not None and spec.format == "coco":
        dataset = spec.ground_truth()
    elif file and not file.endswith(f"{name}_coco_format.json"):  # the name of detectron2's cache
        with PathManager.open(file, "rb") as opened:
            dataset = json.load(opened)
    else:
        dataset = convert_to_coco_dict(name)
    # The metric needs fields that tools leave out, and takes a match with id 0 for none.
    objects = dataset.get("annotations", [])
    images = {i["id"]: i for i in dataset["images"]}
    has_masks = any(obj.get("segmentation") for obj in objects)
    for number, obj in enumerate(objects, 1):
        obj.update(id=number, iscrowd=obj.get("iscrowd") or 0)
        if not is_area(obj.get("area")) and not (spec and spec.format == "coco"):
            obj["area"] = obj["bbox"][2] * obj["bbox"][3]
        if "keypoints" in obj and not obj.get("num_keypoints"):
            obj["num_keypoints"] = sum(visibility > 0 for visibility in obj["keypoints"][2::3])
        image = images.get(obj["image_id"])
        if has_masks and not obj.get("segmentation") and image:
            height = image["height"]
            width = image["width"]
            obj["segmentation"] = {"size": [height, width], "counts": [height * width]}  # empty
    return {"info": {}, **dataset, "annotations": objects}


def _only_images(truth: Entry, image_ids: Sequence[Any]) -> Entry:
    tested = set(image_ids)
    images = [image for image in truth["images"] if image["id"] in tested]
    objects = [obj for obj in truth["annotations"] if obj["image_id"] in tested]
    return truth | {"images": images, "annotations": objects}


def _detections_of(output: dict[str, Any], image_id: Any) -> list[Entry]:
    found = output["instances"].to("cpu")
    if ROTATED not in output_kinds(output):
        return instances_to_coco_json(found, image_id)
    rows = zip(found.pred_boxes.tensor.tolist(), found.scores.tolist(), found.pred_classes.tolist())
    return [
        {"image_id": image_id, "bbox": box, "score": score, "category_id": label}
        for box, score, label in rows
    ]


class _PlainPickler:
    """For torch.save of data without tensors. Its own pickler asks of each value if it is one."""

    def __init__(self, file: IO[bytes], protocol: int) -> None:
        self.dump = pickle.Pickler(file, protocol).dump


class CountOnceCOCOEvaluator(DatasetEvaluator):
    """Gives the results and the files of detectron2's ``COCOEvaluator``.

    Repeated images count once, and missing ones are an error. A set without annotations gets only
    the files, for a submission. Every rank must call `evaluate`, and rank 0 gets the results.

    Args:
        limit: the most detections of an image that count, or -1. Any other than COCO's 100 is
            given in the results as "max_detections".
    """

    takes = frozenset({"instances", "proposals", ROTATED})
    _is_lvis = False
    _results_file = "coco_instances_results.json"

    def __init__(
        self,
        dataset_name: str,
        *,
        output_dir: str | None = None,
        kpt_oks_sigmas: Sequence[float] = (),
        limit: int = _COCO_LIMIT,
    ) -> None:
        with collector_paused():
            self._ids = [record["image_id"] for record in DatasetCatalog.get(dataset_name)]
            self._truth = ground_truth(without_part(dataset_name))
        self._is_part = dataset_name != without_part(dataset_name)
        self._dataset = MetadataCatalog.get(without_part(dataset_name))
        self.output_dir = output_dir
        self._sigmas = kpt_oks_sigmas
        self._limit = limit
        self.reset()

    def reset(self) -> None:
        self._predictions: dict[Any, Entry] = {}
        self._box_scores: Scores | None = None

    def process(self, inputs: list[Any], outputs: list[Any]) -> None:
        for sample, output in zip(*without_padding(inputs, outputs)):
            prediction = {"image_id": sample["image_id"]}
            if "instances" in output:
                with collector_paused():
                    prediction["instances"] = _detections_of(with_boxes(output), sample["image_id"])
            if "proposals" in output:
                prediction["proposals"] = output["proposals"].to("cpu")
            self._predictions.setdefault(sample["image_id"], prediction)

    @collector_paused()
    def evaluate(self, img_ids: list[Any] | None = None) -> dict[str, Any]:
        """``img_ids`` names the images to score, in place of all."""
        ids = self._ids if img_ids is None else img_ids
        own = self._predictions
        if img_ids is not None:
            own = {image_id: own[image_id] for image_id in img_ids if image_id in own}
        predictions = list(gather_on_main(own, ids).values())
        is_whole = img_ids is None and not (self._is_part or self._is_lvis)
        truth = _only_images(
            self._truth, [i["id"] for i in self._truth["images"]] if is_whole else ids
        )
        with failing_together(), redirect_stdout(StringIO()):  # pycocotools prints its progress
            return self._results(predictions, truth) if get_rank() == 0 and predictions else {}

    def _results(self, predictions: list[Entry], truth: Entry) -> dict[str, Any]:
        results: dict[str, Any] = OrderedDict()  # as in detectron2
        if self.output_dir:
            PathManager.mkdirs(self.output_dir)
            plain = SimpleNamespace(__name__="pickle", Pickler=_PlainPickler)
            with self._open("instances_predictions.pth") as file:
                torch.save(predictions, file, pickle if "proposals" in predictions[0] else plain)
        if "proposals" in predictions[0]:
            index = indexed(truth) if truth["annotations"] else None
            results |= score_proposals(predictions, index, self.output_dir)
        if "instances" not in predictions[0]:
            return results
        detections = self._with_category_ids(predictions)
        if self.output_dir:
            with self._open(self._results_file) as file:
                file.write(orjson.dumps(detections, option=orjson.OPT_SERIALIZE_NUMPY))
        if not self._truth["annotations"]:
            logger.info(f"The set has no annotations, so only {self._results_file} is written.")
            return results
        tasks = {"bbox": "bbox", "keypoints": "keypoints", "segm": "segmentation"}
        for task, field in tasks.items():
            if task == "bbox" or (detections and field in detections[0]):
                results[task] = self._score(task, truth, detections)
        return results

    def _open(self, name: str) -> Any:
        return PathManager.open(os.path.join(self.output_dir or "", name), "wb")

    def _category_ids(self) -> list[int]:
        """The file's id of each class."""
        numbers = self._dataset.get("thing_dataset_id_to_contiguous_id")
        return sorted(
            numbers or [c["id"] for c in self._truth["categories"]], key=numbers and numbers.get
        )

    def _with_category_ids(self, predictions: list[Entry]) -> list[Entry]:
        ids = self._category_ids()
        detections = [entry for prediction in predictions for entry in prediction["instances"]]
        unknown = {entry["category_id"] for entry in detections} - set(range(len(ids)))
        if unknown:
            raise InputError(
                f"The model has predicted the class {max(unknown)}, and {self._dataset.name!r} has "
                f"{len(ids)} classes. Check NUM_CLASSES."
            )
        return [entry | {"category_id": ids[entry["category_id"]]} for entry in detections]

    def _metrics(self, task: str) -> dict[str, dict[str, Any]]:
        """What each result averages over."""
        metrics = {k: v for k, v in _METRICS.items() if (k, task) != ("APs", "keypoints")}
        names = self._dataset.get("thing_classes") or ()
        for name, category in zip(names, self._category_ids()) if len(names) > 1 else ():
            metrics[f"AP-{name}"] = {"categories": [category]}
        return metrics

    def _score(self, task: str, truth: Entry, detections: list[Entry]) -> dict[str, float]:
        metrics = self._metrics(task)
        results = dict.fromkeys(metrics, np.nan)
        if detections:
            # A model with a lower limit scores the same under COCO's.
            limit = _NO_LIMIT if self._limit < 0 else max(self._limit, _COCO_LIMIT)
            scores = Scores(
                truth, detections, task, limit=limit, sigmas=self._sigmas, is_lvis=self._is_lvis
            )
            results = {name: scores.average_precision(**over) for name, over in metrics.items()}
            logger.debug("\n".join([f"The summary of {task}:", *scores.summary()]))
            if task == "bbox":
                self._box_scores = scores
        by_class = {name[3:]: ap for name, ap in results.items() if name.startswith("AP-")}
        if by_class:
            table = class_table(list(by_class), {"AP": list(by_class.values())})
            logger.info(f"{task} AP of each class:\n{table}")
        if self._limit != _COCO_LIMIT and task != "keypoints":  # keypoints always count 20
            results["max_detections"] = self._limit
        return results

    def matches(self) -> Matches | None:
        """Those of the last evaluation's boxes, on rank 0."""
        if self._box_scores is None:
            return None
        ids = self._category_ids()
        return self._box_scores.matches(
            ids, self._dataset.get("thing_classes") or list(map(str, ids))
        )


class CountOnceLVISEvaluator(CountOnceCOCOEvaluator):
    """The same for detectron2's ``LVISEvaluator``. LVIS counts 300 detections of an image."""

    _is_lvis = True
    _results_file = "lvis_instances_results.json"

    def __init__(self, dataset_name: str, *, output_dir: str | None = None) -> None:
        super().__init__(dataset_name, output_dir=output_dir)
        empty_lists: Entry = {key: [] for key in LVIS_KEYS}
        truth = self._truth
        truth["images"] = [empty_lists | image for image in truth["images"]]
        truth["categories"] = [{"frequency": "f"} | category for category in truth["categories"]]

    def _metrics(self, task: str) -> dict[str, dict[str, Any]]:
        metrics = dict(_METRICS)
        for frequency in "rcf":
            ids = [c["id"] for c in self._truth["categories"] if c["frequency"] == frequency]
            metrics[f"AP{frequency}"] = {"categories": ids}
        return metrics
