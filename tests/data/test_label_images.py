"""Training and scoring read the same class ids, and wrong ones are found before the first step."""

import uuid

import numpy as np
import pytest
import torch
from detectors import FPN_OPTIONS, data_problems, tiny_config
from detectron2.data import DatasetCatalog, MetadataCatalog
from PIL import Image

from d2_syncbn import build_evaluator
from d2_syncbn.data.mappers import build_train_mapper

IDS = np.uint8([[0, 1, 2, 255]]).repeat(16, 1).repeat(64, 0)


def with_palette(ids, colours):
    image = Image.fromarray(ids).convert("P")
    image.putpalette(colours + [224, 224, 192] * (256 - len(colours) // 3))
    return image


def semantic_config(folder, labels):
    Image.new("RGB", (64, 64)).save(folder / "image.png")
    labels.save(folder / "labels.png")
    record = {"file_name": f"{folder}/image.png", "sem_seg_file_name": f"{folder}/labels.png"}
    name = uuid.uuid4().hex
    DatasetCatalog.register(name, lambda: [record])
    metadata = {"stuff_classes": list("abc"), "ignore_label": 255, "evaluator_type": "sem_seg"}
    MetadataCatalog.get(name).set(**metadata)
    options = ["MODEL.META_ARCHITECTURE", "SemanticSegmentor", "MODEL.SEM_SEG_HEAD.NUM_CLASSES", 3]
    options += ["DATASETS.TRAIN", (name,), "DATASETS.TEST", (name,)]
    options += ["INPUT.MIN_SIZE_TRAIN", (128,), "INPUT.RANDOM_FLIP", "none"]
    return tiny_config("", folder, *FPN_OPTIONS, *options), record


@pytest.mark.parametrize(
    "labels",
    [
        Image.fromarray(IDS),
        with_palette(IDS, [0, 0, 0, 128, 0, 0, 0, 128, 0]),
        Image.fromarray(IDS).convert("RGB"),
        Image.fromarray(IDS).convert("RGBA"),
        Image.fromarray(IDS.astype(np.uint16)),
    ],
    ids=lambda image: image.mode,
)
def test_every_form_gives_the_ids(tmp_path, labels):
    cfg, record = semantic_config(tmp_path, labels)
    assert not data_problems(cfg)
    assert build_train_mapper(cfg)(record)["sem_seg"][::2, ::2].tolist() == IDS.tolist()
    evaluator = build_evaluator(cfg.DATASETS.TEST[0])
    evaluator.process([record], [{"sem_seg": torch.eye(3)[IDS.astype(int) % 3].permute(2, 0, 1)}])
    assert evaluator.evaluate()["sem_seg"]["mIoU"] == 100


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        (Image.fromarray(np.uint8(IDS > 1) * 255), "only one class is left"),
        (with_palette(IDS, [0, 0, 0, 128, 0, 0]).convert("RGB"), "holds colours"),
        (Image.fromarray(IDS + np.uint8(IDS == 2)), "holds the values 3"),
        (with_palette(IDS % 3, [2, 2, 2, 0, 0, 0, 1, 1, 1]), "could both be the class ids"),
    ],
)
def test_wrong_labels_are_refused_for_both_uses(tmp_path, labels, cause):
    cfg, _ = semantic_config(tmp_path, labels)
    for unused in ("DATASETS.TRAIN", "DATASETS.TEST"):
        one_use = cfg.clone()
        one_use.merge_from_list([unused, ()])
        assert cause in data_problems(one_use)
