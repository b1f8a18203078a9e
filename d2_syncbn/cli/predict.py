"""d2-syncbn predict."""

import argparse
import json
import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.data.detection_utils import read_image
from PIL import Image
from pycocotools import mask as rle

from ..core.errors import InputError
from ..core.files import write_atomically
from ..data.findings import MAX_ERRORS, Findings
from ..data.geometry import enclosing_box
from ..data.images import IMAGE_SUFFIXES, ImageHeader, find_files, read_header
from ..data.text import file_names
from ..evaluation.inference import with_boxes
from ..progress import Progress
from ..recipe.settings import check_writable
from .common import check_replaceable, note_written
from .finished_run import open_run
from .logs import CommandLog
from .painter import Painter

_RESULTS = "predictions.json"
MAX_PIXELS = 50_000_000


def run(args: argparse.Namespace) -> None:
    CommandLog()
    output = Path(args.output)
    check_writable(str(output), "--output")
    headers = _read_headers(_image_paths(args.images, output))
    drawings = [f"{stem}.jpg" for stem in file_names([path.stem for path in headers])]
    check_replaceable(output, [*drawings, _RESULTS])
    finished = open_run(args, args.device)
    mapper = finished.recipe.test_mapper()
    painter = Painter(finished.class_names, finished.stuff_names)
    output.mkdir(parents=True, exist_ok=True)
    entries = []
    failed = []
    for (path, header), drawing in zip(Progress(headers.items(), "Predicting"), drawings):
        size = dict(zip(("width", "height"), header.shown))
        try:
            image = _decode(header)
            with torch.no_grad(), finished.recipe.applied():
                [result] = finished.model([mapper({"file_name": header.file_name, **size})])
            result = with_boxes(result)
            drawn = Image.fromarray(painter.draw(image, result, args.threshold))
            described = _describe(result, finished.class_names, finished.stuff_names)
        except InputError as error:
            failed.append(f"{path}: {error}")
            continue
        except (MemoryError, RuntimeError) as error:
            if isinstance(error, RuntimeError) and "memory" not in str(error):
                raise
            failed.append(
                f"{path}: there is not enough memory for it. Scale it down, or free some."
            )
            continue
        write_atomically(output / drawing, partial(drawn.save, format="JPEG", quality=92))
        note_written(output / drawing)
        entries.append({"file_name": str(path), **size, "drawing": drawing, **described})
    _write_results(output / _RESULTS, entries)
    if failed:
        head = f"{len(failed)} image(s) failed, and {output} has the results of the others:"
        raise InputError("\n  ".join([head, *failed[:MAX_ERRORS]]))
    text = f"Wrote {len(entries)} images and {_RESULTS} to {output}, from {finished.checkpoint}."
    if "detections" in entries[0]:
        scores = [found["score"] for entry in entries for found in entry.get("detections", ())]
        shown = sum(score >= args.threshold for score in scores)
        text += f" {shown} of {len(scores)} detections are drawn, by --threshold {args.threshold}."
    print(text)


def _write_results(path: Path, entries: list[dict[str, Any]]) -> None:
    """Write a JSON list with one image on each line."""
    lines = ",\n".join(json.dumps(entry) for entry in entries)
    write_atomically(path, lambda file: file.write(f"[\n{lines}\n]\n".encode()))
    note_written(path)


def _decode(header: ImageHeader) -> np.ndarray:
    try:
        return read_image(header.file_name, "RGB")
    except (OSError, ValueError, SyntaxError) as error:
        raise InputError(f"it cannot be decoded ({error}). Replace it.") from None


def _image_paths(given: Sequence[str], output: Path) -> list[Path]:
    paths = []
    output = output.resolve()
    for path in map(Path, given):
        if not os.path.exists(path):
            raise InputError(f"{path} does not exist. Give an image, or a folder of images.")
        if output == (path if path.is_dir() else path.parent).resolve():
            raise InputError(f"--output is where {path} is, and would overwrite it. Use another.")
        found = [p for _, p in find_files(path, IMAGE_SUFFIXES)] if path.is_dir() else [path]
        inside = {p for p in found if p.resolve().parent == output}
        if inside and not (output / _RESULTS).exists():
            raise InputError(
                f"--output holds images of {path}, and would overwrite them. Use another."
            )
        paths += [p for p in found if p not in inside]  # without the drawings of an earlier call
    if not paths:
        raise InputError(f"{given[0]} has no images. They end in {', '.join(IMAGE_SUFFIXES)}.")
    return list(dict.fromkeys(paths))


def _read_headers(paths: list[Path]) -> dict[Path, ImageHeader]:
    headers = {}
    findings = Findings("The input")
    for path in Progress(paths, "Checking the images"):
        try:
            header = read_header(path)
            width, height = header.shown
            if width * height > MAX_PIXELS:
                raise InputError(
                    f"{path}: it has {width}x{height} pixels, which is over the limit of "
                    f"{MAX_PIXELS // 10**6} megapixels. Scale it down, or cut it into tiles."
                )
            headers[path] = header
        except InputError as error:
            findings.error(error)
    findings.raise_errors()
    return headers


def _run_lengths(mask: torch.Tensor) -> dict[str, Any]:
    encoded = rle.encode(np.asfortranarray(mask.cpu().numpy(), np.uint8))
    return {"size": encoded["size"], "counts": encoded["counts"].decode()}


def _boxes(box: Sequence[float]) -> dict[str, list[float]]:
    """A rotated box is a centre, a size and an angle. It also gets the upright one around it."""
    boxes = {"box": box}
    if len(box) == 5:
        x, y, width, height, degrees = box
        upright = x - width / 2, y - height / 2, x + width / 2, y + height / 2
        boxes = {"box": enclosing_box(upright, degrees, lambda note: None), "rotated_box": box}
    return {name: [round(value, 2) for value in values] for name, values in boxes.items()}


def _describe(output: Mapping[str, Any], names: list[str], stuff: list[str]) -> dict[str, Any]:
    described: dict[str, Any] = {}
    if "instances" in output:
        found = output["instances"].to("cpu")
        described["detections"] = []
        for n, label in enumerate(found.pred_classes.tolist()):
            entry = {"class": names[label], "class_id": label, "score": found.scores[n].item()}
            entry |= _boxes(found.pred_boxes.tensor[n].tolist())
            if found.has("pred_masks"):
                entry["mask"] = _run_lengths(found.pred_masks[n])
            if found.has("pred_keypoints"):
                entry["keypoints"] = found.pred_keypoints[n].tolist()
            described["detections"].append(entry)
    if "sem_seg" in output:
        labels = output["sem_seg"].argmax(dim=0)
        described["regions"] = [
            {
                "class": stuff[label] if label < len(stuff) else str(label),
                "class_id": label,
                "mask": _run_lengths(labels == label),
            }
            for label in labels.unique().tolist()
        ]
    if not described:
        raise InputError("The run's model gives neither detections nor regions, so none is drawn.")
    return described
