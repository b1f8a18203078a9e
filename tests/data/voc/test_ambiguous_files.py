"""Files that could be read wrongly without a word, or never finish being read."""

import subprocess
import sys
import time

import numpy as np
import pytest
from detectors import ROOT, register
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.detection_utils import read_image
from PIL import Image
from test_voc import BOX, CLEAN, XML, add, declared, read, root  # noqa: F401

from d2_syncbn import progress
from d2_syncbn.core.errors import InputError
from d2_syncbn.data.voc.folder import list_splits

# ruff: noqa: F811


def split(root, text, name="train"):
    (root / f"ImageSets/Main/{name}.txt").write_text(text)


def replace_image(root, pixels, suffix, **options):
    for path in root.glob("JPEGImages/a.*"):
        path.unlink()
    Image.fromarray(pixels).save(root / f"JPEGImages/a{suffix}", **options)


@pytest.mark.parametrize(
    "dtype, top, suffix, cause",
    [
        (np.uint16, 4095, ".png", "16-bit"),
        (np.uint16, 65535, ".tif", "16-bit"),
        (np.float32, 1, ".tif", "floating-point"),
        (np.float32, 3000, ".tif", "floating-point"),
    ],
)
def test_pixels_that_detectron2_would_clip_are_refused(root, dtype, top, suffix, cause):
    ramp = np.linspace(0, 1, 48 * 64).reshape(48, 64)
    replace_image(root, (ramp * top).astype(dtype), suffix)
    with pytest.raises(InputError, match=f"a{suffix}: it has {cause} pixels.*8 bits"):
        read(root)
    replace_image(root, (ramp * 255).astype(dtype), suffix)  # these were always read rightly
    assert read(root) == {"a": CLEAN}


