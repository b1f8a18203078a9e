"""Naming the format of a folder that has labels, but no VOC files."""

from pathlib import Path

from ...core.errors import InputError
from ..images import find_files

LABELME = (
    "is in labelme's format. Export the folder as a COCO file, as labelme's labelme2coco.py does, "
    "and name that file."
)
_YOLO = "looks like YOLO's labels. Export the set as Pascal VOC XML or as a COCO file."
_COCO = "looks like a COCO file. Name it in DATASETS.TRAIN and TEST, or give it to --coco-json."


def refuse_other_formats(folder: Path, images: list[str]) -> None:
    stems = {Path(image).stem for image in images}
    for _, path in find_files(folder, (".json", ".txt")):
        if path.suffix.lower() == ".txt":
            if path.stem in stems:
                raise InputError(f"{path} {_YOLO}")
            continue
        text = path.read_bytes()
        if b'"shapes"' in text and b'"imagePath"' in text:
            raise InputError(f"{path} {LABELME}")
        if b'"images"' in text and b'"annotations"' in text:
            raise InputError(f"{path} {_COCO}")
