"""From a folder or a COCO file to predictions and an export, with commands alone."""

import hashlib
import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from commands import Command
from detectors import ROOT, metrics, saved
from detectron2.data import DatasetCatalog
from detectron2.structures import Boxes, Instances
from PIL import Image
from pycocotools import mask as rle

from d2_syncbn import register_voc
from d2_syncbn.cli.painter import Painter

NAMES = ["$a$ and $\\b$", "x|y", "行人"]
NARROW = [
    *("MODEL.RESNETS.RES2_OUT_CHANNELS", 8, "MODEL.RESNETS.WIDTH_PER_GROUP", 2),
    *("MODEL.RESNETS.STEM_OUT_CHANNELS", 4, "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE", 8),
    *("SOLVER.MAX_ITER", 2, "SOLVER.IMS_PER_BATCH", 2, "SOLVER.BASE_LR", 1e-4, "SEED", 0),
    *("INPUT.MIN_SIZE_TRAIN", (64,), "INPUT.MIN_SIZE_TEST", 64, "DATALOADER.NUM_WORKERS", 0),
    *("MODEL.RPN.POST_NMS_TOPK_TEST", 8, "MODEL.DEVICE", "cpu", "MODEL.WEIGHTS", ""),
]
LAZY = """
from detectron2.config import LazyCall as L, LazyConfig
from detectron2.data import DatasetCatalog
from detectron2.modeling.backbone.resnet import BasicBlock, ResNet
DatasetCatalog.register("loaded once", list)
_base = LazyConfig.load({base!r})
model, dataloader, train = _base.model, _base.dataloader, _base.train
optimizer, lr_multiplier = _base.optimizer, _base.lr_multiplier
model.backbone.stem.out_channels = 4
model.backbone.stages = [
    L(ResNet.make_stage)(
        block_class=BasicBlock, num_blocks=1, in_channels=c, out_channels=2 * c,
        stride=1 + (c > 4), norm="naiveSyncBN",
    )
    for c in (4, 8, 16)
]
model.proposal_generator.update(post_nms_topk=(8, 8))
model.proposal_generator.head.in_channels = 32
model.roi_heads.res5.update(in_channels=32, bottleneck_channels=8, out_channels=64)
model.roi_heads.update(num_classes=3, batch_size_per_image=8)
model.roi_heads.box_predictor.test_score_thresh = 0.0
dataloader.train.update(total_batch_size=2, num_workers=0)
dataloader.train.dataset.names = dataloader.test.dataset.names = {data!r}
dataloader.train.mapper.augmentations[0].short_edge_length = [64]
dataloader.test.mapper.augmentations[0].short_edge_length = 64
dataloader.evaluator.update(_target_="d2_syncbn.build_evaluator", output_dir={output!r})
train.update(device="cpu", init_checkpoint="", max_iter=2, seed=0, holdout=0.3)
train.update(coco_image_root={images!r}, output_dir={output!r})
train.precise_bn.num_iter = 2
"""
STOCK = """
import json, sys
sys.modules["d2_syncbn"] = None
import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import LazyConfig, get_cfg, instantiate
from detectron2.data import DatasetMapper
from detectron2.modeling import build_model
image, yaml_export, lazy_export = sys.argv[1:]
cfg, lazy = get_cfg(), LazyConfig.load(lazy_export)
cfg.merge_from_file(yaml_export)
for model, weights, mapper in (
    (build_model(cfg), cfg.MODEL.WEIGHTS, DatasetMapper(cfg, False)),
    (instantiate(lazy.model), lazy.train.init_checkpoint, instantiate(lazy.dataloader.test.mapper)),
):
    DetectionCheckpointer(model.eval()).load(weights)
    with torch.no_grad():
        found = model([mapper({"file_name": image})])[0]["instances"]
    masks = found.pred_masks.sum((1, 2)).tolist() if found.has("pred_masks") else []
    print(json.dumps([found.scores.tolist(), found.pred_boxes.tensor.tolist(), masks]))
"""


@pytest.fixture(scope="module")
def coco(shapes, tmp_path_factory):
    """The drawn set as a COCO file with masks, apart from its images."""
    register_voc(name := f"{shapes} as COCO", shapes, "trainval")
    data = {"categories": [{"id": n, "name": label} for n, label in enumerate(NAMES)]}
    data |= {"images": [], "annotations": []}
    for n, record in enumerate(DatasetCatalog.get(name)):
        data["images"].append({"id": n, "file_name": f"{record['image_id']}.jpg"})
        for obj in record["annotations"]:
            x0, y0, x1, y1 = obj["bbox"]
            entry = {"image_id": n, "category_id": obj["category_id"]}
            data["annotations"].append(entry | {"segmentation": [[x0, y0, x1, y0, x1, y1]]})
    path = tmp_path_factory.mktemp("coco") / "set.json"
    path.write_text(json.dumps(data))
    return path


