import json
import math

import numpy as np
import pytest
import torch
from detectors import register, tiny_config
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.datasets import register_coco_instances
from detectron2.evaluation import COCOEvaluator, DatasetEvaluator, inference_on_dataset
from detectron2.evaluation.pascal_voc_evaluation import voc_eval
from detectron2.structures import Boxes, Instances
from ranks import error_of, run_ranks
from reference import identical

from d2_syncbn import PaddedSampler, VOCEvaluator, build_evaluator, build_test_loader
from d2_syncbn.evaluation.inference import run_evaluation


def detections(name, ties):
    """Noisy copies of the true boxes, on a grid that survives detectron2's rounding."""
    rng, dicts = np.random.default_rng(0), DatasetCatalog.get(name)
    classes, results = len(MetadataCatalog.get(name).thing_classes), []
    for record in dicts:
        objects = record["annotations"] * 3
        boxes = np.array([obj["bbox"] for obj in objects]).reshape(-1, 4)
        labels = [
            o["category_id"] if rng.random() < 0.9 else rng.integers(classes) for o in objects
        ]
        found = Instances((record["height"], record["width"]))
        found.pred_boxes = Boxes(torch.tensor(boxes + rng.integers(-12, 13, boxes.shape) / 2))
        found.pred_classes = torch.tensor(labels, dtype=torch.int64)
        found.scores = torch.tensor(
            rng.integers(1, 4, len(boxes)) / 4 if ties else rng.random(len(boxes))
        )
        results.append(({"image_id": record["image_id"]}, {"instances": found}))
    return results


def evaluate(evaluator, results):
    evaluator.reset()
    for sample, output in results:
        evaluator.process([sample], [output])
    return evaluator.evaluate()


@pytest.mark.parametrize("year", [2007, 2012])
@pytest.mark.parametrize("folder", ["voc-sample/VOC2007", "bccd", None])
def test_each_class_equals_detectron2s(folder, year, request, tmp_path):
    root = (
        request.getfixturevalue("real_data") / folder
        if folder
        else request.getfixturevalue("shapes")
    )
    split = "val" if folder == "bccd" else "trainval"  # val has one of the single-point boxes
    name, files = register(root, split, year), tmp_path / "ours"
    results = detections(name, ties=False)
    ours = evaluate(VOCEvaluator(name, output_dir=str(files)), results)["bbox"]
    labels = MetadataCatalog.get(name).thing_classes
    for label in labels:
        # detectron2's own metric, on the devkit files that we wrote.
        arguments = [f"{files}/comp4_det_{split}_{{}}.txt", f"{root}/Annotations/{{}}.xml"]
        arguments += [f"{root}/ImageSets/Main/{split}.txt", label]
        theirs = [100 * voc_eval(*arguments, t / 100, year == 2007)[2] for t in range(50, 100, 5)]
        actual = [ours[f"{key}-{label}"] for key in ("AP", "AP50", "AP75")]
        assert actual == pytest.approx([np.mean(theirs), theirs[0], theirs[5]], abs=1e-6)
    assert 5 < ours["AP"] == pytest.approx(np.mean([ours[f"AP-{label}"] for label in labels]))


def test_the_means_equal_detectron2s_evaluator(shapes):
    from detectron2.evaluation import PascalVOCDetectionEvaluator

    name = register(shapes, "trainval", 2007)
    results, scores = detections(name, ties=False), iter(np.random.default_rng(0).permutation(999))
    for _, output in results:  # no ties at the three decimals that it keeps
        found = output["instances"]
        found.scores = torch.tensor([next(scores) / 1000 for _ in range(len(found))])
    ours = evaluate(VOCEvaluator(name), results)["bbox"]
    theirs = evaluate(PascalVOCDetectionEvaluator(name), results)["bbox"]
    assert {key: ours[key] for key in theirs} == pytest.approx(theirs, abs=1e-6)


def _sharded(rank, root):
    name = register(root, "test")
    results = detections(name, ties=True)
    mine = [results[n] for n in PaddedSampler([3, 0, 4, 2, 1])]
    withheld = [pair for pair in mine if pair[0]["image_id"] != "test_0002"]
    return evaluate(VOCEvaluator(name), mine), error_of(evaluate, VOCEvaluator(name), withheld)


