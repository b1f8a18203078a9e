"""A message points to the way out that works."""

import json
import shutil
import uuid

import pytest
import torch
from coco_sets import change, clean, write
from commands import Command, train_command
from detectors import QuietTrainer, data_problems, load_config, metrics, tiny_config, train
from detectron2.data.datasets import register_coco_instances
from ranks import error_of

from d2_syncbn.cli import main
from d2_syncbn.engine.saving.folder import differences


@pytest.fixture(scope="module")
def run(shapes, tmp_path_factory):
    """It was started with a module, and from weights that are gone."""
    root = tmp_path_factory.mktemp("advice")
    (root / "my_module.py").write_text("print('my module has run')")
    torch.save(
        {"model": QuietTrainer.build_model(tiny_config(shapes, "")).state_dict()}, root / "a.pth"
    )
    flags = ("--import", root / "my_module.py")
    options = ("MODEL.WEIGHTS", root / "a.pth")
    train_command(shapes, root / "run (1)", *options, flags=flags, ranks=1).finish()
    (root / "a.pth").unlink()
    return root / "run (1)"


def test_resuming_names_the_runs_modules_and_does_not_import_them(run):
    command = Command("train", "--resume", "--config-file", run / "config.yaml").finish(1)
    assert f"--import {run.parent}/my_module.py" in command.last_line
    assert "has run" not in command.output


def test_eval_only_suggests_resume(run):
    command = Command("train", "--eval-only", "--config-file", run / "config.yaml").finish(1)
    assert command.last_line.endswith("add --resume.")


def test_the_record_keeps_parentheses_and_an_older_one_still_matches(run):
    record = json.loads((run / "run.json").read_text())
    assert record["config"]["OUTPUT_DIR"] == repr(str(run))
    old = {"version": 2, "config": {"ROOT": "'data [1]'"}}
    assert not differences(old, {"config": {"ROOT": "'data (1)'"}}, "config")


def test_the_summary_gives_ap75_and_a_threshold(run):
    summary = (run / "log.txt").read_text().partition("Finished")[2]
    assert "bbox/AP75: last" in summary
    assert "predict --threshold" in summary


def test_recalibrate_takes_a_runs_folder_and_saves_its_scores(run, tmp_path):
    Command("recalibrate", run, "--output", tmp_path / "new.pth", "--evaluate").finish()
    saved = metrics(tmp_path / "new")
    assert saved["before/bbox/AP50"] == metrics(run)["bbox/AP50"]
    assert "after/bbox/AP50" in saved


def test_predict_says_what_an_export_is(run, shapes, tmp_path):
    Command("export", run, "--output", tmp_path).finish()
    command = Command("predict", tmp_path, shapes, "--output", tmp_path / "out").finish(1)
    assert "is an export" in command.last_line


def test_compare_knows_another_trainers_checkpoint(tmp_path, capsys):
    torch.save({"model": {}, "iteration": 3}, tmp_path / "model_final.pth")
    (tmp_path / "last_checkpoint").write_text("model_final.pth")
    assert main(["compare", str(tmp_path), str(tmp_path)]) == 1
    assert "is another trainer's" in capsys.readouterr().err


def test_sets_with_different_classes_get_one_number_to_set(shapes, tmp_path):
    names = [uuid.uuid4().hex for _ in range(2)]
    for count, name in enumerate(names, 1):
        data = change(clean(), "annotations", category_id=lambda entry: 1)
        del data["categories"][count:]
        register_coco_instances(name, {}, write(tmp_path / name, data), str(tmp_path / name))
    cfg = tiny_config(shapes, "", "DATASETS.TRAIN", names[:1], "DATASETS.TEST", names[1:])
    assert data_problems(cfg).count("Set it to") == 1


@pytest.mark.parametrize("text", ["MODEL:\n\xa0\xa0DEVICE: cpu", "SEED: 1\nVERSION:\xa02"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_no_break_space_is_named_with_its_line(tmp_path, text, encoding):
    (tmp_path / "a.yaml").write_text(text, encoding)
    assert "InputError: Line 2 of" in error_of(load_config, str(tmp_path / "a.yaml"))


def test_a_size_beyond_the_memory_gets_advice(shapes, tmp_path):
    huge = ("MODEL.RESNETS.RES2_OUT_CHANNELS", 10**13)
    command = train_command(shapes, tmp_path, *huge, ranks=1).finish(1)
    assert "memory cannot hold" in command.last_line


def test_a_move_that_was_cut_short_is_finished_and_not_resumed(shapes, tmp_path):
    train(tiny_config(shapes, tmp_path, "DATASETS.TEST", (), "SOLVER.CHECKPOINT_PERIOD", 1))
    names = ["last_checkpoint", *(path.name for path in tmp_path.glob("*.pth")), "steps.jsonl"]
    (tmp_path / "earlier_run_1").mkdir()
    (tmp_path / ".moving").write_text(json.dumps(["earlier_run_1", *names]))
    shutil.move(tmp_path / "last_checkpoint", tmp_path / "earlier_run_1")
    trainer = train(tiny_config(shapes, tmp_path, "DATASETS.TEST", (), "SOLVER.MAX_ITER", 3), True)
    assert trainer.start_iter == 0
    assert {path.name for path in (tmp_path / "earlier_run_1").iterdir()} == set(names)


@pytest.mark.parametrize(("count", "key"), [(17, "NUM_KEYPOINTS to 3"), (3, "OKS_SIGMAS")])
def test_a_registered_sets_keypoints_are_checked(shapes, tmp_path, count, key):
    name = uuid.uuid4().hex
    register_coco_instances(name, {}, write(tmp_path, clean()), str(tmp_path))
    options = ["MODEL.KEYPOINT_ON", True, "MODEL.ROI_KEYPOINT_HEAD.NUM_KEYPOINTS", count]
    cfg = tiny_config(shapes, "", *options, "DATASETS.TRAIN", (), "DATASETS.TEST", (name,))
    assert key in data_problems(cfg)


def test_a_file_without_annotations_gives_a_submission(run, tmp_path):
    data = clean()
    del data["annotations"]
    names = torch.load(run / "model_final.pth")["trainer"]["d2_syncbn"]["class_names"]
    data["categories"] = [{"id": 7 + n, "name": name} for n, name in enumerate(names)]
    options = ["DATASETS.TEST", [write(tmp_path, data)], "OUTPUT_DIR", tmp_path / "out"]
    options += ["MODEL.WEIGHTS", run / "model_final.pth"]
    Command("train", "--eval-only", "--config-file", run / "config.yaml", *options).finish()
    [results] = tmp_path.glob("out/inference/*/coco_instances_results.json")
    found = {entry["category_id"] for entry in json.loads(results.read_text())}
    assert found
    assert found <= {7, 8, 9}
