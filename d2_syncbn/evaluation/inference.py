"""Running a model over a test set, and the pieces that our evaluators share."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from detectron2.data import MetadataCatalog
from detectron2.evaluation import (
    DatasetEvaluator,
    DatasetEvaluators,
    PascalVOCDetectionEvaluator,
    inference_on_dataset,
    print_csv_format,
)
from detectron2.structures import BitMasks, Boxes, RotatedBoxes
from tabulate import tabulate
from torch import nn

from ..compat import get_logger
from ..core.batch_norm.kinds import is_sharded, unwrap
from ..core.comm.collectives import get_rank
from ..core.errors import InputError, format_list
from ..core.state.snapshot import Snapshot
from ..data.eval_loader import PADDING_KEY, pad_evenly
from ..data.spec import without_part
from ..data.text import brief
from ..progress import Progress
from .precision_recall import save_curves

logger = get_logger(__name__)

ROTATED = "rotated boxes"
_TRIAL_PIXELS = 32


@contextmanager
def keeping_modes(model: Any) -> Iterator[None]:
    """detectron2 ends an evaluation with ``model.train()``, which undoes a layer's ``eval()``."""
    modes = [(m, m.training) for m in model.modules()] if isinstance(model, nn.Module) else []
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training


def members_of(evaluator: Any) -> list[Any]:
    """The single evaluators in one, in a list of them, or in ``DatasetEvaluators``."""
    members = evaluator._evaluators if isinstance(evaluator, DatasetEvaluators) else evaluator
    if not isinstance(members, Sequence):
        return [evaluator]
    return [single for member in members for single in members_of(member)]


def output_kinds(output: Mapping[str, Any]) -> set[str]:
    """The keys of a model's output for one image, with `ROTATED` for one that has such boxes."""
    kinds = set()
    for key, value in output.items():
        boxes = getattr(value, "pred_boxes", getattr(value, "proposal_boxes", None))
        if isinstance(boxes, RotatedBoxes):
            key = ROTATED if key == "instances" else f"rotated {key}"
        kinds.add(key)
    return kinds


def trial_output(model: nn.Module, evaluator: Any, sample: Any) -> Any:
    """The output for an image's corner, if `check_output` needs it. The model stays as it was."""
    if not any(hasattr(member, "takes") for member in members_of(evaluator)):
        return None
    small = sample["image"][..., :_TRIAL_PIXELS, :_TRIAL_PIXELS]
    sample = {**sample, "image": small, "height": small.shape[-2], "width": small.shape[-1]}
    before = Snapshot(model)
    try:
        with keeping_modes(model), torch.no_grad(), torch.jit.optimized_execution(False):
            return unwrap(model).eval()([sample])[0]
    finally:
        before.restore()


def check_output(evaluator: Any, output: Any) -> None:
    """Refuse an output of which one of our evaluators can score nothing."""
    for member in members_of(evaluator):
        takes = getattr(member, "takes", None)
        if takes and isinstance(output, Mapping) and not takes & output_kinds(output):
            raise InputError(
                f"The model gives {format_list(sorted(output_kinds(output)))}, and the test set's "
                f"{type(member).__name__} scores only {format_list(sorted(takes))}. Name a test "
                "set of that kind or none, or --import a module with a build_evaluator(cfg, "
                "dataset_name)."
            )


def _check_scores_parts(evaluator: Any, wholes: list[str]) -> None:
    """Refuse an evaluator that reads the labels of an entire set, of which a part is tested."""
    for member in members_of(evaluator):
        name = getattr(getattr(member, "_metadata", None), "name", None)
        if isinstance(member, PascalVOCDetectionEvaluator) or name in wholes:
            raise InputError(
                f"{type(member).__name__} would score the held-out images of {wholes[0]!r} against "
                "the entire split. Use d2_syncbn's build_evaluator when images are held out."
            )