def test_the_same_bits_on_any_rank_count_and_a_withheld_shard_is_an_error(shapes):
    name = register(shapes, "test")
    expected = evaluate(VOCEvaluator(name), detections(name, ties=True))
    for world in (1, 2, 3, 8):
        results, errors = zip(*run_ranks(world, _sharded, shapes))
        assert list(results) == [expected] + [None] * (world - 1)
        assert all("missing ids: 'test_0002'" in error for error in errors)


def test_ties_difficult_boxes_and_a_class_without_ground_truth(tmp_path, log):
    from PIL import Image

    box = "<bndbox><xmin>1</xmin><ymin>1</ymin><xmax>10</xmax><ymax>10</ymax></bndbox>"
    objects = {"a": "", "b": f"<object><name>x</name>{box}<difficult>1</difficult></object>"}
    objects["c"] = f"<object><name>x</name>{box}</object>"
    (tmp_path / "ImageSets/Main").mkdir(parents=True)
    for image_id, xml in objects.items():
        Image.new("L", (20, 20)).save(tmp_path / f"{image_id}.png")
        (tmp_path / f"{image_id}.xml").write_text(f"<annotation>{xml}</annotation>")
    found = Instances((20, 20), scores=torch.ones(1), pred_classes=torch.zeros(1).long())
    found.pred_boxes = Boxes(torch.tensor([[0, 0, 10, 10]]))
    results = [({"image_id": image_id}, {"instances": found}) for image_id in "abc"]
    for order, expected in (("abc", 50), ("bca", 100)):
        (tmp_path / f"ImageSets/Main/{order}.txt").write_text("\n".join(order))
        evaluator = VOCEvaluator(register(tmp_path, order, 2012, ["x", "y"]), iou_thresholds=[0.5])
        scores = evaluate(evaluator, results)["bbox"]
        assert scores["AP"] == scores["AP50"] == expected
        assert math.isnan(scores["AP-y"])
    assert "no ground truth" in log.text
    assert "means differ" in log.text
    found.pred_classes += 2
    assert "NUM_CLASSES" in error_of(evaluate, evaluator, results)


def _coco(rank, data, folder):
    register_coco_instances("coco", {}, str(folder / "coco.json"), str(data / "JPEGImages"))
    cfg = tiny_config(data, folder, "SOLVER.PARALLEL", "FSDP")
    outputs = {}
    for _, output in detections(register(data, "test"), ties=False):
        found = output["instances"]
        found.pred_masks = torch.zeros(len(found), *found.image_size, dtype=torch.bool)
        for mask, (x0, y0, x1, y1) in zip(
            found.pred_masks, found.pred_boxes.tensor.clamp(0).long()
        ):
            mask[y0:y1, x0:x1] = True
        outputs[len(outputs)] = output
    inputs = [batch[0] for batch in build_test_loader(cfg, "coco")]
    padded = [(sample, outputs[sample["image_id"]]) for sample in inputs]
    unmarked = [({"image_id": sample["image_id"]}, output) for sample, output in padded]
    everything = [({"image_id": n}, output) for n, output in outputs.items()]
    results = [evaluate(build_evaluator(cfg, "coco"), pairs) for pairs in (padded, unmarked)]
    results.append(evaluate(COCOEvaluator("coco", distributed=False), everything))
    return len(inputs), results, error_of(evaluate, build_evaluator(cfg, "coco"), padded[:1])


