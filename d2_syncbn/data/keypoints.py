"""Which keypoints swap places when an image is mirrored."""

import re
from collections.abc import Sequence
from typing import Any

from ..core.errors import InputError, format_list

Pairs = list[tuple[str, str]]

_WORDS = {"left": "right", "links": "rechts", "左": "右", "l": "r"}
_OTHER_SIDE = _WORDS | {right: left for left, right in _WORDS.items()}
# A whole word for a side, or its letter as in l_eye, lEye, eyeL, legL1 and LWrist.
_SIDE = re.compile(
    r"(?i:left|right|links|rechts)|左|右"
    r"|(?<![A-Za-z])[lr](?![a-z])"
    r"|(?<![A-Z])[LR](?![a-z]|[A-Z](?![a-z]))"
)


def _mirror_images(name: str) -> list[str]:
    """The names that the other side may have, in lower case, with the most likely first."""
    every_side = _SIDE.sub(lambda side: _OTHER_SIDE[side[0].lower()], name).lower()
    lower = name.lower()
    # A letter may also be joined to a word, as in lwrist.
    one_letter = [
        lower[:position] + _OTHER_SIDE[letter] + lower[position + 1 :]
        for position, letter in enumerate(lower)
        if letter in "lr"
    ]
    return [other for other in (every_side, *one_letter) if other != lower]


def flip_pairs(names: Sequence[str]) -> Pairs:
    """The names that differ only in their side, such as left_eye and right_eye."""
    waiting = {name.lower(): name for name in names}
    pairs = []
    for name in names:
        others = [other for other in _mirror_images(name) if other in waiting]
        if others and name.lower() in waiting:
            del waiting[name.lower()]
            pairs.append((name, waiting.pop(others[0])))
    return pairs


def possible_sides(names: Sequence[str], pairs: Pairs) -> list[str]:
    """The names outside the pairs that may stand for a side all the same.

    In a set without any pair, a number may be what tells two sides apart.
    """
    paired = {name for pair in pairs for name in pair}

    def may_be_side(name: str) -> bool:
        if _SIDE.search(name) or names.count(name) > 1:
            return True
        return not pairs and re.search(r"\d", name) is not None

    return [name for name in names if name not in paired and may_be_side(name)]


def checked_pairs(given: Any, names: Sequence[str]) -> Pairs:
    """The pairs that a config gives for a set with these keypoints."""
    key = "INPUT.KEYPOINT_FLIP_PAIRS, or train.keypoint_flip_pairs,"
    if not _is_list(given) or not all(_is_list(pair) and len(pair) == 2 for pair in given):
        raise InputError(f"{key} is {given!r}. Write pairs, as in [[eyeL, eyeR], [earL, earR]].")
    pairs = [(str(left), str(right)) for left, right in given]
    listed = [name for pair in pairs for name in pair]
    wrong = [name for name in listed if names.count(name) != 1 or listed.count(name) > 1]
    if wrong:
        raise InputError(
            f"{key} has {wrong[0]!r}, which must be the name of one keypoint and be in one pair. "
            f"The keypoints are {format_list(names, 40)}."
        )
    return pairs


def _is_list(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str)
