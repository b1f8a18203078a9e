"""Drawing a model's output, or a data set's labels, on an image."""

import colorsys
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from detectron2.data.catalog import Metadata
from detectron2.structures import BoxMode
from detectron2.utils.visualizer import GenericMask, Visualizer
from matplotlib import font_manager

from ..compat import get_logger
from ..data.label_images import read_labels
from ..data.text import brief

logger = get_logger(__name__)

_GOLDEN_RATIO = 0.618034  # steps of this around the hue circle keep any number of colours apart


def _colour(number: int) -> tuple[float, float, float]:
    return colorsys.hsv_to_rgb(number * _GOLDEN_RATIO % 1, 0.85, 1.0)


def _has_glyphs(font_file: str, text: str) -> bool:
    font = font_manager.get_font(font_file)
    return all(font.get_char_index(ord(character)) for character in set(text))


def _font_for(text: str) -> tuple[str, str]:
    """The name and the file of the first font that can draw ``text``, or else of the default."""
    default = ("DejaVu Sans", font_manager.findfont("DejaVu Sans"))
    installed = sorted((font.name, font.fname) for font in font_manager.fontManager.ttflist)
    for name, file in (default, *installed):
        if "Last Resort" in name:  # it has a placeholder for every character
            continue
        if _has_glyphs(file, text):
            return name, file
    return default


class Painter:
    """Draws with detectron2's ``Visualizer``, with one colour for each class."""

    def __init__(self, class_names: Sequence[str], stuff_names: Sequence[str]) -> None:
        names = [" ".join(brief(name, 40).split()) for name in (*class_names, *stuff_names)]
        self.font, file = _font_for("".join(names))
        # A pair of plain dollar signs would start a formula.
        labels = [name.replace("$", r"\$") if _has_glyphs(file, name) else None for name in names]
        if None in labels:
            logger.warning(
                "No installed font can draw all class names, so some are drawn as their number. "
                "Noto Sans CJK covers East Asian scripts."
            )
        count = len(class_names)
        self._labels = [label or f"class {n}" for n, label in enumerate(labels[:count])]
        self._stuff = [label or f"class {n}" for n, label in enumerate(labels[count:])]

    def draw(self, image: np.ndarray, output: Mapping[str, Any], threshold: float) -> np.ndarray:
        """The RGB ``image`` with the output's regions, and its objects that reach ``threshold``."""
        with matplotlib.rc_context({"font.sans-serif": [self.font]}):
            canvas = Visualizer(image, Metadata(name="predict"))
            if "sem_seg" in output:
                self._draw_regions(canvas, output["sem_seg"].argmax(dim=0).cpu().numpy())
            if "instances" in output:
                found = output["instances"].to("cpu")
                self._draw_objects(canvas, found[found.scores >= threshold])
            return canvas.output.get_image()

    def draw_labels(self, image: np.ndarray, record: Mapping[str, Any], scale: float) -> np.ndarray:
        """The RGB ``image`` with a data set record's labels, at ``scale`` times its size."""
        with matplotlib.rc_context({"font.sans-serif": [self.font]}):
            canvas = Visualizer(image, Metadata(name="labels"), scale)
            if "sem_seg_file_name" in record:
                self._draw_regions(canvas, read_labels(record["sem_seg_file_name"]))
            for obj in record.get("annotations", ()):
                box = list(obj["bbox"])
                if len(box) == 4:
                    box = BoxMode.convert(box, obj["bbox_mode"], BoxMode.XYXY_ABS)
                label = obj["category_id"]
                canvas.overlay_instances(
                    boxes=np.array([box]),
                    labels=[self._labels[label] if label < len(self._labels) else f"class {label}"],
                    masks=[obj["segmentation"]] if obj.get("segmentation") else None,
                    keypoints=np.reshape(obj["keypoints"], (1, -1, 3))
                    if "keypoints" in obj
                    else None,
                    assigned_colors=[_colour(label)],
                    alpha=0.3,
                )
            return canvas.output.get_image()

    def _draw_regions(self, canvas: Visualizer, labels: np.ndarray) -> None:
        for label in np.unique(labels).tolist():
            text = self._stuff[label] if label < len(self._stuff) else f"class {label}"
            canvas.draw_binary_mask(labels == label, _colour(label), text=text, alpha=0.4)

    def _draw_objects(self, canvas: Visualizer, found: Any) -> None:
        classes = found.pred_classes.tolist()
        masks = None
        if found.has("pred_masks"):
            masks = [GenericMask(mask.numpy(), *found.image_size) for mask in found.pred_masks]
        canvas.overlay_instances(
            boxes=found.pred_boxes,
            labels=[f"{self._labels[n]} {s:.0%}" for n, s in zip(classes, found.scores.tolist())],
            masks=masks,
            keypoints=found.pred_keypoints if found.has("pred_keypoints") else None,
            assigned_colors=[_colour(number) for number in classes],
        )
