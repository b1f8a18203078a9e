"""The semantic and panoptic evaluators, on cases small enough to score by hand."""

import json

import numpy as np
import pytest
import torch
from detectron2.data import DatasetCatalog, MetadataCatalog
from PIL import Image
from ranks import error_of, run_ranks

from d2_syncbn import PaddedSampler, build_evaluator

# Each image is one row of pixels: its semantic labels and the prediction; 255 is ignored.
SEMANTIC = [([0, 0, 1, 255], [0, 1, 1, 0]), ([1, 1, 1, 1], [1, 1, 2, 2]), ([0] * 4, [0] * 4)]
# Segment ids. In the truth 0 is void, 1 and 2 are dogs, 3 is a crowd of dogs and 4 is sky.
PANOPTIC = [
    ([1, 1, 1, 1, 0, 4, 4, 4], [1, 1, 1, 4, 1, 4, 4, 4]),  # two matches, each of IoU 3/4
    ([1, 1, 2, 2, 3, 3, 3, 0], [1, 1, 1, 1, 2, 2, 2, 2]),  # two missed, one false, one excused
    ([4] * 8, [4] * 8),  # a match of IoU 1
]


def write_set(folder):
    entries = []
    for n, ((labels, _), (ids, _)) in enumerate(zip(SEMANTIC, PANOPTIC)):
        Image.fromarray(np.uint8([labels])).save(folder / f"semantic{n}.png")
        Image.fromarray(np.uint8([[[i, 0, 0] for i in ids]])).save(folder / f"{n}.png")
        segments = [
            {"id": i, "category_id": 90 if i == 4 else 18, "iscrowd": int(i == 3)}
            for i in sorted(set(ids) - {0})
        ]
        entries.append({"image_id": n, "file_name": f"{n}.png", "segments_info": segments})
    categories = [{"id": 18, "isthing": 1}, {"id": 90, "isthing": 0}]
    (folder / "truth.json").write_text(
        json.dumps({"annotations": entries, "categories": categories})
    )


def _evaluate(rank, folder):
    records = [
        {"image_id": n, "file_name": f"{n}.jpg", "sem_seg_file_name": f"{folder}/semantic{n}.png"}
        for n in range(3)
    ]
    DatasetCatalog.register("panoptic", lambda: records)
    MetadataCatalog.get("panoptic").set(
        evaluator_type="coco_panoptic_seg",
        stuff_classes=["things", "sky", "sea"],
        ignore_label=255,
        panoptic_json=str(folder / "truth.json"),
        panoptic_root=str(folder),
        thing_dataset_id_to_contiguous_id={18: 0},
        stuff_dataset_id_to_contiguous_id={90: 1},
    )
    evaluator = build_evaluator("panoptic")

    def run(numbers):
        evaluator.reset()
        for n in numbers:
            ids = PANOPTIC[n][1]
            segments = [{"id": i, "isthing": i < 4, "category_id": int(i == 4)} for i in set(ids)]
            scores = torch.eye(3)[SEMANTIC[n][1]].T[:, None]
            output = {"sem_seg": scores, "panoptic_seg": (torch.tensor([ids]), segments)}
            evaluator.process([records[n]], [output])
        return evaluator.evaluate()

    return run(PaddedSampler(range(3))), error_of(run, [0, 1])


@pytest.mark.parametrize("world", [1, 2])
def test_each_image_counts_once(tmp_path, world):
    write_set(tmp_path)
    results, errors = zip(*run_ranks(world, _evaluate, tmp_path))
    semantic, panoptic = results[0]["sem_seg"], results[0]["panoptic_seg"]
    expected = {"IoU-things": 5 / 6, "IoU-sky": 3 / 6, "mIoU": 2 / 3, "pACC": 8 / 11}
    expected |= {"mACC": (5 / 6 + 3 / 5) / 2, "fwIoU": (5 + 5 / 2) / 11}
    assert {key: semantic[key] / 100 for key in expected} == pytest.approx(expected)
    assert np.isnan(semantic["IoU-sea"])
    expected = {"SQ_th": 3 / 4, "RQ_th": 1 / 2.5, "PQ_st": 7 / 8, "PQ": (0.3 + 7 / 8) / 2}
    assert {key: panoptic[key] / 100 for key in expected} == pytest.approx(expected)
    assert all("missing ids: 2" in error for error in errors)


