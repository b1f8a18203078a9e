"""Fitting annotations to their image, alike for every format."""

import math
import os
from collections.abc import Callable, Sequence

from ..core.errors import InputError, format_list
from .findings import Findings
from .images import TRANSPOSED, ImageHeader

Box = tuple[float, float, float, float]
Note = Callable[[str], None]


# The EXIF orientations that flip an image, after transposing it if they do that.
FLIPPED_ACROSS = (2, 3, 6, 7)
FLIPPED_DOWN = (3, 4, 7, 8)


class Convention:
    """Whether a set was labelled on the stored pixels, or on the images after their EXIF rotation.

    A quarter turn shows that by the size that its labels give. Half turns and mirrors cannot.
    """

    def __init__(self) -> None:
        self._on_stored: list[str] = []
        self._on_shown: list[str] = []

    @property
    def is_known(self) -> bool:
        return bool(self._on_stored or self._on_shown)

    def observe(self, header: ImageHeader, size: tuple[int, int] | None) -> None:
        if size is not None and size not in (header.shown, header.stored):
            raise InputError(
                f"the size is given as {size[0]}x{size[1]}, but the image is {header.shown[0]}x"
                f"{header.shown[1]}. If the image was resized, scale the boxes too."
            )
        if size is not None and header.stored != header.shown:
            proofs = self._on_stored if size == header.stored else self._on_shown
            proofs.append(os.path.basename(header.file_name))

    def check(self, findings: Findings) -> None:
        if self._on_stored and self._on_shown:
            findings.error(
                f"{format_list(self._on_stored)} were labelled before their EXIF rotation, and "
                f"{format_list(self._on_shown)} after it. Save the images of one kind without that "
                "tag, as they were labelled."
            )

    def pending_rotation(self, header: ImageHeader, note: Note) -> int | None:
        """The EXIF orientation that the image's labels still need. All must have been observed."""
        if header.is_turned and self._on_stored:
            note("EXIF rotations, applied to the image and its boxes")
            return header.orientation
        if header.is_turned:
            note("EXIF rotations, with boxes taken as drawn on the rotated image")
        return None


def rotate_point(x: float, y: float, turn: int, size: tuple[int, int]) -> tuple[float, float]:
    """``size`` is the image's after the EXIF orientation ``turn``."""
    if turn in TRANSPOSED:
        x, y = y, x
    new_x = size[0] - x if turn in FLIPPED_ACROSS else x
    new_y = size[1] - y if turn in FLIPPED_DOWN else y
    return new_x, new_y


def rotate_box(box: Box, turn: int, size: tuple[int, int]) -> Box:
    x0, y0 = rotate_point(*box[:2], turn, size)
    x1, y1 = rotate_point(*box[2:], turn, size)
    return min(x0, x1), min(y0, y1), max(x0, x1), max(y0, y1)


def order_corners(box: Sequence[float], note: Note) -> Box:
    x0, y0, x1, y1 = box
    if x0 > x1 or y0 > y1:
        note("boxes with swapped corners, put in order")
    return min(x0, x1), min(y0, y1), max(x0, x1), max(y0, y1)


def enclosing_box(box: Box, degrees: float, note: Note) -> Box:
    """The upright box around ``box`` turned about its centre, as CVAT writes a rotated one."""
    if degrees % 180 == 0:
        return box
    note("rotated rectangles, replaced by the upright boxes that enclose them")
    x = (box[0] + box[2]) / 2
    y = (box[1] + box[3]) / 2
    width = box[2] - box[0]
    height = box[3] - box[1]
    angle = math.radians(degrees)
    cos = abs(round(math.cos(angle), 12))  # rounded, so that a right angle gives exactly 0
    sin = abs(round(math.sin(angle), 12))
    across = (width * cos + height * sin) / 2
    down = (width * sin + height * cos) / 2
    return x - across, y - down, x + across, y + down


def clip_box(box: Box, size: tuple[int, int], note: Note) -> Box | None:
    """The part of the box that is inside the image, if there is one."""
    x0, y0, x1, y1 = box
    clipped = (max(x0, 0.0), max(y0, 0.0), min(x1, float(size[0])), min(y1, float(size[1])))
    if clipped[0] >= clipped[2] or clipped[1] >= clipped[3]:
        note("boxes entirely outside the image, dropped from training")
        return None
    if clipped != box and max(abs(a - b) for a, b in zip(box, clipped)) > 0.1:  # not rounding
        note("boxes partly outside the image, clipped for training")
    return clipped


def check_in_pixels(boxes: Sequence[Sequence[float]]) -> None:
    """Refuse an image's boxes, as written, if they are fractions of the image's size."""
    if boxes and all(abs(value) < 1.5 for box in boxes for value in box):
        telling = [b for b in boxes if any(value % 1 for value in b) or tuple(b) == (0, 0, 1, 1)]
        if telling:
            raise InputError(
                f"the boxes look normalised to 0..1, as {list(telling[0])} does. Multiply them by "
                "the image's width and height."
            )
