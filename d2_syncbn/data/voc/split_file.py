"""Reading a split file, which lists image ids, however a tool has written them."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

from ...core.errors import InputError
from ..images import IMAGE_SUFFIXES
from ..text import brief, check_decoded, decode, read_bytes

MAX_SPLIT_BYTES = 64 << 20
MAX_LINE_LENGTH = 1024

# The look-behind starts a match only where a separator starts, which keeps the search linear.
_LAST_COLUMN = re.compile(r"(?<![\s,;])[\s,;]+([-+]?\d+)$")


def read_lines(path: Path) -> Counter[str]:
    """The file's lines in order, without blank ones, and how often each occurs."""
    try:
        return _count_lines(decode(read_bytes(path, MAX_SPLIT_BYTES, "a split file")))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _count_lines(text: str) -> Counter[str]:
    lines: Counter[str] = Counter()
    for line, count in Counter(text.splitlines()).items():
        line = line.replace("\ufeff", "").strip("\0\x1a").strip().rstrip(",;")
        if len(line) > MAX_LINE_LENGTH:
            raise InputError(
                f"the line {brief(line, 40)!r} is over the limit of {MAX_LINE_LENGTH} "
                "characters. Write one image id on each line."
            )
        check_decoded(line, "the line")
        if line:
            lines[line] += count
    return lines


def resolve_lines(lines: Counter[str], match: Callable[[str], str | None]) -> Counter[str]:
    """The image ids that the lines name.

    Ids may hold spaces and dots, so ``match``, which looks an id up on disk, decides what is a
    column, a folder or an extension. A last column of 1, 0 or -1 may be on any line. Any other
    number is a column only if every line has one, as in ImageNet's lists.
    """
    is_numbered = all(map(_LAST_COLUMN.search, lines))
    ids: Counter[str] = Counter()
    for line, count in lines.items():
        texts = [line]
        column = _LAST_COLUMN.search(line)
        if column and (is_numbered or column[1].lstrip("+-") in ("0", "1")):
            texts.append(line[: column.start()])
        readings = [reading for text in texts for reading in _readings(text)]
        matches = (match(reading) for reading in _without_folders(readings))
        found = next(filter(None, matches), None)
        ids[found or readings[-1]] += count
    return ids


def _readings(text: str) -> list[str]:
    text = text.strip('"').replace("\\", "/")
    stem, suffix = os.path.splitext(text)
    return [text, stem] if suffix.lower() in (*IMAGE_SUFFIXES, ".xml") else [text]


def _without_folders(readings: list[str]) -> Iterator[str]:
    """The readings, then each with more and more of its leading folders removed."""
    while readings:
        yield from readings
        readings = [text.partition("/")[2] for text in readings if "/" in text]
