"""Reading one VOC annotation file, however it was saved."""

import math
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from xml.etree.ElementTree import Element, ParseError

from defusedxml import DefusedXmlException, ElementTree

from ...core.errors import InputError, format_list
from ..geometry import check_in_pixels
from ..text import UNDECODED, brief, class_name, decode, read_bytes

MAX_XML_BYTES = 16 << 20

_DECLARATION = re.compile(r"\s*<\?xml\s[^>]*\?>")
_ENCODING = re.compile(rb"""\s*<\?xml\s[^>]*?encoding\s*=\s*["'](?!(?i:utf))([\w.-]+)""")
_OTHER_SHAPES = {
    "robndbox": "a rotated box of roLabelImg's. Export upright boxes, or register the set with "
    "BoxMode.XYWHA_ABS for a rotated model.",
    "polygon": "a polygon in LabelMe's format. Export the set as a COCO file, and name that.",
}
_UNSET = ("", "unspecified")
_FLAGS = {"0": False, "0.0": False, "false": False, "no": False}
_FLAGS |= {"1": True, "1.0": True, "true": True, "yes": True}


@dataclass(frozen=True)
class VOCObject:
    name: str
    box: tuple[float, ...]  # xmin, ymin, xmax, ymax as written: 1-based and inclusive
    difficult: bool
    rotation: float  # in degrees


@dataclass(frozen=True)
class VOCAnnotation:
    filename: str
    size: tuple[int, int] | None  # width, height
    objects: list[VOCObject]


def read_annotation(path: Path) -> VOCAnnotation:
    """Raises `InputError` with the cause; the caller adds the file's name."""
    root = _parse(path)
    for element in root.iter():  # neither a tag's namespace nor its case has a meaning here
        element.tag = element.tag.rpartition("}")[2].lower()
    if root.tag != "annotation":
        raise InputError(f"the root tag is <{root.tag}>. A VOC file's is <annotation>.")
    objects = [_object(e, n) for n, e in enumerate(root.findall("object"), 1)]
    for child in root:  # an <objects> wrapper would otherwise read as an image without boxes
        if child.tag != "object" and child.findall("object"):
            raise InputError(f"<object> tags are inside <{child.tag}>. Move them up a level.")
    check_in_pixels([obj.box for obj in objects])
    return VOCAnnotation(_text(root, "filename"), _size(root), objects)


def _text_of(data: bytes) -> str:
    """The file's text. expat would stop at any bad byte, and knows no encoding such as GBK."""
    text = decode(data)
    declared = _ENCODING.match(data)
    # Editors save a file as UTF-8 and leave its declaration, so valid UTF-8 is taken as that.
    if declared and UNDECODED in text:
        with suppress(LookupError, UnicodeError):
            return decode(data, declared[1].decode())
    return text


def _parse(path: Path) -> Element:
    text = _text_of(read_bytes(path, MAX_XML_BYTES, "one XML file")).rstrip("\0\x1a")
    declaration = _DECLARATION.match(text)
    if declaration:  # its line breaks stay, for the line numbers
        text = "\n" * declaration[0].count("\n") + text[declaration.end() :]
    try:
        return ElementTree.fromstring(text)
    except DefusedXmlException:
        raise InputError("it defines XML entities, which are refused. Write them out.") from None
    except ParseError as error:
        raise InputError(f"the XML is broken ({error}). Fix it or export it again.") from None


def _text(parent: Element, tag: str) -> str:
    return parent.findtext(tag, "").strip()


def _only_text(parent: Element, tag: str, where: str) -> str:
    """The text of a tag that decides a label. If the tag is repeated, all its texts must agree."""
    texts = {(child.text or "").strip() for child in parent.findall(tag)}
    if len(texts) > 1:
        shown = format_list(repr(brief(text)) for text in sorted(texts))
        raise InputError(f"{where} has several <{tag}> tags: {shown}. Keep one.")
    return texts.pop() if texts else ""


def _number(parent: Element, tag: str, where: str) -> float:
    text = _only_text(parent, tag, where)
    try:
        # A comma is read as a decimal point, unless it could be a thousands separator.
        is_ambiguous = re.fullmatch(r"-?\d{1,3},\d{3}", text)
        value = float(text if is_ambiguous else text.replace(",", "."))
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise InputError(
            f"<{tag}> of {where} is {brief(text)!r}. Write a number, such as 12 or 12.5."
        )
    return value


def _size(root: Element) -> tuple[int, int] | None:
    for size in root.findall("size"):
        if all(_text(size, tag).lower() not in _UNSET for tag in ("width", "height")):
            width = round(_number(size, "width", "<size>"))
            height = round(_number(size, "height", "<size>"))
            return (width, height) if width and height else None
    return None


def _object(element: Element, number: int) -> VOCObject:
    where = f"object {number}"
    name = _only_text(element, "name", where)
    boxes = element.findall("bndbox")
    if not name:
        raise InputError(f"{where} has no <name>. Give it its class.")
    for tag, what in _OTHER_SHAPES.items():
        if not boxes and element.find(tag) is not None:
            raise InputError(f"{where} is {what}")
    if len(boxes) != 1:
        raise InputError(f"{where} has {len(boxes)} <bndbox> tags. Give it exactly one.")
    difficult = _only_text(element, "difficult", where).lower()
    if difficult not in (*_FLAGS, *_UNSET):
        raise InputError(f"<difficult> of {where} is {brief(difficult)!r}. Write 0 or 1.")
    box = tuple(_number(boxes[0], tag, where) for tag in ("xmin", "ymin", "xmax", "ymax"))
    rotation = _rotation(element, where)
    return VOCObject(class_name(name), box, _FLAGS.get(difficult, False), rotation)


def _rotation(element: Element, where: str) -> float:
    """The angle that CVAT writes among the attributes of a rotated rectangle."""
    angles = set()
    for group in element.findall("attributes"):
        for attribute in group:
            if _text(attribute, "name") == "rotation" and _is_number(attribute):
                angles.add(_number(attribute, "value", where))
    if len(angles) > 1:
        raise InputError(
            f"{where} has several attributes named rotation: {format_list(sorted(angles))}. Keep "
            "one, the angle of the rectangle, and rename the others."
        )
    return angles.pop() if angles else 0.0


def _is_number(attribute: Element) -> bool:
    """A user's own attribute may be called rotation too, with a value such as "left"."""
    return bool(re.fullmatch(r"[-+]?[\d.,]+(e[-+]?\d+)?", _text(attribute, "value")))
