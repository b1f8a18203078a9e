"""d2-syncbn export."""

import argparse
import json
import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.checkpoint import DetectionCheckpointer
from PIL import Image
from torch import nn

from ..core.errors import InputError, format_list
from ..core.origin import module_of
from ..modeling.export import stock_weights
from ..recipe.settings import check_writable
from .common import check_replaceable, note_written
from .finished_run import FinishedRun, first_dataset, open_run
from .logs import CommandLog

_FILES = ("model.pth", "classes.json", "config.yaml")
_IMAGES_COMPARED = 4
# Rounding can reorder two near-equal scores, and with them what NMS keeps.
_SHARE_TO_MATCH = 0.95
_SCORE_TOLERANCE = 1e-4
_BOX_TOLERANCE = 0.05
_PIXEL_TOLERANCE = 1e-3


def run(args: argparse.Namespace) -> None:
    CommandLog()
    output = Path(args.output)
    check_writable(str(output), "--output")
    weights = str(output.resolve() / "model.pth")
    check_replaceable(output, _FILES)
    finished = open_run(args, "cpu")
    with tempfile.TemporaryDirectory(prefix="d2_syncbn-") as temporary:
        folder = Path(temporary)
        exported = _write(finished, folder, weights)
        report = _compare(finished, exported, folder)
        output.mkdir(parents=True, exist_ok=True)
        for name in _FILES:
            shutil.move(folder / name, output / name)
            note_written(output / name)
    size = os.path.getsize(output / "model.pth") / 2**20
    print(f"Wrote config.yaml, model.pth ({size:.1f} MiB) and classes.json to {output}. {report}")
    if args.imports:
        print(
            f"If {format_list(args.imports)} adds parts or keys to the model, loading it needs "
            "them too."
        )


def _write(finished: FinishedRun, folder: Path, weights: str) -> nn.Module:
    """Write the files, and load them as a user of detectron2 would."""
    (folder / "classes.json").write_text(json.dumps(finished.class_names, indent=1) + "\n")
    state, mask_width = stock_weights(finished.model)
    model = finished.recipe.export(finished.model, mask_width, folder / "config.yaml", weights)
    kinds = {type(module) for module in model.modules()}
    ours = sorted(kind.__name__ for kind in kinds if module_of(kind).startswith("d2_syncbn"))
    if ours:
        raise InputError(
            f"The model uses {format_list(ours)}, which detectron2 lacks. Train without it."
        )
    lacking = [k for k in model.state_dict() if k not in state and "num_batches" not in k]
    if lacking:
        raise InputError(
            f"The export has no value for {format_list(lacking)}, so nothing was written."
        )
    stock = model.state_dict()  # with the keys and the layers' format versions that loading expects
    stock.update({key: state[key] for key in stock if key in state})
    torch.save({"model": stock}, folder / "model.pth")
    DetectionCheckpointer(model).load(str(folder / "model.pth"))
    return model.eval()


def _sample_images(finished: FinishedRun, folder: Path) -> tuple[list[str], str]:
    """A few of the run's test images, or else an image of random blobs."""
    records = first_dataset(finished.recipe, "test")[:_IMAGES_COMPARED]
    files = [record["file_name"] for record in records if "file_name" in record]
    if files:
        return files, f"{len(files)} test images"
    pixels = np.random.default_rng(0).integers(256, size=(12, 16, 3), dtype=np.uint8)
    Image.fromarray(pixels).resize((640, 480)).save(folder / "sample.png")
    return [str(folder / "sample.png")], "a synthetic image, since the test set is not at hand"


def _compare(finished: FinishedRun, exported: nn.Module, folder: Path) -> str:
    """Refuse an export whose output differs from the run's, and else say what was compared."""
    mapper = finished.recipe.test_mapper()
    parts: list[Any] = [*finished.model.modules(), *exported.modules()]
    for module in parts:
        if hasattr(module, "test_score_thresh"):  # so that there are detections to compare
            module.test_score_thresh = 0.0
    files, source = _sample_images(finished, folder)
    same = 0
    total = 0
    for file_name in files:
        with torch.no_grad():
            [ours] = finished.model([mapper({"file_name": file_name})])
            [theirs] = exported([mapper({"file_name": file_name})])
        matches = _matches(ours, theirs)
        same += int(matches.sum())
        total += len(matches)
    what = "detections" if "instances" in ours else "pixels"
    if not total or same < _SHARE_TO_MATCH * total:
        raise InputError(
            f"The exported model gives only {same} of the run's {total} {what} on {source}, so "
            "nothing was written. Check that the checkpoint's weights are finite and trained."
        )
    return f"On {source}, it gives {same} of the run's {total} {what}."


def _matches(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> torch.Tensor:
    """Whether each of our detections, or without any each pixel's class, is among theirs."""
    if "instances" not in ours:
        if "sem_seg" not in ours:
            raise InputError("The run's model gives neither detections nor regions to compare.")
        return (ours["sem_seg"].argmax(dim=0) == theirs["sem_seg"].argmax(dim=0)).flatten()
    a = ours["instances"]
    b = theirs["instances"]
    corners = (a.pred_boxes.tensor[:, None] - b.pred_boxes.tensor).abs()
    pairs = (corners < _BOX_TOLERANCE).all(dim=2) & (a.pred_classes[:, None] == b.pred_classes)
    pairs &= (a.scores[:, None] - b.scores).abs() < _SCORE_TOLERANCE
    masked_pairs = pairs.nonzero().tolist() if a.has("pred_masks") else []
    for i, j in masked_pairs:
        differing = (a.pred_masks[i] != b.pred_masks[j]).sum()
        pairs[i, j] = differing <= 1 + _PIXEL_TOLERANCE * a.pred_masks[i].sum()
    return pairs.any(dim=1)
