"""Finding image files, and checking that detectron2 will decode them rightly."""

import io
import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from detectron2.utils.file_io import PathHandler, PathManager
from PIL import Image, ImageOps

from ..core.errors import InputError

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff")

_UPRIGHT = "upright://"
TRANSPOSED = (5, 6, 7, 8)  # the EXIF orientations that swap width and height

_ORIENTATION = 0x0112
_TIFF_WIDTH = 256
_TIFF_HEIGHT = 257
_TIFF_BITS = 258
_PNG_EXIF_KEYS = {"exif", "Raw profile type exif", "XML:com.adobe.xmp"}
# The markers of a JPEG's segments. The last are JFIF's, the colour profile, comments and tables.
_JPEG_FRAMES = (0xC0, 0xC1, 0xC2)
_JPEG_SCAN = 0xDA
_JPEG_WITHOUT_ROTATION = (0xE0, 0xE2, 0xFE, 0xDB, 0xC4, 0xDD)
_JPEG_HEAD_BYTES = 8192
_MOST_PLAIN_PIXELS = 50_000_000  # Pillow has the checks for larger images


def find_files(folder: Path, suffixes: tuple[str, ...]) -> Iterator[tuple[str, Path]]:
    """The files of some types under a folder, each with its relative path less its suffix.

    A link to a folder is followed once, unless it leads to a folder that contains it.
    """
    followed: set[Path] = set()

    def is_entered(child: Path) -> bool:
        if child.name.startswith((".", "__MACOSX")):  # copies left by macOS and Jupyter
            return False
        if not child.is_symlink():
            return True
        target = child.resolve()
        inside = (child.parent.resolve(), folder.resolve())
        if target in followed or any(place.is_relative_to(target) for place in inside):
            return False
        followed.add(target)
        return True

    for parent, folders, names in os.walk(folder, followlinks=True):
        base = Path(parent)
        folders[:] = [name for name in sorted(folders) if is_entered(base / name)]
        prefix = base.relative_to(folder).as_posix()
        for name in sorted(names):
            stem, suffix = os.path.splitext(name)
            if suffix.lower() in suffixes and not name.startswith("."):
                yield stem if prefix == "." else f"{prefix}/{stem}", base / name


class _UprightTIFFs(PathHandler):
    """Serves a TIFF already rotated.

    Pillow applies a TIFF's orientation as it decodes, and detectron2's ``read_image`` applies it
    again. A path with this prefix is read rightly by any mapper.
    """

    def _get_supported_prefixes(self) -> list[str]:
        return [_UPRIGHT]

    def _get_local_path(self, path: str, **options: Any) -> str:
        return plain_path(path)

    def _open(self, path: str, mode: str = "rb", buffering: int = -1, **options: Any) -> IO[bytes]:
        upright = io.BytesIO()
        with open(plain_path(path), "rb") as file, Image.open(file) as image:
            image.load()
            (ImageOps.exif_transpose(image) or image).convert("RGB").save(upright, "BMP")
        upright.seek(0)
        return upright


def plain_path(file_name: object) -> str:
    """The path on disk of a record's ``file_name``."""
    return str(file_name).removeprefix(_UPRIGHT)


@dataclass(frozen=True)
class ImageHeader:
    file_name: str  # what to give to detectron2's read_image
    stored: tuple[int, int]  # width and height before the EXIF rotation
    orientation: int | None

    @property
    def shown(self) -> tuple[int, int]:
        """The width and height after the EXIF rotation, as the model sees the image."""
        return self.stored[::-1] if self.orientation in TRANSPOSED else self.stored

    @property
    def is_turned(self) -> bool:
        return self.orientation in range(2, 9)


def _size_of_plain_jpeg(path: Path) -> tuple[int, int] | None:
    """That of an 8-bit JPEG with no place for a rotation. Pillow takes far longer to tell."""
    with open(path, "rb", buffering=0) as file:
        head = file.read(_JPEG_HEAD_BYTES)
    size = None
    start = 2
    while head.startswith(b"\xff\xd8") and start + 10 <= len(head) and head[start] == 0xFF:
        kind, length, bits, height, width, layers = struct.unpack_from(">BHBHHB", head, start + 1)
        if kind in _JPEG_FRAMES:
            is_plain = bits == 8 and layers in (1, 3) and 0 < width * height <= _MOST_PLAIN_PIXELS
            size = (width, height) if is_plain else None
        elif kind == _JPEG_SCAN:
            return size
        elif kind not in _JPEG_WITHOUT_ROTATION:
            return None
        start += 2 + length
    return None


