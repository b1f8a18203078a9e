"""Finding the images that two data sets have in common."""

import filecmp
import os
from collections import defaultdict
from collections.abc import Iterable

from .images import plain_path
from .spec import Records

_COPIES_COMPARED = 8  # the frames of many videos can share a name and a size


class ImageSet:
    """A set's image files. A link to one, or a copy with the same name, is the same image."""

    def __init__(self, records: Records) -> None:
        named = [record for record in records if "file_name" in record]
        self.paths = list(dict.fromkeys(plain_path(record["file_name"]) for record in named))
        self.missing: list[str] = []
        self._identities: dict[str, object] = {}
        self.sizes: dict[str, int] = {}
        for path in self.paths:
            try:
                status = os.stat(path)
            except (OSError, ValueError):
                if "://" in path:
                    self._identities[path] = path
                else:
                    self.missing.append(path)
            else:
                has_number = status.st_ino != 0  # some network file systems give none
                self._identities[path] = (status.st_dev, status.st_ino) if has_number else path
                self.sizes[path] = status.st_size

    def shared_with(self, others: Iterable["ImageSet"]) -> list[str]:
        """The images of this set that are also in one of the others."""
        identities: set[object] = set()
        namesakes = defaultdict(list)
        for other in others:
            identities.update(other._identities.values())
            for path, size in other.sizes.items():
                namesakes[os.path.basename(path), size].append(path)

        def has_copy(path: str) -> bool:
            name_and_size = (os.path.basename(path), self.sizes.get(path, -1))
            candidates = namesakes[name_and_size][:_COPIES_COMPARED]
            return any(filecmp.cmp(path, other, shallow=False) for other in candidates)

        return [
            path
            for path, identity in self._identities.items()
            if identity in identities or has_copy(path)
        ]
