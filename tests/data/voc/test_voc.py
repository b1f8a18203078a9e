import re
import shutil

import numpy as np
import pytest
from detectors import register
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.detection_utils import read_image
from PIL import Image

BOX = "<bndbox><xmin>11</xmin><ymin>6</ymin><xmax>30</xmax><ymax>20</ymax></bndbox>"
SIZE = "<size><width>64</width><height>48</height></size>"
XML = f"""<annotation>
{SIZE}
<object><name>café</name><pose>Left</pose><difficult>0</difficult>{BOX}</object>
<object><name>dog</name><difficult>1</difficult>{BOX}</object>
</annotation>
"""
CLASSES = ["café", "dog"]
CLEAN = (64, 48, [(0, [10, 5, 30, 20], False), (1, [10, 5, 30, 20], True)])


@pytest.fixture
def root(tmp_path):
    for folder in ("Annotations", "JPEGImages", "ImageSets/Main"):
        (tmp_path / folder).mkdir(parents=True)
    add(tmp_path, "a")
    (tmp_path / "ImageSets/Main/train.txt").write_text("a\n")
    return tmp_path


def add(root, name, xml=XML):
    (root / f"Annotations/{name}.xml").write_bytes(xml if isinstance(xml, bytes) else xml.encode())
    Image.new("RGB", (64, 48)).save(root / f"JPEGImages/{name}.jpg")


def read(root, split="train", classes=CLASSES):
    return {
        r["image_id"]: (
            *read_image(r["file_name"], "BGR").shape[1::-1],
            [(o["category_id"], o["bbox"], o["difficult"]) for o in r["annotations"]],
        )
        for r in DatasetCatalog.get(register(root, split, class_names=classes))
        if read_image(r["file_name"]).shape[:2] == (r["height"], r["width"])
    }


def declared(encoding):
    return f'<?xml version="1.0" encoding="{encoding}"?>\n{XML}'


XML_VARIANTS = {
    "floats": re.sub(r">(\d\d+|6)<", r">\1.0<", XML),
    "decimal commas": XML.replace(">11<", ">11,0<"),
    "no difficult": XML.replace("<difficult>0</difficult>", ""),
    "unspecified": XML.replace(">0<", ">Unspecified<").replace("Left", "Unspecified"),
    "no size": XML.replace(SIZE, ""),
    "zero size": XML.replace(">64<", ">0<").replace(">48<", ">0<"),
    "order": XML.replace(SIZE, "<owner><name>x</name></owner>").replace("</ann", f"{SIZE}</ann"),
    "parts": XML.replace(
        "<object>", f"<object><part><name>hand</name>{BOX.replace('11', '2')}</part>"
    ),
    "case and spaces": XML.replace("dog", "\n Dog ").replace("café", "CAFE\u0301"),
    "namespace": XML.replace("<annotation>", '<annotation xmlns="urn:voc">'),
    "crlf": XML.replace("\n", "\r\n"),
    "bom": XML.encode("utf-8-sig"),
    "utf-16": declared("utf-8").encode("utf-16"),
    "utf-16 without a bom": XML.encode("utf-16-be"),
    "gbk": declared("GBK").encode("gbk"),
    "latin-1": declared("ISO-8859-1").encode("latin-1"),
    "stale declaration": declared("ISO-8859-1"),
    "misdeclared": "\n" + declared("UTF-16"),
}


@pytest.mark.parametrize("variant", XML_VARIANTS)
def test_xml_as_people_save_it(root, variant, log):
    add(root, "a", XML_VARIANTS[variant])
    assert read(root) == read(root, classes=None) == {"a": CLEAN}
    assert not log.text