def read_header(path: Path) -> ImageHeader:
    """Raises `InputError` for an image that cannot be read, or would be read wrongly."""
    try:
        if not path.is_file():
            raise OSError("it is not a regular file")
        size = _size_of_plain_jpeg(path)
        if size is not None:
            return ImageHeader(str(path), size, None)
        with path.open("rb") as file, Image.open(file) as image:
            stored = image.size
            name = str(path)
            # Asking a PNG for EXIF that is not in its header would decode it.
            has_exif = image.format != "PNG" or not _PNG_EXIF_KEYS.isdisjoint(image.info)
            orientation = image.getexif().get(_ORIENTATION) if has_exif else None
            if image.format == "TIFF" and orientation in range(2, 9):
                tags = image.getexif()
                stored = (tags[_TIFF_WIDTH], tags[_TIFF_HEIGHT])
                name = _UPRIGHT + name
                PathManager.register_handler(_UprightTIFFs(), allow_override=True)
            loss = _loss_of_pixels(image, path.stat().st_size)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        cause = "unknown format" if isinstance(error, Image.UnidentifiedImageError) else error
        raise InputError(f"{path}: not a readable image ({cause}). Replace it.") from None
    if loss:
        raise InputError(f"{path}: {loss}")
    return ImageHeader(name, stored, orientation)


def _loss_of_pixels(image: Image.Image, file_size: int) -> str | None:
    """What detectron2's conversion to 8-bit RGB would lose. Ordinary files are not decoded."""
    if image.mode.startswith(("I", "F")):
        return _loss_of_range(np.asarray(image))
    if _has_16_bits(image):
        high = np.asarray(image.convert("RGB")).max()  # Pillow keeps the upper 8 bits
        if high < 64:
            return (
                f"it has 16-bit pixels below {256 * (int(high) + 1)}, which detectron2 reads as 0 "
                f"to {high}, so it would be seen as black. Convert it to 8 bits."
            )
    has_alpha = image.mode in ("RGBA", "LA", "PA") or "transparency" in image.info
    bytes_per_pixel = file_size / (image.width * image.height)
    is_photo = image.format == "PNG" and image.mode == "RGBA" and 1 < bytes_per_pixel < 4
    if has_alpha and not is_photo and _is_drawn_in_alpha(np.asarray(image.convert("RGBA"))):
        return (
            "its shapes differ from their background only in transparency, which detectron2 drops, "
            "so it would be seen as blank. Save it on an opaque background."
        )
    return None


def _loss_of_range(pixels: np.ndarray) -> str | None:
    """detectron2 clips pixels to 0..255. How to scale them instead is for the user to say."""
    low = pixels.min()
    high = pixels.max()
    is_float = pixels.dtype.kind == "f"
    if low >= 0 and high <= 255 and not (is_float and 0 < high <= 1):
        return None
    kind = "floating-point" if is_float else f"{8 * pixels.itemsize}-bit"
    return (
        f"it has {kind} pixels from {low:g} to {high:g}, and detectron2 reads only 0 to 255, so it "
        "would be seen as white or black. Convert it to 8 bits."
    )


def _has_16_bits(image: Any) -> bool:
    if image.format == "TIFF":
        return 16 in image.tag_v2.get(_TIFF_BITS, ())
    return image.format == "PNG" and ";16" in str(image.tile)


def _is_drawn_in_alpha(pixels: np.ndarray) -> bool:
    """Whether most of what is visible has the colour that lies under a transparent background."""
    colours = pixels[..., :3]
    is_background = pixels[..., 3] == pixels[..., 3].min()
    if not 0.1 < is_background.mean() < 1:
        return False
    background = np.median(colours[is_background], axis=0)
    return (colours[~is_background] == background).all(axis=1).mean() > 0.5
