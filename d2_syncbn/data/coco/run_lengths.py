"""Checking and rotating COCO's run-length masks."""

from typing import Any

import numpy as np
from pycocotools import mask as rle

from ...core.errors import InputError
from ..geometry import FLIPPED_ACROSS, FLIPPED_DOWN
from ..images import TRANSPOSED
from ..text import brief
from .fields import numbers

_MORE_FOLLOWS = 0b100000
_DIGITS = 0b011111
_SIGN = 0b010000


def _runs(text: str) -> list[int]:
    """The runs of a compressed mask. A run of -1 stands for text that is not one.

    A number is groups of 5 bits, lowest first, each in a character from "0" on. The sixth bit says
    that a group follows. From the fourth on, a number is the difference to the last run but one.
    """
    runs: list[int] = []
    value = 0
    shift = 0
    for character in text:
        group = ord(character) - ord("0")
        if not 0 <= group < 64 or shift > 30:
            return [-1]
        value |= (group & _DIGITS) << shift
        shift += 5
        if group & _MORE_FOLLOWS:
            continue
        if group & _SIGN:  # the number is in two's complement
            value -= 1 << shift
        if len(runs) > 2:
            value += runs[-2]
        runs.append(value)
        value = 0
        shift = 0
    return [-1] if shift else runs


def written_size(mask: dict[str, Any]) -> list[float]:
    """The height and width that the mask gives for itself."""
    size = mask.get("size")
    values = numbers(list(size) if isinstance(size, tuple) else size, "size")
    if len(values) != 2:
        raise InputError(f'"size" is {brief(size)}. Write the mask\'s [height, width].')
    return values


def check_run_lengths(mask: dict[str, Any], height: int, width: int) -> str | list[int]:
    """Check and return the mask's counts. Bad ones make pycocotools read out of bounds."""
    counts = mask.get("counts")
    counts = counts.decode("latin-1") if isinstance(counts, bytes) else counts
    runs = _runs(counts) if isinstance(counts, str) else list(map(int, numbers(counts, "counts")))
    fits = sum(runs) == height * width and min(runs, default=-1) >= 0
    if not fits or written_size(mask) != [height, width]:
        raise InputError(
            f'the run-length mask does not fit the image: its "size" must be [{height}, {width}], '
            "and its \"counts\" must be complete, without b'...' around them, and add up to that. "
            "Export the file again."
        )
    return counts if isinstance(counts, str) else runs


def compressed_mask(
    written: dict[str, Any], size: tuple[int, int], turn: int | None
) -> dict[str, Any]:
    """The mask with its counts as text, after the EXIF orientation ``turn``."""
    height, width = size if turn in TRANSPOSED else size[::-1]
    counts = check_run_lengths(written, height, width)
    mask = {"size": [height, width], "counts": counts}
    if isinstance(counts, list):
        mask = rle.frPyObjects(mask, height, width)
    if turn is not None:
        pixels = rle.decode(mask)
        if turn in TRANSPOSED:
            pixels = pixels.T
        if turn in FLIPPED_ACROSS:
            pixels = np.fliplr(pixels)
        if turn in FLIPPED_DOWN:
            pixels = np.flipud(pixels)
        mask = rle.encode(np.asfortranarray(pixels))
    text = mask["counts"]
    return {**mask, "counts": text.decode() if isinstance(text, bytes) else text}
