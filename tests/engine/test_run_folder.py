"""A run owns its OUTPUT_DIR, and a resume notices what has changed."""

import json
import math
import os
import shutil
import signal
import time
from pathlib import Path

import pytest
from commands import train_command
from detectors import QuietTrainer, load_config, losses, saved, tiny_config, train
from detectron2.modeling import META_ARCH_REGISTRY, GeneralizedRCNN
from detectron2.solver.lr_scheduler import WarmupCosineLR
from ranks import error_of
from reference import identical
from torch.testing import assert_close

from d2_syncbn.engine.saving.search import newest_intact_checkpoint

NO_TEST = ("DATASETS.TEST", ())


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


@pytest.fixture(scope="module")
def finished(shapes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    options = ("SOLVER.MAX_ITER", 3, "SOLVER.CHECKPOINT_PERIOD", 1)
    return folder, train_command(shapes, folder, *options, ranks=1).finish().output


@pytest.fixture
def folder(finished, tmp_path):
    return Path(shutil.copytree(finished[0], tmp_path / "run"))


def test_a_new_run_sets_the_earlier_one_aside_and_can_start_from_it(shapes, folder):
    (folder / "notes.txt").write_text("mine")
    before, old = contents(folder), saved(folder)["model"]
    options = ("SOLVER.MAX_ITER", 1, "SOLVER.BASE_LR", 0.0, "MODEL.WEIGHTS")
    output = train_command(shapes, folder, *options, folder / "model_final.pth").finish().output
    assert f"now in {folder / 'earlier_run_1'}" in output
    del before[Path("notes.txt")], before[Path(".lock")]
    assert contents(folder / "earlier_run_1") == before
    assert (folder / "notes.txt").exists()
    assert [path.name for path in folder.glob("*.pth")] == ["model_final.pth"]
    rows = map(json.loads, (folder / "metrics.json").read_text().splitlines())
    assert [row["iteration"] for row in rows if "total_loss" in row] == [0]
    key = "backbone.stem.conv1.weight"
    assert identical(saved(folder)["model"][key], old[key])
    weights = load_config(str(folder / "config.yaml"), []).MODEL.WEIGHTS
    assert weights == str(folder / "earlier_run_1/model_final.pth")


def test_a_script_sets_an_earlier_run_aside_only_when_it_trains(shapes, folder):
    before, trainer = contents(folder), QuietTrainer(tiny_config(shapes, folder, *NO_TEST))
    trainer.resume_or_load(resume=False)
    assert contents(folder) == before
    trainer.checkpointer.save("model_initial")
    trainer.train()
    assert sorted(p.name for p in folder.glob("*.pth")) == ["model_final.pth", "model_initial.pth"]
    assert saved(folder / "earlier_run_1")["iteration"] == 2
    assert saved(folder)["iteration"] == 1


def test_an_evaluation_and_a_refused_run_replace_nothing(shapes, folder):
    before = contents(folder)
    endless = ("DATALOADER.SAMPLER_TRAIN", "TrainingSampler", "TEST.PRECISE_BN.NUM_ITER", -1)
    for words in (("SOLVER.MAX_ITER", 0), ("MODEL.WEIGHTS", folder / "config.yaml"), endless):
        train_command(shapes, folder, *words, ranks=1).finish(1)
    train_command(shapes, folder, "SOLVER.MAX_ITER", 1, flags=["--resume"], ranks=1).finish(1)
    assert contents(folder) == before
    train_command(shapes, folder, flags=["--resume", "--eval-only"], ranks=1).finish()
    assert {k: v for k, v in contents(folder).items() if k.parts[0] != "eval_1"} == before


@META_ARCH_REGISTRY.register()
class WaitingRCNN(GeneralizedRCNN):
    def forward(self, batch):
        print("waiting", flush=True)
        time.sleep(600)


def _import_this_module():
    """Unpickling this function registers WaitingRCNN in the launcher."""


def test_a_second_live_run_is_refused_and_a_killed_one_leaves_no_lock(shapes, tmp_path):
    options = ("MODEL.META_ARCHITECTURE", "WaitingRCNN", "DATALOADER.NUM_WORKERS", 1)
    first = train_command(shapes, tmp_path, *options, ranks=1, prepare=_import_this_module)
    first.wait_for("waiting")
    second = train_command(shapes, tmp_path, flags=["--resume"]).finish(1)
    assert "Another run is training" in second.last_line
    os.kill(first.pid, signal.SIGKILL)
    first.finish(-signal.SIGKILL)
    assert train(tiny_config(shapes, tmp_path, *NO_TEST), resume=True).iter == 2


def resumed(shapes, folder, *overrides):
    trainer = QuietTrainer(tiny_config(shapes, folder, *NO_TEST, "SOLVER.MAX_ITER", 30, *overrides))
    trainer.resume_or_load()
    return trainer


@pytest.mark.parametrize("bias_factor", [1.0, 2.0], ids=["same-groups", "regrouped"])
def test_changed_solver_options_are_listed_and_take_effect(shapes, folder, log, bias_factor):
    def momenta(trainer):
        state = trainer.optimizer.state
        return {n: state[p]["momentum_buffer"].clone() for n, p in trainer.model.named_parameters()}

    old = momenta(resumed(shapes, folder))
    changes = ("SOLVER.BASE_LR", 0.5, "SOLVER.MOMENTUM", 0.25, "SOLVER.WEIGHT_DECAY", 0.125)
    trainer = resumed(shapes, folder, *changes, "SOLVER.BIAS_LR_FACTOR", bias_factor)
    assert "SOLVER.BASE_LR: 0.02 -> 0.5" in log.text
    assert "SOLVER.MAX_ITER: 3 -> 30" in log.text
    assert "SOLVER.NESTEROV" not in log.text.partition("config differs")[2]
    assert identical(momenta(trainer), old)

    layer, rate = trainer.model.roi_heads.box_predictor.cls_score, 0.5 * (0.001 * 0.85 + 0.15)
    for name, factor in (("weight", 1), ("bias", bias_factor)):
        parameter, velocity = getattr(layer, name), old[f"roi_heads.box_predictor.cls_score.{name}"]
        expected = parameter - factor * rate * (0.25 * velocity + 1 + 0.125 * parameter)
        trainer.optimizer.zero_grad()
        parameter.grad = parameter.new_ones(parameter.shape)
        trainer.optimizer.step()
        assert_close(parameter, expected)
    trainer.scheduler.step()
    assert trainer.optimizer.param_groups[0]["lr"] == pytest.approx(0.5 * (0.001 * 0.8 + 0.2))


@pytest.mark.parametrize(
    "change, cause",
    [
        (("DATASETS.VOC.CLASS_NAMES", ("square", "disc", "triangle")), "Restore their order"),
        (("MODEL.RESNETS.WIDTH_PER_GROUP", 4), "a model of another shape"),
        (("MODEL.ROI_HEADS.NAME", "Res5ROIHeads"), "roi_heads.res5.norm"),
        (("SOLVER.MAX_ITER", 2), "has done 3 iterations"),
    ],
)
def test_a_resume_that_cannot_be_right_is_refused(shapes, folder, change, cause):
    (folder / "run.json").unlink()  # the checkpoint alone must tell
    (folder / "config.yaml").unlink()
    error = error_of(resumed, shapes, folder, *change)
    assert error.startswith("InputError: Cannot resume")
    assert cause in error


def test_a_schedule_that_saves_its_options_takes_the_new_ones(shapes, tmp_path):
    class Trainer(QuietTrainer):
        def build_model(self, cfg):  # DefaultTrainer allows an instance method
            return super().build_model(cfg)

        def build_lr_scheduler(self, cfg, optimizer):
            return WarmupCosineLR(optimizer, cfg.SOLVER.MAX_ITER, warmup_iters=0)

    for iterations in (2, 4):
        cfg = tiny_config(shapes, tmp_path, *NO_TEST, "SOLVER.MAX_ITER", iterations)
        rates = losses(train(cfg, True, Trainer), "lr")
    assert rates == pytest.approx([0.01 * (1 + math.cos(math.pi * n / 4)) for n in (2, 3)])


def test_a_damaged_file_is_skipped_under_any_prefix(folder):
    for path in folder.glob("model_*.pth"):
        path.rename(folder / path.name.replace("model", "own"))
    (folder / "own_final.pth").write_bytes(b"")
    (folder / "last_checkpoint").write_text("own_final.pth")
    assert newest_intact_checkpoint(folder, "own").name == "own_0000002.pth"


def test_a_run_that_is_cut_to_its_saved_iteration_gets_its_precise_statistics(shapes, folder):
    options = (*NO_TEST, "SOLVER.WARMUP_ITERS", 1, "SOLVER.CHECKPOINT_PERIOD", 2, "SOLVER.MAX_ITER")
    train(tiny_config(shapes, folder / "short", *options, 2))
    train(tiny_config(shapes, folder / "cut", *options, 3))
    (folder / "cut/last_checkpoint").write_text("model_0000001.pth")
    train(tiny_config(shapes, folder / "cut", *options, 2), resume=True)
    assert identical(saved(folder / "cut"), saved(folder / "short"))


def test_the_console_is_short_and_plain_and_the_log_has_the_rest(finished):
    folder, output = finished
    log, lines = (folder / "log.txt").read_text(), output.splitlines()
    assert next(n for n, line in enumerate(lines) if "Starting training" in line) < 12
    assert not any(noise in output + log for noise in ("\x1b", "\r", "meshgrid"))
    assert all(text in log and text not in output for text in ("BottleneckBlock(", "PIXEL_MEAN"))
    summary = output.partition("Finished 3 iterations.")[2]
    assert "bbox/AP50: last" in summary
    assert "differ between ranks: 0" in summary
    assert str(folder / "model_final.pth") in summary
    assert (folder / "training.png").stat().st_size