def test_coco_boxes_and_masks_count_once_behind_a_padded_loader(shapes, tmp_path):
    coco = {"info": {}, "images": [], "annotations": []}
    coco["categories"] = [{"id": n + 1, "name": str(n)} for n in range(3)]
    for n, record in enumerate(DatasetCatalog.get(register(shapes, "test"))):
        coco["images"].append({"id": n, **{k: record[k] for k in ("file_name", "height", "width")}})
        for obj in record["annotations"]:
            x0, y0, x1, y1 = obj["bbox"]
            entry = {"id": len(coco["annotations"]) + 1, "image_id": n, "iscrowd": 0, "area": 2000}
            entry |= {"category_id": obj["category_id"] + 1, "bbox": [x0, y0, x1 - x0, y1 - y0]}
            coco["annotations"].append(entry | {"segmentation": [[x0, y0, x1, y0, x1, y1, x0, y1]]})
    (tmp_path / "coco.json").write_text(json.dumps(coco))
    ranks = run_ranks(3, _coco, shapes, tmp_path)
    padded, unmarked, stock = ranks[0][1]
    assert repr(padded) == repr(unmarked)
    assert list(padded) == list(stock)
    for task, scores in stock.items():
        assert list(padded[task]) == list(scores)
        assert padded[task] == pytest.approx(scores, abs=1e-9, nan_ok=True)
    assert stock["segm"]["AP"] > 5
    assert all(forwards == 2 and "missing ids: 3, 4" in error for forwards, _, error in ranks)


def _padded_lengths(rank):
    records = [{"image_id": 0}, {"image_id": 1}]
    batches = list(build_test_loader(records, mapper=None, pad=True))
    return [(sample["image_id"], "is_padding" in sample) for [sample] in batches]


def test_a_rank_without_a_test_image_gets_padding():
    assert run_ranks(3, _padded_lengths) == [[(0, False)], [(1, False)], [(0, True)]]


def test_class_names_stay_text_in_file_names_and_tables(tmp_path, log):
    from PIL import Image

    names = ["a/b", "a_b", "x|y", "行" * 90, "行" * 91, "K", "k", "007"]
    box = "<bndbox><xmin>1</xmin><ymin>1</ymin><xmax>10</xmax><ymax>10</ymax></bndbox>"
    xml = "".join(f"<object><name>{name}</name>{box}</object>" for name in names)
    (tmp_path / "a.xml").write_bytes(f"<annotation>{xml}</annotation>".encode())
    Image.new("L", (20, 20)).save(tmp_path / "a.png")
    coco = {"images": [{"id": "a", "file_name": "a.png"}]}
    coco["categories"] = [{"id": n, "name": name} for n, name in enumerate(names)]
    coco["annotations"] = [
        {"image_id": "a", "category_id": n, "bbox": [0, 0, 10, 10]} for n in range(8)
    ]
    (tmp_path / "a.json").write_text(json.dumps(coco))
    found = Instances((20, 20), scores=torch.ones(8), pred_classes=torch.arange(8))
    found.pred_boxes = Boxes(torch.tensor([[0, 0, 10, 10]] * 8))
    for name in (str(tmp_path / "a.json"), register(tmp_path, "all", 2012, names)):
        log.clear()
        evaluator = build_evaluator(name, output_dir=str(tmp_path / "out"))
        scores = evaluate(evaluator, [({"image_id": "a"}, {"instances": found})])["bbox"]
        assert [scores[f"AP-{label}"] for label in names] == pytest.approx([100] * 8)
        [table] = [text for text in log.messages if "| class" in text]
        assert len({row.replace(r"\|", "").count("|") for row in table.splitlines()[1:]}) == 1
        assert "| 007 " in table
    assert len({path.name.lower() for path in tmp_path.glob("out/comp4_det_all_*.txt")}) == 8


def test_a_result_that_is_not_a_number_is_passed_on():
    class Noting(DatasetEvaluator):
        def evaluate(self):
            return {"note": "no labels"}

    assert run_evaluation(torch.nn.Identity(), [[{}]], Noting(), []) == {"note": "no labels"}


class Collect(DatasetEvaluator):
    def reset(self):
        self.calls = []

    def process(self, inputs, outputs):
        self.calls.append((inputs, outputs))

    def evaluate(self):
        return {"calls": {"count": len(self.calls)}}


@pytest.mark.parametrize("batch", [torch.ones(2, 3), {"image": 1}, [{"image": 1}], (1, 2), []])
@pytest.mark.parametrize("output", [{"logits": 1}, torch.ones(2), None, []])
def test_any_batch_and_output_reach_the_evaluator_as_in_detectron2(batch, output):
    ours, stock = Collect(), Collect()
    expected = inference_on_dataset(lambda _: output, [batch] * 2, stock)
    assert run_evaluation(lambda _: output, [batch] * 2, ours, []) == expected
    assert identical(ours.calls, stock.calls)
