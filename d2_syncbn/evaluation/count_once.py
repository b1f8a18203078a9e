"""Keeping padding and repeats out of other evaluators' metrics."""

from collections.abc import Sequence
from typing import Any

from detectron2.data import DatasetCatalog
from detectron2.evaluation import COCOEvaluator, DatasetEvaluator, DatasetEvaluators

from ..core.comm.collectives import failing_together, get_rank
from ..core.comm.gather import gather_on_main
from ..data.test_loader import PADDING_KEY


def without_padding(inputs: list[Any], outputs: list[Any]) -> tuple[list[Any], list[Any]]:
    real = [n for n, x in enumerate(inputs) if not (isinstance(x, dict) and x.get(PADDING_KEY))]
    if len(real) == len(inputs):
        return inputs, outputs
    return [inputs[n] for n in real], [outputs[n] for n in real]


class SkipPadding(DatasetEvaluator):
    """Any evaluator, shielded from the test loader's padding."""

    def __init__(self, evaluator: DatasetEvaluator | Sequence[DatasetEvaluator] | None) -> None:
        is_many = evaluator is None or isinstance(evaluator, Sequence)
        self.evaluator: Any = DatasetEvaluators(evaluator or []) if is_many else evaluator

    def reset(self) -> None:
        self.evaluator.reset()

    def process(self, inputs: list[Any], outputs: list[Any]) -> None:
        inputs, outputs = without_padding(inputs, outputs)
        if inputs:
            self.evaluator.process(inputs, outputs)

    def evaluate(self) -> Any:
        return self.evaluator.evaluate()


class CountOnceCOCOEvaluator(COCOEvaluator):
    """detectron2's COCO evaluator. Repeated images count once, and missing ones are an error."""

    _predictions: list[dict[str, Any]]

    def __init__(self, dataset_name: str, **options: Any) -> None:
        self._ids = [record["image_id"] for record in DatasetCatalog.get(dataset_name)]
        super().__init__(dataset_name, distributed=False, **options)

    def process(self, inputs: list[Any], outputs: list[Any]) -> None:
        super().process(*without_padding(inputs, outputs))

    def evaluate(self, img_ids: list[Any] | None = None) -> dict[str, Any]:
        mine = {prediction["image_id"]: prediction for prediction in reversed(self._predictions)}
        if img_ids is not None:
            mine = {image_id: mine[image_id] for image_id in img_ids if image_id in mine}
        gathered = gather_on_main(mine, self._ids if img_ids is None else img_ids)
        self._predictions = list(gathered.values())
        with failing_together():
            results = super().evaluate(img_ids) if get_rank() == 0 else {}
        return results
