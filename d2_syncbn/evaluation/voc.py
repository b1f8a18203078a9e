"""The Pascal VOC evaluator."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.evaluation import DatasetEvaluator
from detectron2.utils.file_io import PathManager

from ..compat import get_logger
from ..core.comm.collectives import failing_together, get_rank
from ..core.comm.gather import gather_on_main
from ..core.errors import InputError
from ..data.catalog import ensure_registered, voc_spec_of
from ..data.spec import without_part
from ..data.text import file_names
from .average_precision import Boxes, average_precisions, correct_detections
from .inference import class_table, with_boxes, without_padding
from .precision_recall import Matches

logger = get_logger(__name__)


class VOCEvaluator(DatasetEvaluator):
    """A drop-in for detectron2's ``PascalVOCDetectionEvaluator`` that counts each image once.

    Tied scores rank by the split's image order and then by detection order, so the result is
    bit-identical on any number of ranks. An image that no rank processed is an error. A class
    without ground truth is NaN and is left out of the means. Every rank must call `evaluate`,
    and rank 0 gets ``{"bbox": {"AP": ..., "AP50": ..., "AP75": ..., "AP-<class>": ...}}``.

    Args:
        iou_thresholds: "AP" is the mean over these. The default is 0.5 to 0.95 in steps of 0.05.
        output_dir: where to write the devkit's submission files, if anywhere.
    """

    takes = frozenset({"instances"})

    def __init__(
        self,
        dataset_name: str,
        *,
        iou_thresholds: Sequence[float] | None = None,
        output_dir: str | None = None,
    ) -> None:
        if iou_thresholds is None:
            iou_thresholds = [percent / 100 for percent in range(50, 100, 5)]
        self._thresholds = [round(float(threshold), 10) for threshold in iou_thresholds]
        if not self._thresholds or not all(0 <= t < 1 for t in self._thresholds):
            raise InputError(f"iou_thresholds is {self._thresholds}. Pass values such as [0.5].")
        ensure_registered(dataset_name)
        truth = voc_spec_of(dataset_name).ground_truth()
        self._name = dataset_name
        self.output_dir = output_dir
        self._metadata = MetadataCatalog.get(dataset_name)
        self._ids = list(truth)
        if dataset_name != without_part(dataset_name):
            held_out = {str(record["image_id"]) for record in DatasetCatalog.get(dataset_name)}
            self._ids = [image_id for image_id in truth if image_id in held_out]
        objects = [obj for image_id in self._ids for obj in truth[image_id]]
        self._truth = Boxes(
            np.repeat(np.arange(len(self._ids)), [len(truth[image_id]) for image_id in self._ids]),
            np.array([obj["category_id"] for obj in objects], np.int64),
            np.array([obj["bbox"] for obj in objects], np.float64).reshape(-1, 4),
        )
        self._difficult = np.array([obj["difficult"] for obj in objects], bool)
        self.reset()

    def reset(self) -> None:
        # Rows of x0, y0, x1, y1, score and class. Bytes travel far faster than small arrays.
        self._detections: dict[str, bytes] = {}
        self._scored: tuple[Boxes, np.ndarray] | None = None

    def process(self, inputs: list[dict[str, Any]], outputs: list[dict[str, Any]]) -> None:
        for sample, output in zip(*without_padding(inputs, outputs)):
            found = with_boxes(output)["instances"].to("cpu")
            columns = (found.pred_boxes.tensor, found.scores, found.pred_classes)
            rows = np.column_stack([column.detach().double().numpy() for column in columns])
            self._detections.setdefault(str(sample["image_id"]), rows.tobytes())

    def evaluate(self) -> dict[str, dict[str, float]] | None:
        gathered = gather_on_main(self._detections, self._ids)
        with failing_together():
            results = self._score(gathered) if get_rank() == 0 else None
        return results

    def _score(self, gathered: dict[str, bytes]) -> dict[str, dict[str, float]]:
        names = self._metadata.thing_classes
        parts = [gathered[image_id] for image_id in self._ids]
        rows = np.frombuffer(b"".join(parts)).reshape(-1, 6)
        images = np.repeat(np.arange(len(parts)), [len(part) // (6 * 8) for part in parts])
        bad = ~np.isfinite(rows).all(axis=1) | (rows[:, 5] < 0) | (rows[:, 5] >= len(names))
        if bad.any():
            raise InputError(
                f"Image {self._ids[images[bad][0]]!r} has a detection that is not finite or not "
                f"of one of the {len(names)} classes: {rows[bad][0].tolist()}. Check NUM_CLASSES."
            )
        detections = Boxes(images, rows[:, 5].astype(np.int64), rows[:, :4])
        scores = rows[:, 4]
        self._scored = detections, scores
        if self.output_dir:
            self._write_submission(self.output_dir, detections, scores)
        table = average_precisions(
            detections,
            scores,
            self._truth,
            self._difficult,
            num_classes=len(names),
            thresholds=self._thresholds,
            eleven_point=self._metadata.get("year") == 2007,
        )
        columns = {"AP": table.mean(axis=1)}
        for column, threshold in enumerate(self._thresholds):
            if threshold in (0.5, 0.75):
                columns[f"AP{threshold * 100:.0f}"] = table[:, column]
        has_truth = ~np.isnan(columns["AP"])
        results = {
            key: float(values[has_truth].mean()) if has_truth.any() else np.nan
            for key, values in columns.items()
        }
        for key, values in columns.items():
            results |= {f"{key}-{name}": float(value) for name, value in zip(names, values)}
        self._log(columns, has_truth)
        return {"bbox": results}

    def matches(self) -> Matches | None:
        """Those of the last evaluation, on rank 0."""
        if self._scored is None:
            return None
        detections, scores = self._scored
        names = self._metadata.thing_classes
        is_counted, is_correct = correct_detections(
            detections, scores, self._truth, self._difficult, len(names)
        )
        positives = np.bincount(self._truth.classes[~self._difficult], minlength=len(names))
        columns = detections.classes, scores, is_correct
        return Matches(names, positives, *(column[is_counted] for column in columns))

    def _log(self, columns: dict[str, np.ndarray], has_truth: np.ndarray) -> None:
        kind = "11-point" if self._metadata.get("year") == 2007 else "all-point"
        table = class_table(
            self._metadata.thing_classes, {k: v.tolist() for k, v in columns.items()}
        )
        logger.info(f"{kind} AP on {len(self._ids)} images of {self._name}:\n{table}")
        if not has_truth.all():
            logger.warning(
                f"{(~has_truth).sum()} class(es) lack ground truth and are left out of the means."
                " detectron2's evaluator counts them as 0 or NaN, so its means differ."
            )

    def _write_submission(self, folder: str, detections: Boxes, scores: np.ndarray) -> None:
        PathManager.mkdirs(folder)
        pixels = detections.xyxy + np.array([1, 1, 0, 0])
        [split] = file_names([os.path.basename(self._metadata.split).removesuffix(".txt")])
        for label, name in enumerate(file_names(self._metadata.thing_classes)):
            chosen = detections.classes == label
            rows = zip(*(part[chosen].tolist() for part in (detections.images, scores, pixels)))
            text = "".join(
                f"{self._ids[image]} {score:.9g} {x0:.4f} {y0:.4f} {x1:.4f} {y1:.4f}\n"
                for image, score, (x0, y0, x1, y1) in rows
            )
            file_name = f"comp4_det_{split}_{name}.txt"
            with PathManager.open(os.path.join(folder, file_name), "wb") as file:
                file.write(text.encode(errors="surrogateescape"))
