"""detectron2's LVIS evaluator, counting each image once."""

import inspect
from contextlib import redirect_stdout
from io import StringIO
from typing import Any

import numpy as np
from detectron2.data import DatasetCatalog
from detectron2.evaluation import LVISEvaluator

from ..core.comm.collectives import failing_together, get_rank
from ..core.comm.gather import gather_on_main
from ..core.errors import InputError
from ..data.coco.reader import LVIS_KEYS
from ..data.spec import without_part
from .coco import by_image, ground_truth, scratch_dataset
from .inference import with_boxes, without_padding


def check_lvis_package(name: str) -> None:
    """Refuse at the start what would fail at the first evaluation."""
    need = f"{name!r} is an LVIS set, whose labels are partial, so it is scored by the lvis package"
    try:
        from lvis import LVISEval
    except ImportError:
        raise InputError(
            f"{need}. Install lvis from its repository, lvis-dataset/lvis-api."
        ) from None
    if "np.float)" in inspect.getsource(LVISEval) and "float" not in vars(np):
        raise InputError(
            f"{need}. The installed lvis uses np.float, which NumPy has dropped. Install it from "
            "its repository, lvis-dataset/lvis-api, or use a NumPy before 1.24."
        )


class CountOnceLVISEvaluator(LVISEvaluator):
    """Repeated images count once, and missing ones are an error. LVIS counts 300 detections."""

    takes = frozenset({"instances", "proposals"})
    _predictions: list[dict[str, Any]]

    def __init__(self, dataset_name: str, *, output_dir: str | None = None) -> None:
        self._ids = [record["image_id"] for record in DatasetCatalog.get(dataset_name)]
        whole = without_part(dataset_name)
        truth = ground_truth(whole)
        tested = set(self._ids)  # a held-out part has only some of the images
        empty_lists: dict[str, Any] = {key: [] for key in LVIS_KEYS}
        truth["images"] = [empty_lists | x for x in truth["images"] if x["id"] in tested]
        truth["annotations"] = [x for x in truth.get("annotations", ()) if x["image_id"] in tested]
        truth["categories"] = [{"frequency": "f"} | category for category in truth["categories"]]
        with scratch_dataset(whole, truth) as scratch:
            super().__init__(scratch, distributed=False, output_dir=output_dir)

    def process(self, inputs: list[Any], outputs: list[Any]) -> None:
        inputs, outputs = without_padding(inputs, outputs)
        super().process(inputs, [with_boxes(output) for output in outputs])

    def evaluate(self) -> dict[str, Any]:
        gathered = gather_on_main(by_image(self._predictions), self._ids)
        self._predictions = list(gathered.values())
        with failing_together(), redirect_stdout(StringIO()):
            return super().evaluate() if get_rank() == 0 else {}
