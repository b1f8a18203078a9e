"""Keeping the test loader's padding out of any evaluator's metrics."""

from collections.abc import Sequence
from typing import Any

from detectron2.evaluation import DatasetEvaluator, DatasetEvaluators

from ..data.test_loader import PADDING_KEY


def without_padding(inputs: list[Any], outputs: list[Any]) -> tuple[list[Any], list[Any]]:
    real = [n for n, x in enumerate(inputs) if not (isinstance(x, dict) and x.get(PADDING_KEY))]
    if len(real) == len(inputs):
        return inputs, outputs
    return [inputs[n] for n in real], [outputs[n] for n in real]


class SkipPadding(DatasetEvaluator):
    """Wraps any evaluator, and gives it only the images that are not padding."""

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