@pytest.fixture(scope="module")
def runs(shapes, coco, tmp_path_factory):
    """MoCo's C4 model with its extra norm: with masks from YAML, and from a LazyConfig."""
    folder, images = tmp_path_factory.mktemp("runs"), str(shapes / "JPEGImages")
    data = ("DATASETS.TRAIN", [str(coco)], "DATASETS.TEST", [str(coco)], "DATASETS.HOLDOUT", 0.3)
    options = ("DATASETS.COCO.IMAGE_ROOT", images, "MODEL.ROI_HEADS.NUM_CLASSES", 3)
    options += ("MODEL.ROI_MASK_HEAD.CONV_DIM", 4, "TEST.PRECISE_BN.NUM_ITER", 2)
    config = ("--config-file", "coco_R_50_C4_2x.yaml", *NARROW, *data, *options)
    base = str(ROOT / "configs/pascal_voc_R_50_C4_24k.py")
    text = LAZY.format(base=base, data=str(coco), images=images, output=str(folder / "lazy"))
    (folder / "lazy.py").write_text(text)
    started = [
        Command("train", *config, "OUTPUT_DIR", folder / "yaml"),
        Command("train", "--config-file", folder / "lazy.py"),
    ]
    for command in started:
        assert "also trained on" not in command.finish().output
    # Two steps leave the extra norm and the mask head near their start, where any folding passes.
    state, generator = saved(folder / "yaml"), torch.Generator().manual_seed(0)
    for key, tensor in state["model"].items():
        if (
            key.startswith(("roi_heads.res5.norm.", "roi_heads.mask_head."))
            and "running" not in key
        ):
            tensor.copy_(torch.randn(tensor.shape, generator=generator))
    torch.save(state, folder / "yaml/model_best.pth")
    return folder


def test_check_data_on_a_coco_file(shapes, coco):
    command = Command("check-data", "--coco-json", coco, "--image-root", shapes / "JPEGImages")
    assert "10 images" in command.finish().output
    assert "masks, 3 classes" in command.output
    assert "image is missing" in Command("check-data", "--coco-json", coco).finish(1).last_line


def test_both_kinds_of_config_hold_out_the_same_images(runs):
    yaml, lazy = (
        {found["image_id"] for found in json.loads(path.read_text())}
        for kind in ("yaml", "lazy")
        for path in (runs / kind).rglob("coco_instances_results.json")
    )
    names = {n: hashlib.sha256(b"trainval_%04d" % n).digest() for n in range(10)}
    assert yaml == lazy == {n for n, digest in names.items() if digest[0] < 0.3 * 256} != set()
    for kind in ("yaml", "lazy"):
        assert f"Streaming {10 - len(yaml)} images" in (runs / kind / "log.txt").read_text()
    assert "bbox/AP" in metrics(runs / "lazy")
    assert "segm/AP" in metrics(runs / "yaml")


def test_the_export_gives_the_predictions_without_our_package(runs, shapes, tmp_path):
    image, predictions = shapes / "JPEGImages/test_0000.jpg", []
    for kind, checkpoint in (("yaml", "model_best.pth"), ("lazy", "model_final.pth")):
        export = Command("export", runs / kind, "--output", tmp_path / kind)
        predict = Command("predict", runs / kind, image, "--output", tmp_path / f"{kind} drawn")
        assert checkpoint in predict.finish().last_line
        assert "test images" in export.finish().output
        assert json.loads((tmp_path / kind / "classes.json").read_text()) == NAMES
        assert list(saved(tmp_path / kind, "model.pth")) == ["model"]
        [entry] = json.loads((tmp_path / f"{kind} drawn/predictions.json").read_text())
        predictions.append(entry["detections"])
    files = [image, tmp_path / "yaml/config.yaml", tmp_path / "lazy/config.yaml"]
    stock = subprocess.run([sys.executable, "-c", STOCK, *files], capture_output=True, text=True)
    assert stock.returncode == 0, stock.stderr
    for ours, line in zip(predictions, stock.stdout.splitlines(), strict=True):
        scores, boxes, masks = json.loads(line)
        assert len(ours) > 3
        assert all(found["class"] == NAMES[found["class_id"]] for found in ours)
        assert [found["score"] for found in ours] == pytest.approx(scores, abs=1e-4)
        assert np.allclose([found["box"] for found in ours], boxes, atol=0.05)
        areas = [rle.area(found["mask"]) for found in ours if "mask" in found]
        assert areas == pytest.approx(masks, abs=1)
    assert any(rle.area(found["mask"]) for found in predictions[0])


