"""Knowing an image by its content, whatever its name."""

import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from .images import plain_path

# Roboflow names the augmented copies of dog7.jpg like dog7_jpg.rf.<hash>.jpg.
_COPY_SUFFIX = re.compile(r"\.rf\.[0-9A-Za-z]+(\.\w+)?$")
_SAMPLE_BYTES = 2048


def _sample(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        parts = [os.pread(file.fileno(), _SAMPLE_BYTES, size * n // 4) for n in (1, 2, 3)]
    return hashlib.sha256(b"".join(parts)).digest()


def _digest(path: str) -> bytes:
    with open(path, "rb") as file:
        return hashlib.sha256(file.read()).digest()


def _alike(paths: Iterable[str], key: Callable[[str], Hashable]) -> list[list[str]]:
    groups = defaultdict(list)
    for path in paths:
        groups[key(path)].append(path)
    return [group for group in groups.values() if len(group) > 1]


def originals(paths: Iterable[str]) -> dict[str, str]:
    """For each path, the first that has the same bytes.

    Only files of one size are opened, and only those that also agree in three places are read.
    """
    first = {path: path for path in paths}
    groups = _alike(filter(os.path.isfile, first), os.path.getsize)
    for key in (_sample, _digest):
        groups = [smaller for group in groups for smaller in _alike(group, key)]
    for group in groups:
        first.update(dict.fromkeys(group, group[0]))
    return first


def source_names(names: Sequence[str], paths: Sequence[str]) -> list[str]:
    """One name for all copies of a photo. An image that has none keeps its own."""
    first = originals(paths)
    names = [_COPY_SUFFIX.sub("", name) for name in names]
    merged: dict[str, str] = {}  # each leads to a name that sorts before it

    def root(name: str) -> str:
        while name in merged:
            name = merged[name]
        return name

    name_of_content: dict[str, str] = {}
    for name, path in zip(names, paths):
        other = name_of_content.setdefault(first[path], name) if path else name
        low, high = sorted([root(name), root(other)])
        if low != high:
            merged[high] = low
    return [root(name) for name in names]


def image_paths(records: Iterable[dict[str, Any]]) -> list[str]:
    paths = (plain_path(record["file_name"]) for record in records if "file_name" in record)
    return list(dict.fromkeys(paths))


def shared_images(paths: Sequence[str], others: Sequence[str]) -> list[str]:
    """Those of ``paths`` whose content is also among the ``others``."""
    first = originals([*others, *paths])
    known = set(others)
    return [path for path in paths if first[path] in known]
