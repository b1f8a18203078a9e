"""The one VOC reader behind both training and evaluation."""

import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from detectron2.structures import BoxMode
from PIL import Image

from ...core.errors import InputError, some
from .folder import VOCFolder
from .xml import VOCAnnotation, fold, read_annotation

Box = tuple[float, float, float, float]

_MAX_LISTED_ERRORS = 100
_EXIF_ORIENTATION = 0x0112
_PNG_EXIF_KEYS = {"exif", "Raw profile type exif", "XML:com.adobe.xmp"}


@dataclass
class VOCSplit:
    """detectron2 data set dicts, whose annotations also have "difficult", and what was mended."""

    dicts: list[dict[str, Any]] = field(default_factory=list)
    notes: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    def summary(self) -> str:
        return "\n".join(
            f"  {what} ({len(files)}): {some(dict.fromkeys(files))}"
            for what, files in self.notes.items()
        )


def find_class_names(dirname: str | os.PathLike[str], split: str) -> list[str]:
    """The classes of the whole folder in alphabetical order, each in its commonest spelling."""
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for path in VOCFolder(dirname, split).all_annotation_files():
        with suppress(InputError):  # `read_voc` reports the broken files of a split in use
            for obj in read_annotation(path).objects:
                spellings[fold(obj.name)][obj.name] += 1
    return [spellings[key].most_common(1)[0][0] for key in sorted(spellings)]


def read_voc(dirname: str | os.PathLike[str], split: str, class_names: Sequence[str]) -> VOCSplit:
    """Read a split, or raise one `InputError` that lists every bad file with its cause."""
    reader = _Reader(VOCFolder(dirname, split), class_names)
    folder, result, errors = reader.folder, reader.result, reader.errors
    folder.check_names_pair_up()
    if folder.is_whole_folder and split != "all":
        result.notes[f"no split files, so {split!r} is the whole folder"].append(str(folder.root))
    for image_id, count in Counter(folder.ids()).items():
        if count > 1:
            result.notes["repeated ids, used once"].append(image_id)
        reader.read(image_id)
    if errors:
        lines = errors[:_MAX_LISTED_ERRORS]
        if len(errors) > len(lines):
            lines.append(f"... and {len(errors) - len(lines)} more")
        head = f"Split {split!r} of {folder.root} has {len(errors)} problem(s):"
        raise InputError("\n  ".join([head, *lines]))
    if not result.dicts:
        raise InputError(
            f"Split {split!r} has no images: {folder.split_file or folder.images.folder} is empty."
        )
    return result


class _Reader:
    def __init__(self, folder: VOCFolder, class_names: Sequence[str]) -> None:
        self.folder, self.class_names = folder, class_names
        self.class_ids = {fold(name): number for number, name in enumerate(class_names)}
        if len(self.class_ids) != len(class_names):
            raise InputError(f"The class names {list(class_names)} repeat a name. List each once.")
        self.result = VOCSplit()
        self.errors: list[str] = []

    def note(self, what: str, path: Path) -> None:
        self.result.notes[what].append(path.name)

    def read(self, image_id: str) -> None:
        """Add the image to the result, or all that is wrong with it to the errors."""
        xml = next(iter(self.folder.annotations.find(image_id)), None)
        annotation = VOCAnnotation("", None, [])
        if xml is not None:
            try:
                annotation = read_annotation(xml)
            except InputError as error:
                self.errors.append(f"{xml}: {error}")
        names = dict.fromkeys(obj.name for obj in annotation.objects)
        if unknown := [repr(name) for name in names if fold(name) not in self.class_ids]:
            self.errors.append(
                f"{xml}: unknown class {some(unknown)}. Mend it, or add it to the class names "
                f"({some(self.class_names, 20)})."
            )
        try:
            image = self._choose_image(image_id, annotation)
            size, turn = self._size_and_turn(image, xml, annotation)
        except InputError as error:
            self.errors.append(str(error))
            return
        if xml is None:
            self.note("images with no XML file, taken to have no boxes", image)
        objects = [
            {
                "category_id": self.class_ids.get(fold(obj.name)),
                "bbox": list(box),
                "bbox_mode": BoxMode.XYXY_ABS,
                "difficult": obj.difficult,
            }
            for obj in annotation.objects
            if (box := self._mend(obj.box, size, turn, xml or image))
        ]
        self.result.dicts.append(
            {
                "file_name": str(image),
                "image_id": image_id,
                "height": size[1],
                "width": size[0],
                "annotations": objects,
            }
        )

    def _choose_image(self, image_id: str, annotation: VOCAnnotation) -> Path:
        images = self.folder.images.find(image_id)
        if not images:
            raise InputError(
                f"{self.folder.images.folder / image_id}.*: the image is missing. Add it, or take "
                f"{image_id!r} out of the split."
            )
        named = [path for path in images if fold(path.name) == fold(annotation.filename)]
        if len(named or images) > 1:
            raise InputError(f"{some(images)}: several images have this id. Keep one.")
        return (named or images)[0]

    def _size_and_turn(
        self, image: Path, xml: Path | None, annotation: VOCAnnotation
    ) -> tuple[tuple[int, int], int | None]:
        """The size as detectron2 decodes it, and the EXIF turn that the boxes still need."""
        try:
            with Image.open(image) as header:
                stored = header.size
                # Asking a PNG for EXIF that is not in its header would decode it.
                has_exif = header.format != "PNG" or not _PNG_EXIF_KEYS.isdisjoint(header.info)
                orientation = header.getexif().get(_EXIF_ORIENTATION) if has_exif else None
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            raise InputError(f"{image}: not a readable image ({error}). Replace it.") from None
        shown = (stored[1], stored[0]) if orientation in (5, 6, 7, 8) else stored
        if annotation.size not in (None, shown, stored):
            assert annotation.size is not None
            raise InputError(
                f"{xml}: <size> is {annotation.size[0]}x{annotation.size[1]} but {image.name} is "
                f"{shown[0]}x{shown[1]}. If the image was resized, scale the boxes too."
            )
        if annotation.size == stored != shown:
            self.note("EXIF rotations, applied to the image and its boxes", image)
            return shown, orientation
        if orientation in range(2, 9):
            self.note("EXIF rotations, with boxes taken as drawn on the rotated image", image)
        return shown, None

    def _mend(
        self, written: tuple[float, ...], size: tuple[int, int], turn: int | None, path: Path
    ) -> Box | None:
        x0, y0, x1, y1 = written
        if x0 > x1 or y0 > y1:
            self.note("boxes with swapped corners, put in order", path)
            x0, y0, x1, y1 = min(x0, x1), min(y0, y1), max(x0, x1), max(y0, y1)
        if x0 == x1 or y0 == y1:
            self.note("degenerate boxes, kept one pixel wide or high", path)
        x0, y0 = x0 - 1, y0 - 1  # from inclusive 1-based pixels to coordinates, as detectron2 does
        width, height = size
        if turn is not None:  # EXIF 5 to 8 are a transposition, then flips
            x0, y0, x1, y1 = y0, x0, y1, x1
            if turn in (6, 7):
                x0, x1 = width - x1, width - x0
            if turn in (7, 8):
                y0, y1 = height - y1, height - y0
        box = (max(x0, 0.0), max(y0, 0.0), min(x1, float(width)), min(y1, float(height)))
        if box[0] >= box[2] or box[1] >= box[3]:
            self.note("boxes wholly outside the image, dropped", path)
            return None
        if box != (x0, y0, x1, y1):
            self.note("boxes partly outside the image, clipped", path)
        return box
