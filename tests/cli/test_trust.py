"""Opening a file runs none of its code, and ordinary work needs no flag."""

import collections
import os
import pickle
import random
import shutil
from importlib.resources import files

import numpy as np
import pytest
import torch
from commands import Command, train_command
from detectors import load_config, saved, tiny_options
from detectron2.config import LazyConfig
from omegaconf import ListConfig
from ranks import error_of

from d2_syncbn.engine.saving.packing import pack, unpack
from d2_syncbn.recipe.files import load_recipe
from d2_syncbn.trust.pickles import load_pickle, load_torch

ZOO = files("detectron2") / "model_zoo/configs"


class Payload:
    """Unpickling it makes a folder."""

    def __init__(self, marker):
        self.marker = str(marker)

    def __reduce__(self):
        return os.mkdir, (self.marker,)


@pytest.fixture(scope="module")
def finished(shapes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    train_command(shapes, folder, "SOLVER.CHECKPOINT_PERIOD", 1, ranks=1).finish()
    return folder


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def in_yaml(run, marker):
    with (run / "config.yaml").open("a") as file:
        file.write(f"EXTRA: !!python/object/apply:posix.mkdir [{marker}]\n")
    (run / "run.json").unlink()


def in_pickled_config(run, marker):
    (run / "config.yaml.pkl").write_bytes(pickle.dumps(Payload(marker)))


def in_target(run, marker):
    model = f"model: {{_target_: posix.mkdir, path: {marker}}}\n"
    (run / "config.yaml").write_text(model + "train: {device: cpu}\n")


def in_checkpoint(run, marker):
    torch.save(saved(run) | {"note": Payload(marker)}, run / "model_final.pth")


def in_hooks_state(run, marker):
    checkpoint = saved(run)
    checkpoint["trainer"]["hooks"]["Mine"] = pack(Payload(marker))
    torch.save(checkpoint, run / "model_final.pth")


def words_of(command, run, shapes):
    config = ("--config-file", run / "config.yaml")
    last = ("--checkpoint", run / "model_final.pth")
    return {
        "predict": ("predict", run, shapes / "JPEGImages", "--output", run / "drawn"),
        "export": ("export", run, "--output", run / "model"),
        "recalibrate": ("recalibrate", *last, "--output", run / "new.pth", *config),
        "eval-only": ("train", "--eval-only", "--resume", *config, "OUTPUT_DIR", run),
        "resume": ("train", "--resume", *config, "OUTPUT_DIR", run),
        "compare": ("compare", run, run),
    }[command]


@pytest.mark.parametrize(
    "plant, commands",
    [
        (in_yaml, "predict resume compare"),
        (in_pickled_config, "export recalibrate"),
        (in_target, "predict eval-only"),
        (in_checkpoint, "predict export recalibrate eval-only resume compare"),
        (in_hooks_state, "resume"),
    ],
)
def test_a_payload_is_named_and_not_run(shapes, run, tmp_path, plant, commands):
    plant(run, marker := tmp_path / "marker")
    for command in commands.split():
        line = Command(*words_of(command, run, shapes)).finish(1).last_line
        assert "wants to call posix.mkdir" in line
        assert "--trust" in line
        assert not marker.exists()


def test_trust_runs_it(shapes, run, tmp_path):
    in_hooks_state(run, tmp_path / "marker")
    Command("train", "--trust", *words_of("resume", run, shapes)[1:]).finish()
    assert (tmp_path / "marker").exists()


def test_a_file_that_is_only_looked_at_is_not_run(shapes, run, tmp_path):
    torch.save({"trainer": Payload(tmp_path / "marker")}, run / "model_other.pth")
    (run / "last_checkpoint").unlink()
    assert "model_final.pth" in Command(*words_of("resume", run, shapes)).finish().output
    assert not (tmp_path / "marker").exists()


@pytest.mark.parametrize("key", ["MODEL.WEIGHTS", "DATASETS.PROPOSAL_FILES_TRAIN"])
def test_pickles_that_a_config_names(shapes, tmp_path, key):
    (tmp_path / "a.pkl").write_bytes(pickle.dumps({"model": Payload(tmp_path / "marker")}))
    path = str(tmp_path / "a.pkl")
    value = path if key == "MODEL.WEIGHTS" else (path,)
    cfg = load_config("demo_R_50_C4_narrow.yaml", [*tiny_options(shapes, tmp_path), key, value])
    (tmp_path / "a.yaml").write_text(cfg.dump())
    line = Command("train", "--config-file", tmp_path / "a.yaml").finish(1).last_line
    assert "wants to call posix.mkdir" in line
    assert not (tmp_path / "marker").exists()


@pytest.mark.parametrize(
    "model",
    [
        "{_target_: torch.load}",
        "{_target_: detectron2.utils.registry.locate}",
        "{_target_: detectron2.config.LazyConfig.load}",
        "{_target_: detectron2.utils.env.os.system}",
        "{_target_: '${train.name}'}",
        "{_target_: {_target_: torch.nn.ReLU}}",
        "{a: '${oc.create:{_target_: os.system}}'}",
        "{_target_: !!python/name:os.system ''}",
        "{a: !!python/object/apply:eval ['__import__(1)']}",
        "{a: !!python/object/apply:eval ['[().__class__ for x in [1]]']}",
        "{a: !!python/object/new:type []}",
    ],
)
def test_other_ways_to_name_code(tmp_path, model):
    (tmp_path / "a.yaml").write_text(f"model: {model}\ntrain: {{device: cpu, name: os.system}}\n")
    assert error_of(load_config, str(tmp_path / "a.yaml")).startswith("Untrusted")


def test_retinanets_anchor_sizes_and_the_zoos_lazy_configs_need_no_flag(tmp_path):
    cfg = load_config(str(ZOO / "COCO-Detection/retinanet_R_50_FPN_1x.yaml"))
    assert cfg.MODEL.ANCHOR_GENERATOR.SIZES[1] == pytest.approx([64, 80.635, 101.594], abs=1e-3)
    for name in (
        "COCO-Detection/retinanet_R_50_FPN_1x",
        "COCO-Keypoints/keypoint_rcnn_R_50_FPN_1x",
    ):
        lazy = load_config(str(ZOO / f"{name}.py"))
        LazyConfig.save(lazy, str(tmp_path / "a.yaml"))
        assert load_config(str(tmp_path / "a.yaml")).model.keys() == lazy.model.keys()


def test_plain_data_arrays_and_generators_need_no_flag(tmp_path):
    generators = [np.random.default_rng(1), np.random.RandomState(1), random.Random(1)]
    state = {
        "array": np.arange(3.0),
        "others": [np.float32(2), {1}, collections.deque([1], 2), ListConfig([0.9])],
        "counts": collections.defaultdict(int, a=1),
    }
    loaded = unpack(pack([state, generators, torch.Generator().manual_seed(5)]), "", trust=False)
    assert repr(loaded[0]) == repr(state)
    assert loaded[2].initial_seed() == 5
    assert [g.random() for g in loaded[1]] == [g.random() for g in generators]
    for protocol in (2, 5):
        zoo = {"blobs": {"w": np.ones(2), "t": torch.ones(1)}}
        (tmp_path / "a.pkl").write_bytes(pickle.dumps(zoo, protocol))
        assert repr(load_pickle(tmp_path / "a.pkl", trust=False)) == repr(zoo)


def test_a_torchscript_archive_is_code(tmp_path):
    torch.jit.script(torch.nn.ReLU()).save(str(tmp_path / "a.pth"))
    assert "TorchScript" in error_of(load_torch, tmp_path / "a.pth", trust=False)


def test_only_the_users_own_dump_may_read_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "author"))
    monkeypatch.setenv("TOKEN", "secret")
    url = "https://example.invalid/${oc.env:TOKEN}.pth"
    dump = str(tmp_path / "config.yaml")
    load_recipe("pascal_voc_R_50_C4_24k.py").changed(weights=url).save(dump)
    assert "secret" not in (tmp_path / "config.yaml").read_text()
    assert "secret" in load_recipe(dump).settings.weights
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "reader"))
    assert "--trust" in error_of(load_recipe, dump)
    assert "secret" in load_recipe(dump, trust=True).settings.weights
