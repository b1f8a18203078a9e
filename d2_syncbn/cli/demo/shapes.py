"""Drawing a small VOC-format data set of coloured shapes."""

from pathlib import Path
from xml.etree.ElementTree import Element, ElementTree, SubElement

import cv2
import numpy as np

CLASS_NAMES = ("disc", "square", "triangle")
_COLOURS = ((60, 60, 220), (60, 200, 60), (220, 120, 40))


def draw_dataset(root: Path, splits: dict[str, int], seed: int = 0) -> None:
    """Images differ in size, shape and brightness, since equal ones would hide the bug."""
    rng = np.random.default_rng(seed)
    for folder in ("JPEGImages", "Annotations", "ImageSets/Main"):
        (root / folder).mkdir(parents=True, exist_ok=True)
    for split, count in splits.items():
        ids = [f"{split}_{number:04d}" for number in range(count)]
        (root / "ImageSets/Main" / f"{split}.txt").write_text("\n".join(ids) + "\n")
        for image_id in ids:
            image, annotation = _draw_image(rng)
            cv2.imencode(".jpg", image)[1].tofile(root / "JPEGImages" / f"{image_id}.jpg")
            ElementTree(annotation).write(root / "Annotations" / f"{image_id}.xml")


def _add(parent: Element, tag: str, **children: object) -> Element:
    element = SubElement(parent, tag)
    for name, value in children.items():
        SubElement(element, name).text = str(value)
    return element


def _draw_image(rng: np.random.Generator) -> tuple[np.ndarray, Element]:
    height, width = rng.integers(96, 145, 2).tolist()
    image = rng.normal(rng.uniform(50, 170), 12, (height, width, 3)).clip(0, 255).astype(np.uint8)
    annotation = Element("annotation")
    _add(annotation, "size", width=width, height=height, depth=3)
    for half in range(rng.integers(1, 3)):  # one shape in each half, so that none is hidden
        label = int(rng.integers(len(CLASS_NAMES)))
        side = int(rng.integers(28, width // 2))
        x = half * (width // 2) + int(rng.integers(width // 2 - side))
        y = int(rng.integers(height - side))
        colour = (_COLOURS[label] + rng.normal(0, 20, 3)).tolist()
        if label == 0:
            cv2.circle(image, (x + side // 2, y + side // 2), side // 2, colour, -1)
        elif label == 1:
            cv2.rectangle(image, (x, y), (x + side, y + side), colour, -1)
        else:
            corners = np.array([(x, y + side), (x + side, y + side), (x + side // 2, y)], np.int32)
            cv2.fillConvexPoly(image, corners, colour)
        name = CLASS_NAMES[label]
        obj = _add(annotation, "object", name=name, pose="Unspecified", truncated=0, difficult=0)
        _add(obj, "bndbox", xmin=x + 1, ymin=y + 1, xmax=x + side + 1, ymax=y + side + 1)
    return image, annotation