@pytest.mark.parametrize("compression", ["raw", "tiff_lzw"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_rotated_tiff_reads_as_the_same_jpeg(root, orientation, compression):
    pixels, exif, results = np.zeros((48, 64), np.uint8), Image.Exif(), []
    pixels[5:20, 10:30], exif[0x0112] = 255, orientation
    for suffix, options in ((".jpg", {"quality": 100}), (".tif", {"compression": compression})):
        replace_image(root, pixels, suffix, exif=exif, **options)
        [record] = DatasetCatalog.get(register(root, "train"))
        results.append((record, (read_image(record.pop("file_name"), "BGR") > 127).tolist()))
    assert results[0] == results[1]


@pytest.mark.parametrize(
    "name, encoding",
    [("行人", "gbk"), ("ネコ", "shift_jis"), ("kočka", "cp1250"), ("café", "cp1252")],
)
def test_an_undeclared_encoding_makes_no_second_class(root, name, encoding):
    xml = XML.replace("café", name)
    add(root, "a", xml)
    add(root, "b", xml.encode(encoding))
    split(root, "a\nb")
    with pytest.raises(InputError, match=r"b\.xml: the class name .* is not UTF-8"):
        read(root, classes=None)
    add(root, "b", declared(encoding).replace("café", name).encode(encoding))
    assert sorted(MetadataCatalog.get(register(root, "train")).thing_classes) == sorted(
        ["dog", name]
    )


def test_a_split_line_that_does_not_decode_names_its_file(root):
    add(root, "kočka", XML)
    split(root, "")
    (root / "ImageSets/Main/train.txt").write_bytes("kočka".encode("cp1250"))
    with pytest.raises(InputError, match=r"train\.txt: the line .* save it as UTF-8"):
        read(root)


@pytest.mark.parametrize("declaration", ["utf-8", "UTF-16", "ANSI"])
def test_stray_bytes_in_unused_tags_and_a_stale_declaration(root, declaration):
    xml = declared(declaration).replace("café", "行人们").encode()
    add(root, "a", xml.replace(b"<size>", b"<path>D:\\\xff\x81.jpg</path><size>"))
    assert read(root, classes=["行人们", "dog"]) == {"a": CLEAN}


def test_classes_that_differ_in_case(root, log):
    add(root, "a", XML.replace("café", "K").replace("dog", "k"))
    assert read(root, classes=["K", "k"]) == {"a": CLEAN}
    assert not log.text
    assert [label for label, *_ in read(root, classes=None)["a"][2]] == [0, 0]
    assert "merged" in log.text
    assert "'K' = 'k'" in log.text
    add(root, "a", XML.replace("café", "CAT"))
    with pytest.raises(InputError, match="could be any of Cat, cat"):
        read(root, classes=["Cat", "cat", "dog"])


def test_a_merge_across_splits_is_reported(root, log):
    add(root, "b", XML.replace("dog", "Dog"))
    read(root, classes=None)
    assert "'dog' = 'Dog'" in log.text


def test_normalised_boxes_are_refused(root):
    xml = XML.replace(">11<", ">0.1<").replace(">6<", ">0.2<").replace(">30<", ">0.5<")
    add(root, "a", xml.replace(">20<", ">1.0<"))
    with pytest.raises(InputError, match=r"a\.xml: the boxes look normalised"):
        read(root)


def test_lists_of_vott_and_imagenet_and_by_path(root, log):
    add(root, "b")
    add(root, "c")
    (root / "ImageSets/Main/train.txt").unlink()
    for name in ("dog", "traffic_light"):
        split(root, "a.jpg 1\r\nb.jpg -1", f"{name}_train")
        split(root, "c.jpg 1", f"{name}_val")
    assert list_splits(root) == ["train", "val"]
    assert (list(read(root)), list(read(root, "val"))) == (["a", "b"], ["c"])
    split(root, "c 17\na 18\n", "imagenet")
    assert list(read(root, "imagenet")) == ["c", "a"]
    (root / "mine.txt").write_text("/elsewhere/JPEGImages/b.jpg\n")
    assert list(read(root, "mine.txt")) == list(read(root, str(root / "mine.txt"))) == ["b"]
    assert not log.text
    split(root, "c\na 18\n", "mixed")  # this is an image that is missing, not a column
    with pytest.raises(InputError, match="take 'a 18' out"):
        read(root, "mixed")


def test_links_to_parent_folders_are_not_followed(root):
    for name, target in (("up", root), ("here", root / "JPEGImages"), ("top", root.parent)):
        for folder in ("JPEGImages", "Annotations"):
            (root / folder / name).symlink_to(target if name != "here" else root / folder)
    (root / "ImageSets/Main/train.txt").unlink()
    assert read(root, "all", None) == {"a": CLEAN}


@pytest.mark.parametrize(
    "text, cause",
    [
        ("a" + " " * 40_000 + "b", "1024 characters"),
        ("\n".join(f"gone{n}" for n in range(20_000)), "at least 100 problem"),
        (None, "64 MiB"),
    ],
    ids=["spaces", "missing", "huge"],
)
def test_oversized_split_files_get_a_quick_and_short_refusal(root, text, cause):
    with (root / "ImageSets/Main/train.txt").open("w") as file:
        file.write(text) if text else file.truncate(3 << 30)
    start = time.process_time()
    with pytest.raises(InputError, match=cause) as caught:
        read(root)
    assert time.process_time() - start < 3
    assert len(str(caught.value)) < 30_000


def test_each_xml_file_is_opened_once_for_all_splits_and_loaders(root, tmp_path):
    script = f"""
import sys
from detectron2.config import get_cfg
from d2_syncbn import add_syncbn_config, build_evaluator, build_test_loader, build_train_loader
opened = []
sys.addaudithook(lambda event, args: event == "open" and opened.append(str(args[0])))
add_syncbn_config(cfg := get_cfg())
cfg.merge_from_list(["DATASETS.VOC.ROOT", {str(root)!r}, "DATASETS.TRAIN", ("train",)])
build_train_loader(cfg), build_train_loader(cfg), build_evaluator(cfg, "test")
cfg.DATALOADER.NUM_WORKERS = 0
list(build_test_loader(cfg, "test"))
print(sum(path.endswith(".xml") for path in opened))
"""
    add(root, "b")
    split(root, "b", "test")
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True
    )
    assert result.stdout == "2\n", result.stderr
    assert "Traceback" not in result.stderr


def test_a_slow_read_logs_its_progress(shapes, tmp_path, log, monkeypatch):
    monkeypatch.setattr(progress, "_SECONDS", 0)
    DatasetCatalog.get(register(shapes, "test"))
    assert "Reading split 'test': 4 of 5." in log.messages


ROTATION = "<attribute><name>rotation</name><value>{}</value></attribute>"


@pytest.mark.parametrize(
    "before, tags, same, other",
    [
        ("</bndbox>", "<xmin>{}</xmin>", "11", "15"),
        ("</object>", "<name>{}</name>", "café", "dog"),
        ("</object>", "<difficult>0</difficult><difficult>{}</difficult>", "0", "1"),
        ("</object>", f"<attributes>{ROTATION.format(0)}{ROTATION}</attributes>", "0.0", "90"),
    ],
)
def test_a_value_that_is_given_twice_must_agree(root, before, tags, same, other):
    once = f"<annotation><object><name>café</name>{BOX}</object></annotation>"
    add(root, "a", once)
    expected = read(root)
    add(root, "a", once.replace(before, tags.format(same) + before))
    assert read(root) == expected
    add(root, "a", once.replace(before, tags.format(other) + before))
    with pytest.raises(InputError, match=f"a.xml: .*{other}.*Keep one"):
        read(root)