def test_only_the_last_crowd_of_a_class_excuses_a_detection_as_in_panopticapi(tmp_path):
    """Both detections lie on a crowd. panopticapi gives one match and one false positive."""
    write_set(tmp_path)
    Image.fromarray(np.uint8([[[i, 0, 0] for i in (1, 1, 2, 2, 3, 3)]])).save(tmp_path / "0.png")
    truth = json.loads((tmp_path / "truth.json").read_text())
    segments = [{"id": i, "category_id": 18, "iscrowd": int(i > 1)} for i in (1, 2, 3)]
    truth["annotations"][0]["segments_info"] = segments
    (tmp_path / "truth.json").write_text(json.dumps(truth))
    DatasetCatalog.register(name := str(tmp_path), lambda: [{"image_id": 0}])
    MetadataCatalog.get(name).set(
        evaluator_type="coco_panoptic_seg",
        panoptic_json=str(tmp_path / "truth.json"),
        panoptic_root=str(tmp_path),
        thing_dataset_id_to_contiguous_id={18: 0},
        stuff_dataset_id_to_contiguous_id={},
    )
    evaluator, found = build_evaluator(name), [{"id": i, "category_id": 18} for i in (1, 2, 3)]
    output = {"panoptic_seg": (torch.tensor([[1, 1, 2, 2, 3, 3]]), found)}
    evaluator.process([{"image_id": 0}], [output])
    assert evaluator.evaluate()["panoptic_seg"]["PQ"] == pytest.approx(100 / 1.5)
    evaluator.reset()
    on_the_last = {"panoptic_seg": (torch.tensor([[1, 1, 0, 0, 3, 3]]), found[::2])}
    evaluator.process([{"image_id": 0}], [on_the_last])
    assert evaluator.evaluate()["panoptic_seg"]["PQ"] == 100


def _scored_with_text_id(folder, ids):
    """As in Cityscapes. The file also gives an area that its image does not have."""
    write_set(folder)
    segments = [{"id": 4, "category_id": 90, "area": 1000}]
    entry = {"image_id": "bonn", "file_name": "2.png", "segments_info": segments}
    truth = {"annotations": [entry], "categories": [{"id": 90, "isthing": 0}]}
    (folder / "truth.json").write_text(json.dumps(truth))
    DatasetCatalog.register(folder.name, lambda: [{"image_id": "bonn"}])
    MetadataCatalog.get(folder.name).set(
        evaluator_type="cityscapes_panoptic_seg",
        panoptic_json=str(folder / "truth.json"),
        panoptic_root=str(folder),
        thing_dataset_id_to_contiguous_id={},
        stuff_dataset_id_to_contiguous_id={90: 0},
        label_divisor=1000,
    )
    evaluator = build_evaluator(folder.name)
    evaluator.process([{"image_id": "bonn"}], [{"panoptic_seg": (torch.tensor([ids]), None)}])
    return evaluator.evaluate()["panoptic_seg"]


def test_a_segments_area_is_that_of_its_pixels(tmp_path):
    scores = _scored_with_text_id(tmp_path, [0] * 6 + [-1] * 2)
    assert scores["PQ_st"] == pytest.approx(75)
    assert np.isnan(scores["PQ_th"])


def test_panoptic_labels_of_another_size_are_refused(tmp_path):
    with pytest.raises(ValueError, match=r"do not fit .* or their images"):
        _scored_with_text_id(tmp_path, [0] * 5)