@pytest.mark.parametrize(
    "text",
    [
        "a\nb #1\nc 1",
        "\ufeffa\r\n\r\n  b #1 \r\nc 1\r\n\r\n",
        "a.jpg\nb #1.xml\nJPEGImages\\c 1.jpg",
        "a -1\nb #1  0\nc 1\t1\n",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_split_files_as_people_save_them(root, text, encoding):
    add(root, "b #1")
    add(root, "c 1")
    (root / "ImageSets/Main/train.txt").write_bytes(text.encode(encoding))
    assert list(read(root).items()) == [(name, CLEAN) for name in ("a", "b #1", "c 1")]


@pytest.mark.parametrize(
    "image, xml, split",
    [
        ("JPEGImages/a.png", "Annotations/a.XML", "all"),
        ("images/a.JPG", "Annotations/a.xml", "all"),
        ("a.jpeg", "a.xml", "all"),
        ("images/a.jpg", "annots/a.xml", "all"),
        ("a.jpg", "my xml/a.xml", "all"),
        ("images/val/a.jpg", "annots/val/a.xml", "val"),
        ("images/a.jpg", "images/a.xml", "all"),
        ("images/val/a.jpg", "annotations/val/a.xml", "val"),
        ("images/val/a.jpg", "annotations/a.xml", "val"),
        ("valid/a.jpg", "valid/a.xml", "valid"),
    ],
)
def test_layouts_without_split_files(tmp_path, image, xml, split):
    for name in (image, xml):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", (64, 48)).save(tmp_path / image)
    (tmp_path / xml).write_bytes(XML.encode())
    (tmp_path / xml).with_name("._a.xml").write_bytes(b"\0\5")
    assert read(tmp_path, split, None) == {"a": CLEAN}


def test_xml_files_that_match_no_image_are_an_error(root):
    (root / "Annotations/a.xml").rename(root / "Annotations/a.jpg.xml")
    with pytest.raises(ValueError, match="named after an image"):
        read(root)


def test_all_splits_find_the_same_classes(root):
    add(root, "b", XML.replace("café", "Ant").replace("dog", "Dog"))
    add(root, "c")
    assert MetadataCatalog.get(register(root, "train")).thing_classes == ["Ant", "café", "dog"]


def test_what_is_mended_is_summed_up_in_one_warning(root, log):
    def box(*corners):
        tags = "".join(f"<{t}>{v}</{t}>" for t, v in zip(("xmin", "ymin", "xmax", "ymax"), corners))
        return f"<annotation><object><name>dog</name><bndbox>{tags}</bndbox></object></annotation>"

    files = {"swapped": box(30, 20, 11, 6), "point": box(5, 5, 5, 5), "over": box(0, 6, 99, 20)}
    files |= {"outside": box(70, 6, 80, 20), "empty": "<annotation/>", "unlabelled": ""}
    for name, xml in files.items():
        add(root, name, xml)
    (root / "Annotations/unlabelled.xml").unlink()
    (root / "ImageSets/Main/train.txt").write_text("\n".join(["a", *files, "a"]))
    boxes = [[obj[1] for obj in objects] for _, _, objects in read(root).values()]
    assert boxes[1:] == [[[10, 5, 30, 20]], [[4, 4, 5, 5]], [[0, 5, 64, 20]], [], [], []]
    [warning] = log.messages
    for text in (
        "swapped.xml",
        "point.xml",
        "over.xml",
        "outside.xml",
        "unlabelled.jpg",
        "repeated",
    ):
        assert text in warning


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_boxes_follow_an_exif_rotation(root, orientation, log):
    pixels, exif = np.zeros((48, 64), np.uint8), Image.Exif()
    pixels[5:20, 10:30], exif[0x0112] = 255, orientation
    Image.fromarray(pixels).save(root / "JPEGImages/a.jpg", exif=exif, quality=100)
    rows, cols = np.nonzero(read_image(str(root / "JPEGImages/a.jpg")) > 127)
    width, height, objects = read(root)["a"]
    assert (width, height) == (48, 64)
    assert objects[0][1] == [cols.min(), rows.min(), cols.max() + 1, rows.max() + 1]
    assert "EXIF" in log.text
    assert "a.jpg" in log.text
    add(root, "b", XML.replace(SIZE, "<size><width>48</width><height>64</height></size>"))
    shutil.move(root / "Annotations/b.xml", root / "Annotations/a.xml")
    assert read(root)["a"][2] == CLEAN[2]  # drawn on the image as it is shown


def test_all_errors_are_reported_together(root):
    bomb = '<!DOCTYPE a [<!ENTITY x "dog">]>' + XML.replace("dog", "&x;")
    files = {
        "cat": (XML.replace("dog", "cat"), "unknown class 'cat'"),
        "cut": (XML[:90], "XML is broken"),
        "resized": (XML.replace(">64<", ">128<"), "128x48"),
        "bomb": (bomb, "entities"),
        "huge": (XML + " " * 2**24, "16 MiB"),
        "word": (XML.replace(">11<", ">nan<"), "<xmin> of object 1"),
        "gone": (XML, "image is missing"),
    }
    for name, (xml, _) in files.items():
        add(root, name, xml)
    (root / "JPEGImages/gone.jpg").unlink()
    (root / "ImageSets/Main/train.txt").write_text("\n".join(["a", *files]))
    with pytest.raises(ValueError, match="7 problem") as caught:
        read(root)
    for line, (name, (_, cause)) in zip(str(caught.value).splitlines()[1:], files.items()):
        assert f"/{name}." in line
        assert cause in line
    with pytest.raises(ValueError, match="no split 'val'. Use one of train"):  # noqa: RUF043
        read(root, "val")
