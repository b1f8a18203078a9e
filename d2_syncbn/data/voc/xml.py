"""Reading one VOC annotation file, however it was saved."""

import codecs
import math
import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path
from xml.etree.ElementTree import Element, ParseError

from defusedxml import DefusedXmlException, ElementTree

from ...core.errors import InputError

MAX_XML_BYTES = 16 << 20

_DECLARATION = re.compile(r"\s*<\?xml\s[^>]*\?>")
_ENCODING = re.compile(rb"""\s*<\?xml\s[^>]*?encoding\s*=\s*["']([\w.-]+)""")
_UNSET = ("", "unspecified")
_FLAGS = {"0": False, "0.0": False, "false": False, "no": False}
_FLAGS |= {"1": True, "1.0": True, "true": True, "yes": True}


@dataclass(frozen=True)
class VOCObject:
    name: str
    box: tuple[float, ...]  # xmin, ymin, xmax, ymax as written: 1-based and inclusive
    difficult: bool


@dataclass(frozen=True)
class VOCAnnotation:
    filename: str
    size: tuple[int, int] | None  # width, height
    objects: list[VOCObject]


def fold(name: str) -> str:
    """What is left of a class or file name without case, spacing and Unicode form."""
    return unicodedata.normalize("NFC", " ".join(name.split())).casefold()


def decode(data: bytes) -> str:
    """Text by its byte-order mark, else its declared encoding, else UTF-8, else Windows-1252."""
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encodings = ["utf-32"]
    elif data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encodings = ["utf-16"]
    elif b"\0" in data[:2]:
        encodings = ["utf-16-le" if data[0] else "utf-16-be"]
    else:
        encodings = ["utf-8-sig", "cp1252", "latin-1"]
        declared = _ENCODING.match(data)
        # A declaration that reads as ASCII is not in UTF-16, whatever it says.
        if declared and not declared[1].lower().startswith(b"utf"):
            encodings.insert(0, declared[1].decode())
    for encoding in encodings:
        try:
            return data.decode(encoding)
        except (UnicodeError, LookupError):
            continue
    raise InputError(f"the text is not valid {encodings[0]}. Save it again as UTF-8.")


def read_annotation(path: Path) -> VOCAnnotation:
    """Raises `InputError` with the cause; the caller adds the file's name."""
    root = _parse(path)
    if _tag(root) != "annotation":
        raise InputError(f"the root tag is <{_tag(root)}>. A VOC file's is <annotation>.")
    objects = [_object(e, n) for n, e in enumerate(_children(root, "object"), 1)]
    for child in root:  # an <objects> wrapper would otherwise read as an image without boxes
        if _tag(child) != "object" and _children(child, "object"):
            raise InputError(f"<object> tags are inside <{_tag(child)}>. Move them up a level.")
    return VOCAnnotation(_text(root, "filename"), _size(root), objects)


def _parse(path: Path) -> Element:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_XML_BYTES + 1) if path.stat().st_size > 1 << 16 else file.read()
    except OSError as error:
        raise InputError(f"it cannot be read ({error.strerror}). Restore the file.") from None
    if len(data) > MAX_XML_BYTES:
        raise InputError(f"it is over the limit of {MAX_XML_BYTES >> 20} MiB for one XML file.")
    text = decode(data).rstrip("\0\x1a")
    if declaration := _DECLARATION.match(text):  # its line breaks stay, for the line numbers
        text = "\n" * declaration[0].count("\n") + text[declaration.end() :]
    try:
        return ElementTree.fromstring(text)
    except DefusedXmlException:
        raise InputError("it defines XML entities, which are refused. Write them out.") from None
    except ParseError as error:
        raise InputError(f"the XML is broken ({error}). Mend it or export it again.") from None


def _tag(element: Element) -> str:
    return element.tag.rpartition("}")[2].lower()


def _children(parent: Element, tag: str) -> list[Element]:
    return [child for child in parent if _tag(child) == tag]


def _text(parent: Element, tag: str) -> str:
    return next(((child.text or "").strip() for child in parent if _tag(child) == tag), "")


def _number(parent: Element, tag: str, where: str) -> float:
    text = _text(parent, tag)
    try:
        # A decimal comma, unless it could be a thousands separator.
        value = float(text if re.fullmatch(r"-?\d{1,3},\d{3}", text) else text.replace(",", "."))
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise InputError(f"<{tag}> of {where} is {text!r}. Write a number, such as 12 or 12.5.")
    return value


def _size(root: Element) -> tuple[int, int] | None:
    for size in _children(root, "size"):
        if all(_text(size, tag).lower() not in _UNSET for tag in ("width", "height")):
            width, height = (round(_number(size, tag, "<size>")) for tag in ("width", "height"))
            return (width, height) if width and height else None
    return None


def _object(element: Element, number: int) -> VOCObject:
    where = f"object {number}"
    name, boxes = _text(element, "name"), _children(element, "bndbox")
    if not name:
        raise InputError(f"{where} has no <name>. Give it its class.")
    if len(boxes) != 1:
        raise InputError(f"{where} has {len(boxes)} <bndbox> tags. Give it exactly one.")
    difficult = _text(element, "difficult").lower()
    if difficult not in (*_FLAGS, *_UNSET):
        raise InputError(f"<difficult> of {where} is {difficult!r}. Write 0 or 1.")
    box = tuple(_number(boxes[0], tag, where) for tag in ("xmin", "ymin", "xmax", "ymax"))
    name = unicodedata.normalize("NFC", " ".join(name.split()))
    return VOCObject(name, box, _FLAGS.get(difficult, False))
