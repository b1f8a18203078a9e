"""detectron2's COCO evaluator, counting each image once."""

import uuid
from contextlib import redirect_stdout
from io import StringIO
from typing import Any

import numpy as np
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.evaluation import COCOEvaluator

from ..compat import get_logger
from ..core.comm.collectives import failing_together, get_rank
from ..core.comm.gather import gather_on_main
from ..data.coco.reader import temporary_json
from ..data.holdout import source_of
from ..data.spec import COCOEntry
from .run import class_table, without_padding

logger = get_logger(__name__)


class CountOnceCOCOEvaluator(COCOEvaluator):
    """detectron2's COCO evaluator. Repeated images count once, and missing ones are an error."""

    _predictions: list[dict[str, Any]]

    def __init__(self, dataset_name: str, **options: Any) -> None:
        self._ids = [record["image_id"] for record in DatasetCatalog.get(dataset_name)]
        source = source_of(dataset_name)
        self._is_part, entry = source != dataset_name, DatasetCatalog.data[source]
        if not isinstance(entry, COCOEntry):
            super().__init__(source, distributed=False, **options)
            self._complete_ground_truth()
            return
        # The base class takes its ground truth only from the json_file of a name's metadata.
        scratch = MetadataCatalog.get(uuid.uuid4().hex).set(**entry.file.metadata)
        try:
            with temporary_json(entry.file.text, "truth.json") as scratch.json_file:
                super().__init__(scratch.name, distributed=False, **options)
        finally:
            MetadataCatalog.remove(scratch.name)

    def _complete_ground_truth(self) -> None:
        """pycocotools needs fields that tools leave out, and takes a match with id 0 for none."""
        dataset = self._coco_api.dataset
        dataset.setdefault("info", {})
        for number, obj in enumerate(dataset.get("annotations", []), 1):
            obj.update(id=number, iscrowd=obj.get("iscrowd") or 0)
            if obj.get("area") is None:
                obj["area"] = obj["bbox"][2] * obj["bbox"][3]
        with redirect_stdout(StringIO()):
            self._coco_api.createIndex()

    def process(self, inputs: list[Any], outputs: list[Any]) -> None:
        super().process(*without_padding(inputs, outputs))

    def evaluate(self, img_ids: list[Any] | None = None) -> dict[str, Any]:
        mine = {prediction["image_id"]: prediction for prediction in reversed(self._predictions)}
        if img_ids is not None:
            mine = {image_id: mine[image_id] for image_id in img_ids if image_id in mine}
        elif self._is_part:
            img_ids = self._ids
        gathered = gather_on_main(mine, self._ids if img_ids is None else img_ids)
        self._predictions = list(gathered.values())
        # pycocotools prints its progress, and a summary that detectron2 logs again.
        with failing_together(), redirect_stdout(StringIO()) as printed:
            results = super().evaluate(img_ids) if get_rank() == 0 else {}
        if summary := [line for line in printed.getvalue().splitlines() if "Average" in line]:
            logger.info("\n".join(["COCO summary:", *summary]))
        return results

    def _derive_coco_results(
        self, coco_eval: Any, iou_type: str, class_names: list[str] | None = None
    ) -> dict[str, float]:
        """Also each class's AP, in a table that keeps names such as "007" and "a|b" as text."""
        results = super()._derive_coco_results(coco_eval, iou_type)
        if coco_eval is None or len(class_names or ()) < 2:
            return results
        assert class_names is not None
        # The axes are IoU, recall, class, area range and detection limit; -1 is no ground truth.
        by_class = np.moveaxis(coco_eval.eval["precision"][..., 0, -1], -1, 0)
        scores = [float(np.mean(p[p > -1]) * 100) if (p > -1).any() else np.nan for p in by_class]
        logger.info(f"{iou_type} AP of each class:\n{class_table(class_names, {'AP': scores})}")
        return results | {f"AP-{name}": ap for name, ap in zip(class_names, scores, strict=True)}
