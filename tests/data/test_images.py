"""Images whose pixels, orientation or identity could mislead a score."""

import shutil

import cv2
import numpy as np
import pytest
from commands import Command
from detectors import ROOT, data_problems, load_config, register, saved, tiny_config, train
from detectron2.data import DatasetCatalog
from PIL import Image
from ranks import error_of

from d2_syncbn.cli.sheets import tiles_of
from d2_syncbn.data import image_set
from d2_syncbn.data.images import read_header

NOISE = np.random.default_rng(0).integers(256, size=(48, 64, 4), dtype=np.uint8)
HELD_OUT = "DATASETS.TRAIN", ("all",), "DATASETS.TEST", ("all",), "DATASETS.HOLDOUT", 0.3


def label(image, size=(64, 48), shape="bndbox", name="disc"):
    box = f"<{shape}><xmin>1</xmin><ymin>1</ymin><xmax>20</xmax><ymax>10</ymax></{shape}>"
    written = f"<size><width>{size[0]}</width><height>{size[1]}</height></size>"
    text = f"<annotation>{written}<object><name>{name}</name>{box}</object></annotation>"
    image.with_suffix(".xml").write_text(text)


def save(path, seed=0, orientation=1, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(np.roll(NOISE[..., :3], seed)).save(path, exif=exif)
    label(path, **options)


@pytest.fixture
def copies(tmp_path):
    """Roboflow's three copies of 12 photos, and a copy of each first one under another name."""
    folder = tmp_path / "copies"
    for photo in range(12):
        name = ("disc", "square", "triangle")[photo % 3]
        for copy in range(3):
            save(folder / f"{photo}_jpg.rf.{copy}a{photo}f.jpg", 3 * photo + copy, name=name)
        save(folder / f"{photo}_again.jpg", 3 * photo, name=name)
    return folder


def photos_of(part):
    records = DatasetCatalog.get(f"all ({part})")
    return {record["image_id"].partition("_")[0] for record in records}


def test_copies_of_a_photo_are_held_out_together(copies):
    assert data_problems(tiny_config(copies, "", *HELD_OUT)) == ""
    assert len(photos_of("held out")) + len(photos_of("training part")) == 12


def test_a_released_run_keeps_its_own_division(copies, tmp_path):
    run = shutil.copytree(ROOT / "tests/released/version_2_ddp", tmp_path / "run")
    options = ["OUTPUT_DIR", str(run), "DATASETS.VOC.ROOT", str(copies), *HELD_OUT]
    for steps in (20, 21):  # the second resumes from a checkpoint of today's format
        cfg = load_config(str(run / "config.yaml"), [*options, "SOLVER.MAX_ITER", steps])
        trainer = train(cfg, resume=True)
        assert photos_of("held out") & photos_of("training part")
        assert trainer.data_loader.num_images == len(DatasetCatalog.get("all (training part)"))
    count = len(DatasetCatalog.get("all (held out)"))
    flags = "--config-file", run / "config.yaml", "--resume", "--eval-only"
    assert f"AP on {count} images" in Command("train", *flags, *options).finish().output
    assert not saved_flag(train(tiny_config(copies, tmp_path / "new", *HELD_OUT)))
    assert not photos_of("held out") & photos_of("training part")


def saved_flag(trainer):
    return saved(trainer.cfg.OUTPUT_DIR)["trainer"]["d2_syncbn"]["holdout_by_name"]


def test_the_results_count_test_images_that_were_trained_on_under_other_names(tmp_path):
    for number in range(4):
        save(tmp_path / f"data/train/{number}.jpg", number)
        save(tmp_path / f"data/test/other {number}.jpg", number + 1)
    options = "DATASETS.TRAIN", ("train",), "MODEL.ROI_HEADS.NUM_CLASSES", -1
    trainer = train(tiny_config(tmp_path / "data", tmp_path / "run", *options))
    assert trainer._last_eval_results["overlap"] == {"images_trained_on": 3}
    flags = "--config-file", tmp_path / "run/config.yaml", "--resume", "--eval-only"
    assert "images_trained_on 3" in Command("train", *flags).finish().output
    save(tmp_path / "data/test/other 3.jpg", 0)
    assert "the same 4 images" in data_problems(tiny_config(tmp_path / "data", "", *options))


def test_files_of_one_size_are_told_apart_by_any_byte(tmp_path):
    paths = [tmp_path / name for name in "abc"]
    for path, first in zip(paths, b"xyx"):
        path.write_bytes(bytes([first]) + bytes(50_000))
    a, b, c = map(str, paths)
    assert image_set.originals([a, b, c]) == {a: a, b: b, c: a}


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_16_bit_colour_is_refused_only_if_it_would_be_black(tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    cv2.imwrite(str(path), NOISE[..., :3].astype(np.uint16) * 16)
    assert "reads as 0 to 15" in error_of(read_header, path)
    cv2.imwrite(str(path), NOISE[..., :3].astype(np.uint16) * 257)
    assert read_header(path).shown == (64, 48)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_shapes_that_are_only_in_the_transparency_are_refused(tmp_path, mode):
    pixels = np.zeros_like(NOISE)
    pixels[10:30, 10:30, 3] = 255
    Image.fromarray(pixels).convert(mode).save(tmp_path / "a.png")
    assert "only in transparency" in error_of(read_header, tmp_path / "a.png")
    pixels[10:30, 10:30, :3] = NOISE[10:30, 10:30, :3]
    for ordinary in (pixels, NOISE, np.full_like(NOISE, 255)):
        Image.fromarray(ordinary).convert(mode).save(tmp_path / "a.png")
        assert read_header(tmp_path / "a.png").shown == (64, 48)


@pytest.mark.parametrize("split_of_proof", ["train", "test"])
@pytest.mark.parametrize("size, box", [((64, 48), [44, 38, 64, 48]), ((48, 64), [0, 0, 20, 10])])
def test_quarter_turns_show_how_half_turns_were_labelled(tmp_path, split_of_proof, size, box):
    save(tmp_path / "test/half.jpg", orientation=3)
    save(tmp_path / split_of_proof / "quarter.jpg", orientation=6, size=size)
    assert DatasetCatalog.get(register(tmp_path, "test"))[0]["annotations"][0]["bbox"] == box


def test_a_set_with_both_conventions_is_refused(tmp_path):
    save(tmp_path / "stored.jpg", orientation=6)
    save(tmp_path / "shown.jpg", orientation=8, size=(48, 64))
    error = error_of(DatasetCatalog.get, register(tmp_path, "all"))
    assert "stored.jpg were labelled before" in error
    assert "shown.jpg after" in error


@pytest.mark.parametrize("tool", ["labelme", "YOLO", "roLabelImg"])
def test_another_tools_format_is_named(tmp_path, tool):
    save(tmp_path / "a.jpg", shape="robndbox")
    files = {"labelme": ("a.json", '{"shapes": [], "imagePath": "a.jpg"}'), "YOLO": ("a.txt", "")}
    if tool in files:
        (tmp_path / "a.xml").unlink()
        (tmp_path / files[tool][0]).write_text(files[tool][1])
    output = Command("check-data", "--voc-root", tmp_path).finish(1).output
    assert tool in output
    assert "Export" in output


def test_sheets_begin_with_the_warned_files_and_have_every_class(tmp_path):
    data = tmp_path / "data"
    for number in range(40):
        save(data / f"{number}.jpg", name="$rare$" if number == 17 else "disc")
    save(data / "z.jpg", orientation=3)
    command = Command("check-data", "--voc-root", data, "--draw", tmp_path / "sheets").finish()
    assert "Drew 24 images of all on 2 sheet(s)" in command.output
    assert np.asarray(Image.open(tmp_path / "sheets/all_2.jpg")).std() > 20
    name = register(data, "all")
    shown = [record["image_id"] for record, _ in tiles_of(name)]
    assert shown[0] == "z"
    assert "17" in shown[:3]


@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
@pytest.mark.parametrize(
    "options", [{}, {"progressive": True}, {"comment": "x" * 9000}, {"icc_profile": b"x" * 500}]
)
def test_a_jpegs_size_is_pillows(tmp_path, mode, options):
    Image.fromarray(NOISE[..., :3]).convert(mode).save(tmp_path / "a.jpg", **options)
    assert read_header(tmp_path / "a.jpg").stored == (64, 48)
