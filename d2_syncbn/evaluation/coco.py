"""detectron2's COCO evaluator, counting each image once."""

import json
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from io import StringIO
from typing import Any

import numpy as np
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.datasets.coco import convert_to_coco_dict
from detectron2.evaluation import COCOEvaluator
from detectron2.evaluation.coco_evaluation import COCOevalMaxDets
from detectron2.evaluation.rotated_coco_evaluation import RotatedCOCOeval
from detectron2.utils.file_io import PathManager

from ..compat import get_logger
from ..core.comm.collectives import failing_together, get_rank
from ..core.comm.gather import gather_on_main
from ..data.catalog import spec_of
from ..data.coco.objects import is_area
from ..data.coco.reader import temporary_json
from ..data.spec import without_part
from .inference import ROTATED, class_table, output_kinds, with_boxes, without_padding

logger = get_logger(__name__)


_COCO_LIMIT = 100
_NO_LIMIT = 1 << 20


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
    # pycocotools needs fields that tools leave out, and takes a match with id 0 for none.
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
    return {"info": {}, **dataset}


def by_image(predictions: list[dict[str, Any]]) -> dict[Any, dict[str, Any]]:
    """The first of each image's predictions, by the image's id."""
    return {prediction["image_id"]: prediction for prediction in reversed(predictions)}


@contextmanager
def scratch_dataset(name: str, truth: dict[str, Any]) -> Iterator[str]:
    """A name with the metadata of ``name``, whose json_file holds ``truth``.

    detectron2's evaluators take their ground truth only in that way.
    """
    metadata = MetadataCatalog.get(name).as_dict()
    scratch = MetadataCatalog.get(uuid.uuid4().hex)
    scratch.set(**{key: metadata[key] for key in metadata.keys() - {"name", "json_file"}})
    try:
        with temporary_json(truth, "truth.json") as scratch.json_file:
            yield scratch.name
    finally:
        MetadataCatalog.remove(scratch.name)


def _rotated_prediction(image_id: Any, output: dict[str, Any]) -> dict[str, Any]:
    found = output["instances"]
    rows = zip(found.pred_boxes.tensor.tolist(), found.scores.tolist(), found.pred_classes.tolist())
    entries = [
        {"image_id": image_id, "bbox": box, "score": score, "category_id": label}
        for box, score, label in rows
    ]
    return {"image_id": image_id, "instances": entries}


class CountOnceCOCOEvaluator(COCOEvaluator):
    """detectron2's COCO evaluator. Repeated images count once, and missing ones are an error.

    Args:
        limit: the most detections of an image that count, or -1. Any other than COCO's 100 is
            given in the results as "max_detections".
    """

    _predictions: list[dict[str, Any]]

    def __init__(self, dataset_name: str, *, limit: int = _COCO_LIMIT, **options: Any) -> None:
        self._ids = [record["image_id"] for record in DatasetCatalog.get(dataset_name)]
        self._limit = limit
        whole = without_part(dataset_name)
        self._is_part = whole != dataset_name
        # A model with a lower limit scores the same under COCO's, which has the fast evaluation.
        options["max_dets_per_image"] = _NO_LIMIT if limit < 0 else max(limit, _COCO_LIMIT)
        with scratch_dataset(whole, ground_truth(whole)) as scratch:
            super().__init__(scratch, distributed=False, **options)
        self.takes = {"instances", "proposals"}
        if not any(obj["iscrowd"] for obj in self._coco_api.anns.values()):
            self.takes.add(ROTATED)  # detectron2's overlap of rotated boxes knows no crowds

    def process(self, inputs: list[Any], outputs: list[Any]) -> None:
        inputs, outputs = without_padding(inputs, outputs)
        for sample, output in zip(inputs, map(with_boxes, outputs)):
            if ROTATED in output_kinds(output):
                self._predictions.append(_rotated_prediction(sample["image_id"], output))
            else:
                super().process([sample], [output])

    def _eval_predictions(self, predictions: list[Any], img_ids: list[Any] | None = None) -> None:
        found = [entry for prediction in predictions for entry in prediction["instances"]]
        boxes = [entry["bbox"] for entry in (*found, *self._coco_api.anns.values())]
        if not found or all(len(box) == 4 for box in boxes):
            super()._eval_predictions(predictions, img_ids)
            return
        ids = self._category_ids()
        found = [entry | {"category_id": ids[entry["category_id"]]} for entry in found]
        scorer = RotatedCOCOeval(self._coco_api, self._coco_api.loadRes(found), "bbox")
        scorer.params.imgIds = img_ids or scorer.params.imgIds
        scorer.params.maxDets = self._max_dets_per_image
        scorer.evaluate()
        scorer.accumulate()
        COCOevalMaxDets.summarize(scorer)
        names = self._metadata.get("thing_classes")
        self._results["bbox"] = self._derive_coco_results(scorer, "bbox", names)

    def _category_ids(self) -> list[int]:
        """The file's id of each class."""
        numbers = self._metadata.get("thing_dataset_id_to_contiguous_id")
        return sorted(self._coco_api.cats, key=numbers.get if numbers else None)

    def evaluate(self, img_ids: list[Any] | None = None) -> dict[str, Any]:
        mine = by_image(self._predictions)
        if img_ids is not None:
            mine = {image_id: mine[image_id] for image_id in img_ids if image_id in mine}
        elif self._is_part:
            img_ids = self._ids
        gathered = gather_on_main(mine, self._ids if img_ids is None else img_ids)
        self._predictions = list(gathered.values())
        # pycocotools prints its progress, and a summary that detectron2 logs again.
        with failing_together(), redirect_stdout(StringIO()) as printed:
            results = super().evaluate(img_ids) if get_rank() == 0 else {}
        summary = [line for line in printed.getvalue().splitlines() if "Average" in line]
        if summary:
            logger.debug("\n".join(["COCO summary:", *summary]))
        return results

    def _derive_coco_results(
        self, coco_eval: Any, iou_type: str, class_names: list[str] | None = None
    ) -> dict[str, float]:
        """Also each class's AP, in a table that keeps names such as "007" and "a|b" as text."""
        results = super()._derive_coco_results(coco_eval, iou_type)
        if self._limit != _COCO_LIMIT and iou_type != "keypoints":  # keypoints always count 20
            results["max_detections"] = self._limit
        if class_names is None or len(class_names) < 2:
            return results
        if coco_eval is None:  # there are no detections
            return results | {f"AP-{name}": np.nan for name in class_names}
        # The axes are IoU, recall, class, area range and detection limit; -1 is no ground truth.
        by_class = np.moveaxis(coco_eval.eval["precision"][..., 0, -1], -1, 0)
        by_class = by_class[np.searchsorted(coco_eval.params.catIds, self._category_ids())]
        known = [precisions[precisions > -1] for precisions in by_class]
        scores = [float(values.mean() * 100) if values.size else np.nan for values in known]
        logger.info(f"{iou_type} AP of each class:\n{class_table(class_names, {'AP': scores})}")
        return results | {f"AP-{name}": ap for name, ap in zip(class_names, scores, strict=True)}