def run_evaluation(model: Any, loader: Any, evaluator: Any, sets: Sequence[str]) -> dict[str, Any]:
    """Every rank must call this. Under FSDP all run equally many forwards."""
    wholes = [without_part(name) for name in sets if name != without_part(name)]
    if wholes:
        _check_scores_parts(evaluator, wholes)
    if isinstance(model, nn.Module) and is_sharded(model):
        loader = pad_evenly(loader)
    with keeping_modes(model):
        results = inference_on_dataset(
            model, Progress(loader, "Evaluating"), SkipPadding(evaluator)
        )
    if get_rank() == 0:
        trained_on = sum(MetadataCatalog.get(name).get("images_trained_on", 0) for name in sets)
        if trained_on and results:
            results["overlap"] = {"images_trained_on": trained_on}
        print_csv_format(results)
        _log_totals(results)
        for member in members_of(evaluator):
            _save_curves(member)
    return results


def _save_curves(evaluator: Any) -> None:
    is_ours = hasattr(evaluator, "takes") and hasattr(evaluator, "matches")
    matches = evaluator.matches() if is_ours and evaluator.output_dir else None
    best = None if matches is None else save_curves(matches, evaluator.output_dir)
    if best is not None:
        logger.info(f"The F1 is best at a score of {best['threshold']:.2f}, with {best['f1']:.1f}.")


def _log_totals(results: Mapping[str, Any]) -> None:
    """One line for each task. A name with a hyphen is that of one class's score."""
    for task, scores in results.items():
        if isinstance(scores, Mapping):
            totals = [f"{name} {score:.2f}" for name, score in scores.items() if "-" not in name]
            logger.info(f"{task}: {', '.join(totals)}")
        else:  # a user's evaluator may give any value here
            logger.info(f"{task}: {scores}")


def with_boxes(output: Any) -> Any:
    """A model's output for one image. Masks that have no boxes get those that enclose them."""
    if "instances" not in output or output["instances"].has("pred_boxes"):
        return output
    found = output["instances"].to("cpu")
    if found.has("pred_masks"):
        masks = BitMasks(getattr(found.pred_masks, "tensor", found.pred_masks))
        found.pred_masks = masks.tensor
        found.pred_boxes = masks.get_bounding_boxes()
    elif found.get_fields() and len(found):
        raise InputError(
            "The model's detections have neither pred_boxes nor pred_masks. Give it one of them, "
            "or --import a module that has a build_evaluator(cfg, dataset_name)."
        )
    else:
        found.pred_boxes = Boxes(torch.zeros(0, 4))
        found.pred_classes = torch.zeros(0, dtype=torch.long)
        found.scores = torch.zeros(0)
    return {**output, "instances": found}


def _is_padding(sample: Any) -> bool:
    return isinstance(sample, dict) and bool(sample.get(PADDING_KEY))


def without_padding(inputs: list[Any], outputs: list[Any]) -> tuple[list[Any], list[Any]]:
    real = [number for number, sample in enumerate(inputs) if not _is_padding(sample)]
    if len(real) == len(inputs):
        return inputs, outputs
    return [inputs[number] for number in real], [outputs[number] for number in real]


class SkipPadding(DatasetEvaluator):
    """Wraps any evaluator, and gives it only the images that are not padding."""

    def __init__(self, evaluator: DatasetEvaluator | Sequence[DatasetEvaluator] | None) -> None:
        is_many = evaluator is None or isinstance(evaluator, Sequence)
        self.evaluator: Any = DatasetEvaluators(evaluator or []) if is_many else evaluator

    def reset(self) -> None:
        self.evaluator.reset()

    def process(self, inputs: Any, outputs: Any) -> None:
        """Batches and outputs may be of any type. Only a list of dicts can hold padding."""
        if isinstance(inputs, list) and any(map(_is_padding, inputs)):
            inputs, outputs = without_padding(inputs, outputs)
            if not inputs:
                return
        if isinstance(outputs, list) and outputs:
            check_output(self.evaluator, outputs[0])
        self.evaluator.process(inputs, outputs)

    def evaluate(self) -> Any:
        return self.evaluator.evaluate()


def class_table(names: Sequence[str], columns: Mapping[str, Sequence[float]]) -> str:
    """A Markdown table with a row for each class. A NaN is a class without ground truth."""
    rows = []
    for name, *scores in zip(names, *columns.values()):
        one_line = " ".join(brief(name, 60).split())
        cells = ["no ground truth" if math.isnan(score) else f"{score:.2f}" for score in scores]
        rows.append([one_line.replace("|", r"\|"), *cells])
    return tabulate(rows, ["class", *columns], "pipe", disable_numparse=True)
