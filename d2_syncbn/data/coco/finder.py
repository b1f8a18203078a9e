"""Finding the images that a COCO file names, which is often by another machine's paths."""

import itertools
import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import unquote

from ...core.errors import InputError
from ..text import brief, fold

_SAMPLE = 50  # how many of the names are tried in each folder that may be the right one


class ImageFinder:
    """Chooses the one folder that holds a file's images, and finds each image in it.

    Args:
        image_root: the folder that the user gave, or "" to look in the usual places.
        names: every ``file_name`` of the JSON file.
    """

    def __init__(self, json_file: Path, image_root: str, names: Sequence[str]) -> None:
        self._listings: dict[str, dict[str, list[str]]] = {}
        self._base_names = Counter(_parts(name)[-1] for name in set(names))
        roots = _usual_places(json_file)
        if image_root:
            root = Path(image_root).expanduser()
            if not root.is_dir():
                raise InputError(
                    f"The image folder {root} does not exist. Check DATASETS.COCO.IMAGE_ROOT."
                )
            roots = [root, *(root / subset for subset in _subsets(json_file)), *roots]
        sample = names[:: len(names) // _SAMPLE + 1]

        def images_found(root: Path) -> int:
            return sum(self._look(root, name) is not None for name in sample)

        self.root = max(roots, key=images_found)

    def find(self, name: str) -> Path:
        path = self._look(self.root, name)
        if path:
            return path
        raise InputError(
            f"the image is missing from {self.root}. Add it, put the file beside its images, or "
            f"set DATASETS.COCO.IMAGE_ROOT to the folder that holds {brief(name)!r}."
        )

    def _look(self, root: Path, name: str) -> Path | None:
        """Try the name as written, then without the folders of the machine that exported it."""
        as_written = root / name
        if os.path.isfile(as_written):
            return as_written
        for parts in (_parts(name), _parts(unquote(name))):
            # The base name alone would confuse a/1.jpg with b/1.jpg.
            shortest = 1 if self._base_names[parts[-1]] < 2 else 2
            for start in range(max(len(parts) - shortest, 0) + 1):
                path = self._ignoring_case(root.joinpath(*parts[start:]))
                if path:
                    return path
        return None

    def _ignoring_case(self, path: Path) -> Path | None:
        folder = str(path.parent)
        if folder not in self._listings:
            self._listings[folder] = {}
            found = os.listdir(folder) if os.path.isdir(folder) else []
            for name in found:
                self._listings[folder].setdefault(fold(name), []).append(name)
        names = self._listings[folder].get(fold(path.name), [])
        if path.name in names:
            return path
        return path.with_name(names[0]) if len(names) == 1 else None


def _subsets(json_file: Path) -> list[str]:
    """What the split may be called, as in instances_val.json, val_coco.json and val/labels.json."""
    words = re.split(r"[_.-]", json_file.stem)
    names = [json_file.stem.rpartition("_")[2], json_file.stem, *words]
    return list(filter(None, dict.fromkeys([*names, json_file.absolute().parent.name])))


def _usual_places(json_file: Path) -> list[Path]:
    here = json_file.parent
    above = json_file.absolute().parent.parent
    last_word, *others = _subsets(json_file)
    candidates = [here, here / "images" / last_word, here / "images", here / last_word]
    candidates += [above / "images" / last_word, above / "images", above / last_word, above]
    candidates.append(here / "data")
    for base, subset in itertools.product((here, above), (last_word, *others)):
        candidates += [base / subset, base / "images" / subset]
        candidates += [base / subset / "images", base / subset / "data"]
    return candidates


def _parts(name: str) -> list[str]:
    return name.strip().replace("\\", "/").split("/")