def test_predict_on_folders_and_its_refusals(runs, shapes, tmp_path):
    for name in ("in/a/1.jpg", "in/b/1.jpg", "in/cut.jpg"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(shapes / "JPEGImages/test_0000.jpg", tmp_path / name)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:1500])

    def predict(run, output):
        flags = ("--output", tmp_path / output, "--threshold", 0)
        return Command("predict", run, tmp_path / "in", *flags).finish(1).last_line

    assert "cut.jpg: it cannot be decoded" in predict(runs / "yaml", "out")
    entries = json.loads((tmp_path / "out/predictions.json").read_text())
    assert len({entry["drawing"] for entry in entries}) == 2
    for entry in entries:
        paths = (entry["file_name"], tmp_path / "out" / entry["drawing"])
        plain, drawn = (np.asarray(Image.open(path), float) for path in paths)
        assert abs(plain - drawn).mean() > 5
    assert "overwrite" in predict(runs / "yaml", "in")
    assert "overwrite" in predict(runs, "in/a")
    assert "no config.yaml" in predict(tmp_path, "out")
    assert (
        "did not write"
        in Command("export", runs / "yaml", "--output", runs / "yaml").finish(1).last_line
    )


def test_a_hundred_damaged_images_cost_no_other_result(runs, shapes, tmp_path):
    (tmp_path / "in").mkdir()
    whole = (shapes / "JPEGImages/test_0000.jpg").read_bytes()
    for number in range(101):
        (tmp_path / f"in/{number:03d}.jpg").write_bytes(whole if number == 100 else whole[:1500])
    Command("predict", runs / "yaml", tmp_path / "in", "--output", tmp_path / "out").finish(1)
    [entry] = json.loads((tmp_path / "out/predictions.json").read_text())
    assert entry["drawing"] == "100.jpg"


def test_commands_replace_only_what_they_wrote(runs, shapes, tmp_path):
    image = shapes / "JPEGImages/test_0000.jpg"
    for words, name in (
        (("predict", runs / "lazy", image), image.name),
        (("export", runs / "lazy"), "model.pth"),
    ):
        output = tmp_path / words[0]
        for _ in range(2):
            Command(*words, "--output", output).finish()
        (output / name).write_text("mine")
        assert f"has {name}, which" in Command(*words, "--output", output).finish(1).last_line
        assert (output / name).read_text() == "mine"


def test_an_image_over_the_limit_is_refused_by_name(runs, tmp_path):
    Image.new("1", (9000, 8000)).save(tmp_path / "large.png")
    command = Command("predict", runs / "yaml", tmp_path / "large.png", "--output", tmp_path / "o")
    assert re.search("large.png: .* limit of 50 megapixels", command.finish(1).last_line)


def test_a_lazy_run_needs_no_data_to_predict_and_export(runs, shapes, coco, tmp_path):
    run, image = (
        shutil.copytree(runs / "lazy", tmp_path / "run"),
        shapes / "JPEGImages/test_0000.jpg",
    )
    text = (run / "config.yaml").read_text()
    assert str(coco) in text
    (run / "config.yaml").write_text(text.replace(str(coco), str(tmp_path / "gone.json")))
    Command("predict", run, image, "--output", tmp_path / "drawn").finish()
    assert "synthetic" in Command("export", run, "--output", tmp_path / "out").finish().output
    assert json.loads((tmp_path / "out/classes.json").read_text()) == NAMES


def test_check_data_takes_a_lazy_config(runs):
    assert (
        "(held out): " in Command("check-data", "--config-file", runs / "lazy.py").finish().output
    )


def test_an_export_that_would_differ_is_refused(runs, tmp_path):
    state = saved(runs / "yaml")
    state["model"]["roi_heads.res5.norm.running_var"].fill_(-1)
    torch.save(state, tmp_path / "nan.pth")
    flags = ("--checkpoint", tmp_path / "nan.pth", "--output", tmp_path / "out")
    assert "nothing was written" in Command("export", runs / "yaml", *flags).finish(1).last_line
    assert not (tmp_path / "out").exists()


def test_class_names_are_drawn():
    found = Instances((200, 300), scores=torch.ones(1), pred_classes=torch.zeros(1).long())
    found.pred_boxes = Boxes(torch.tensor([[10, 10, 150, 150]]))
    image = np.zeros((200, 300, 3), np.uint8)
    drawn = [Painter([name], []).draw(image, {"instances": found}, 0.5) for name in NAMES[:2]]
    assert (drawn[0] != drawn[1]).any()
