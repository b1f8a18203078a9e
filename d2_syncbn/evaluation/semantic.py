"""The evaluator for semantic segmentation.

detectron2 0.6's own uses names that NumPy has removed, and sums over ranks without knowing which
images they saw.
"""

from typing import Any

import numpy as np
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.evaluation import DatasetEvaluator

from ..compat import get_logger
from ..core.comm.collectives import get_rank
from ..core.comm.gather import gather_on_main
from ..core.errors import InputError
from ..data.label_images import read_labels
from .inference import class_table, without_padding

logger = get_logger(__name__)


class SemanticEvaluator(DatasetEvaluator):
    """mIoU, fwIoU, mACC and pACC, and each class's IoU and ACC, with each image counted once.

    A class without ground truth is NaN and is left out of the means. Every rank must call
    `evaluate`, and rank 0 gets ``{"sem_seg": {...}}``.
    """

    takes = frozenset({"sem_seg"})

    def __init__(self, dataset_name: str) -> None:
        records = DatasetCatalog.get(dataset_name)
        metadata = MetadataCatalog.get(dataset_name)
        self._labels = {record["file_name"]: record["sem_seg_file_name"] for record in records}
        self._names = metadata.stuff_classes
        self._ignored = metadata.ignore_label
        self.reset()

    def reset(self) -> None:
        # Each image's non-zero cells of the confusion matrix, and their counts.
        self._cells: dict[str, np.ndarray] = {}

    def process(self, inputs: list[dict[str, Any]], outputs: list[dict[str, Any]]) -> None:
        count = len(self._names)
        for sample, output in zip(*without_padding(inputs, outputs)):
            path = self._labels[sample["file_name"]]
            scores = output["sem_seg"]
            truth = read_labels(path).astype(np.int64)
            labelled = truth != self._ignored
            if scores.shape != (count, *truth.shape) or (truth[labelled] >= count).any():
                raise InputError(
                    f"{path} has the shape {truth.shape} and labels up to "
                    f"{truth[labelled].max(initial=0)}, and the model's output has the shape "
                    f"{tuple(scores.shape)}. The set has {count} classes: check NUM_CLASSES, and "
                    "that the file has one class id for each pixel of its image."
                )
            predicted = scores.argmax(dim=0).cpu().numpy()
            counts = np.bincount(count * truth[labelled] + predicted[labelled])
            cells = np.flatnonzero(counts)
            self._cells.setdefault(sample["file_name"], np.stack([cells, counts[cells]]))

    def evaluate(self) -> dict[str, dict[str, float]] | None:
        gathered = gather_on_main(self._cells, self._labels)
        if get_rank() != 0:
            return None
        confusion = np.zeros((len(self._names),) * 2, np.int64)  # truth by prediction
        for cells, counts in gathered.values():
            confusion.flat[cells] += counts
        correct = confusion.diagonal()
        true = confusion.sum(1)
        predicted = confusion.sum(0)
        true = np.where(true > 0, true, np.nan)
        iou = 100 * correct / (true + predicted - correct)
        accuracy = 100 * correct / true
        results = {
            "mIoU": np.nanmean(iou),
            "fwIoU": np.nansum(iou * true) / np.nansum(true),
            "mACC": np.nanmean(accuracy),
            "pACC": 100 * correct.sum() / np.nansum(true),
        }
        columns = {"IoU": iou.tolist(), "ACC": accuracy.tolist()}
        for key, values in columns.items():
            results |= {f"{key}-{name}": value for name, value in zip(self._names, values)}
        logger.info(f"Segmentation of {len(gathered)} images:\n{class_table(self._names, columns)}")
        return {"sem_seg": {key: float(value) for key, value in results.items()}}
