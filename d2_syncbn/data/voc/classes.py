"""Finding a VOC folder's classes, and matching the names in its files to them."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from ...core.errors import InputError, some
from ..findings import with_progress
from ..text import brief, class_name, fold
from .folder import VOCFolder
from .xml import VOCAnnotation, read_annotation


class AnnotationCache:
    """Parsed XML files, so that finding the classes and reading each split parse a file once."""

    def __init__(self) -> None:
        self._parsed: dict[str, tuple[tuple[int, int], VOCAnnotation]] = {}
        self.spellings: Counter[str] = Counter()  # of the entire folder, once its classes are found

    def read(self, path: Path, *, keep: bool = False) -> VOCAnnotation:
        if not (keep or self._parsed):
            return read_annotation(path)
        try:
            status = path.stat()
        except OSError:
            return read_annotation(path)  # which says what is wrong
        key, version = str(path), (status.st_mtime_ns, status.st_size)
        if key not in self._parsed or self._parsed[key][0] != version:
            self._parsed[key] = version, read_annotation(path)
        return self._parsed[key][1]


def find_class_names(
    dirname: str | os.PathLike[str], split: str, cache: AnnotationCache | None = None
) -> list[str]:
    """The classes of the entire folder in alphabetical order, each in its commonest spelling."""
    cache = cache or AnnotationCache()
    cache.spellings = Counter()
    files = VOCFolder(dirname, split).all_annotation_files()
    for path in with_progress(files, f"Finding the classes of {dirname}"):
        with suppress(InputError):  # `read_voc` reports the broken files of a split in use
            cache.spellings.update(obj.name for obj in cache.read(path, keep=True).objects)
    commonest: dict[str, str] = {}
    for name, _ in cache.spellings.most_common():
        commonest.setdefault(fold(name), name)
    return [commonest[key] for key in sorted(commonest)]


class ClassIndex:
    """Gives a name in a file its class id: by its exact spelling, or else ignoring case."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = list(names)
        self._exact = {class_name(name): number for number, name in enumerate(names)}
        if len(self._exact) != len(names):
            raise InputError(
                f"The class names {brief(self._names, 400)} repeat a name. List each once."
            )
        self._folded: dict[str, list[int]] = defaultdict(list)
        for number, name in enumerate(names):
            self._folded[fold(name)].append(number)
        self._seen: dict[int, dict[str, None]] = defaultdict(dict)

    def id_of(self, name: str) -> int:
        ids = [self._exact[name]] if name in self._exact else self._folded.get(fold(name), [])
        if len(ids) > 1:
            raise InputError(
                f"the class {brief(name)!r} could be any of "
                f"{some(brief(self._names[n]) for n in ids)}. Spell it as one of them."
            )
        if not ids:
            raise InputError(
                f"unknown class {brief(name)!r}. Fix it, or add it to the class names "
                f"({some(map(brief, self._names), 20)})."
            )
        self._seen[ids[0]][name] = None
        return ids[0]

    def merges(self, elsewhere: Iterable[str]) -> list[str]:
        """The spellings that are taken as one class, of those seen so far and in other splits."""
        for name in elsewhere:
            with suppress(InputError):
                self.id_of(name)
        return [" = ".join(map(repr, names)) for names in self._seen.values() if len(names) > 1]
