"""What a new run settles or refuses before it trains, and where a resumed one goes on."""

import json
import math
import shutil

import pytest
import torch
from commands import Command, train_command
from detectors import FPN_OPTIONS, RETINANET_OPTIONS, QuietTrainer, load_config, tiny_config, train
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.detection_utils import annotations_to_instances_rotated, read_image
from detectron2.structures import BoxMode, Instances, RotatedBoxes
from ranks import error_of
from torch import nn

from d2_syncbn import (
    build_evaluator,
    build_precise_bn_hook,
    build_train_loader,
)
from d2_syncbn.recipe.files import load_recipe

ROTATED = [
    *FPN_OPTIONS,
    *("MODEL.PROPOSAL_GENERATOR.NAME", "RRPN", "MODEL.ROI_HEADS.NAME", "RROIHeads"),
    *("MODEL.ANCHOR_GENERATOR.NAME", "RotatedAnchorGenerator"),
    *(
        "MODEL.ROI_BOX_HEAD.POOLER_TYPE",
        "ROIAlignRotated",
        "MODEL.ROI_HEADS.SCORE_THRESH_TEST",
        0.0,
    ),
    *("MODEL.RPN.BBOX_REG_WEIGHTS", (1,) * 5, "MODEL.ROI_BOX_HEAD.BBOX_REG_WEIGHTS", (1,) * 5),
]
PROPOSALS = "MODEL.META_ARCHITECTURE", "ProposalNetwork"


@pytest.fixture
def rotated(shapes):
    objects = [{"bbox": [40, 30, 50, 10, 30], "bbox_mode": BoxMode.XYWHA_ABS, "category_id": 1}]
    records = []
    for number, path in enumerate(sorted(shapes.glob("JPEGImages/*"))[:4]):
        height, width, _ = read_image(str(path)).shape
        size = {"height": height, "width": width}
        records.append({"file_name": str(path), "image_id": number, "annotations": objects, **size})
    DatasetCatalog.register("rotated", lambda: records)
    MetadataCatalog.get("rotated").thing_classes = ["disc", "square", "triangle"]
    yield "rotated"
    DatasetCatalog.remove("rotated")


def _rotated_sample(record):
    image = torch.tensor(read_image(record["file_name"]).copy()).permute(2, 0, 1)
    instances = annotations_to_instances_rotated(record["annotations"], image.shape[1:])
    return {**record, "image": image, "instances": instances}


class RotatedTrainer(QuietTrainer):
    @classmethod
    def build_train_loader(cls, cfg):
        return build_train_loader(cfg, mapper=_rotated_sample)


@pytest.mark.parametrize("angle, ap", [(30, 100), (-30, 0)])
def test_rotated_boxes_are_scored_with_their_angle(rotated, angle, ap):
    evaluator = build_evaluator(rotated)
    evaluator.reset()
    found = Instances((1, 1), scores=torch.ones(1), pred_classes=torch.tensor([1]))
    found.pred_boxes = RotatedBoxes(torch.tensor([[40.0, 30, 50, 10, angle]]))
    evaluator.process(DatasetCatalog.get(rotated), [{"instances": found}] * 4)
    scores = evaluator.evaluate()["bbox"]
    assert [scores["AP"], scores["AP-square"]] == pytest.approx([ap, ap])


def test_a_rotated_model_is_scored_and_predicts(shapes, rotated, tmp_path):
    sets = "DATASETS.TRAIN", (rotated,), "DATASETS.TEST", (rotated,)
    trainer = train(tiny_config(shapes, tmp_path, *ROTATED, *sets), trainer_class=RotatedTrainer)
    assert 0 <= trainer._last_eval_results["bbox"]["AP"] < 100
    image = min(shapes.glob("JPEGImages/*"))
    Command("predict", tmp_path, image, "--output", tmp_path / "drawn", "--threshold", 0).finish()
    found = json.loads((tmp_path / "drawn/predictions.json").read_text())[0]["detections"][0]
    x, _, width, height, degrees = found["rotated_box"]
    angle = math.radians(degrees)
    across = abs(width * math.cos(angle)) + abs(height * math.sin(angle))
    assert found["box"][::2] == pytest.approx([x - across / 2, x + across / 2], abs=0.05)


@pytest.mark.parametrize("options, kind", [(ROTATED, "rotated boxes"), (PROPOSALS, "proposals")])
def test_an_output_that_cannot_be_scored_is_refused_at_once(shapes, tmp_path, options, kind):
    error = error_of(train, tiny_config(shapes, tmp_path, *options))
    assert f"The model gives {kind}" in error
    assert not (tmp_path / "steps.jsonl").exists()


@pytest.mark.parametrize(
    "options, remedy",
    [
        (["DATALOADER.REPEAT_THRESHOLD", 2.0], "SOURCE to repeat_factor"),
        (["DATALOADER.PADDED_SAMPLER.SOURCE", "repeat_factor"], "Set DATALOADER.REPEAT_THRESHOLD"),
        (
            ["DATALOADER.REPEAT_THRESHOLD", 2.0, "DATALOADER.SAMPLER_TRAIN", "TrainingSampler"],
            "to RepeatFactorTrainingSampler",
        ),
        (["MODEL.SYNC_BN.GROUP_SIZE", 1], "GROUP to Contiguous"),
    ],
)
def test_a_key_without_effect_stops_only_a_new_run(shapes, tmp_path, options, remedy):
    assert remedy in error_of(train, tiny_config(shapes, tmp_path, *options))
    train(tiny_config(shapes, tmp_path))
    assert train(tiny_config(shapes, tmp_path, *options, "SOLVER.MAX_ITER", 3), True).iter == 3


def test_the_hook_says_when_it_is_off(shapes, log):
    cfg = tiny_config(shapes, "", "TEST.PRECISE_BN.ENABLED", False)
    assert build_precise_bn_hook(cfg, nn.BatchNorm2d(1)) is None
    assert "TEST.PRECISE_BN.ENABLED is off" in log.text


def test_each_head_gets_the_training_sets_number_of_classes(shapes, tmp_path):
    keys = "MODEL.RETINANET.NUM_CLASSES", -1, "MODEL.ROI_HEADS.NUM_CLASSES", -1
    trainer = train(tiny_config(shapes, tmp_path, *RETINANET_OPTIONS, *keys))
    model = load_config(str(tmp_path / "config.yaml")).MODEL
    assert (
        trainer.model.num_classes == model.RETINANET.NUM_CLASSES == model.ROI_HEADS.NUM_CLASSES == 3
    )


def test_a_lazy_config_gets_it_too(rotated):
    options = ["model.roi_heads.num_classes=-1", "dataloader.train.dataset.names=rotated"]
    heads = load_recipe("pascal_voc_R_50_C4_24k.py", options).for_inference().cfg.model.roi_heads
    assert heads.num_classes == heads.box_predictor.num_classes == 3


def test_a_copied_run_resumes_in_its_copy_unless_the_command_names_a_folder(shapes, tmp_path):
    first = tmp_path / "first"
    train_command(shapes, first, ranks=1).finish()
    copy = shutil.copytree(first, tmp_path / "copy")
    resume = "train", "--config-file", copy / "config.yaml", "--resume", "SOLVER.MAX_ITER", 3

    def steps():
        return [len((run / "steps.jsonl").read_text().splitlines()) for run in (first, copy)]

    assert f"Resuming from {copy}" in Command(*resume).finish().output
    assert steps() == [2, 3]
    Command(*resume, "OUTPUT_DIR", first).finish()
    assert steps() == [3, 3]
