"""No run overwrites or deletes what it cannot make again, or goes on from the wrong place."""

import resource
import shutil

import pytest
import torch
from commands import Command, train_command
from detectors import FailAt, MetricsTrainer, QuietTrainer, rows, saved, tiny_config, train_with
from detectron2.data import build_detection_train_loader
from detectron2.engine import HookBase
from ranks import error_of, run_ranks
from reference import identical

from d2_syncbn import build_train_loader

BARE = ("DATASETS.TEST", (), "TEST.PRECISE_BN.ENABLED", False, "SOLVER.WARMUP_ITERS", 0)
EACH = (*BARE, "SOLVER.CHECKPOINT_PERIOD", 1, "SOLVER.MAX_ITER")


def names(folder):
    return sorted(path.stem.removeprefix("model_") for path in folder.glob("*.pth"))


class NaNGradient(HookBase):
    def before_step(self):
        if self.trainer.iter == 1:
            next(self.trainer.model.parameters()).register_hook(lambda g: g * torch.nan)


def test_nan_weights_are_not_saved_and_the_good_checkpoint_stays(shapes, tmp_path):
    cfg = tiny_config(shapes, tmp_path, *EACH, 2, "SOLVER.MAX_CHECKPOINTS", 1)
    error = error_of(train_with, [NaNGradient()], cfg)
    assert error.startswith("Diverged: backbone.stem.conv1.weight")
    assert names(tmp_path) == ["0000000"]
    assert train_with([], cfg).start_iter == 1


def test_a_resume_skips_nan_weights_that_a_release_saved(shapes, tmp_path):
    cfg = tiny_config(shapes, tmp_path, *EACH, 2)
    train_with([], cfg)
    good = saved(tmp_path)
    for name in ("model_final.pth", "model_0000001.pth"):
        checkpoint = saved(tmp_path, name)
        checkpoint["model"]["backbone.stem.conv1.weight"][0] = torch.nan
        torch.save(checkpoint, tmp_path / name)
    assert train_with([], cfg).start_iter == 1
    assert identical(saved(tmp_path), good)


def _resume_on_a_full_disk(rank, data, output):
    trainer = QuietTrainer(tiny_config(data, output, *EACH, 3))
    trainer.resume_or_load()
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, resource.RLIM_INFINITY))
    error = error_of(trainer.train)
    resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    return error


def test_a_full_disk_leaves_the_config(shapes, tmp_path):
    train_with([], tiny_config(shapes, tmp_path, *EACH, 2))
    before = (tmp_path / "config.yaml").read_bytes()
    assert "config.yaml" in run_ranks(1, _resume_on_a_full_disk, shapes, tmp_path)[0]
    assert (tmp_path / "config.yaml").read_bytes() == before


@pytest.mark.parametrize("way", ["flag", "pointer", "another folder"])
def test_going_back_sets_the_abandoned_files_aside(shapes, tmp_path, way):
    run = tmp_path / "run"
    train_with([], tiny_config(shapes, run, *EACH, 4))
    old, start = saved(run), run / "model_0000000.pth"
    if way == "pointer":
        (run / "last_checkpoint").write_text(start.name)
    if way == "another folder":
        start = shutil.copy(start, tmp_path)
    cfg = tiny_config(shapes, run, *BARE, "SOLVER.MAX_ITER", 4, "SOLVER.BASE_LR", 0.001)
    trainer = QuietTrainer(cfg)
    trainer.register_hooks([FailAt(1)])
    trainer.resume_or_load(resume_from=None if way == "pointer" else start)
    assert "on purpose" in error_of(trainer.train)
    (run / "last_checkpoint").unlink()
    assert train_with([], cfg).start_iter == 1
    aside = run / ("earlier_run_1" if way == "another folder" else "abandoned_1")
    assert identical(saved(aside), old)
    assert len(rows(aside, "steps.jsonl")) == 4


def test_the_flag_resume_from(shapes, tmp_path):
    train_command(shapes, tmp_path, *EACH, 3, ranks=1).finish()
    flags = ["--resume-from", tmp_path / "model_0000000.pth"]
    output = train_command(shapes, tmp_path, *EACH, 2, flags=flags, ranks=1).finish().output
    assert "from iteration 1" in output
    assert saved(tmp_path)["iteration"] == 1
    refused = train_command(shapes, tmp_path, flags=["--resume-from", "typo.pth"], ranks=1)
    assert "--resume-from is 'typo.pth'" in refused.finish(1).last_line


@pytest.mark.parametrize("done", [0, 1], ids=["first", "extended"])
def test_a_death_between_the_two_writes_goes_back_one_step(shapes, tmp_path, done):
    if done:
        train_with([], tiny_config(shapes, tmp_path, *BARE, "SOLVER.MAX_ITER", done))
    cfg = tiny_config(shapes, tmp_path, *BARE, "SOLVER.MAX_ITER", 2)
    assert "on purpose" in error_of(train_with, [FailAt(1)], cfg)
    assert train_with([], cfg).start_iter == 1


class Scored(MetricsTrainer):
    def test(self, cfg, model):
        step = min(self.iter, self.max_iter - 1)
        return {"bbox": {"AP": [4.9, 2.1, 2.0][step], "AP50": step}, "count": {"MAE": 9 - step}}


def scored(shapes, folder, iterations, metric, *more):
    options = ("TEST.EVAL_PERIOD", 1, "TEST.PRECISE_BN.ENABLED", False, "TEST.BEST_METRIC", metric)
    cfg = tiny_config(shapes, folder, *options, "SOLVER.MAX_ITER", iterations, *more)
    return train_with([], cfg, Scored)


def test_another_best_metric_keeps_the_old_best_model(shapes, tmp_path):
    scored(shapes, tmp_path, 2, "bbox/AP")
    best = saved(tmp_path, "model_best.pth")
    scored(shapes, tmp_path, 3, "bbox/AP50")
    assert identical(saved(tmp_path, "model_best_0000000.pth"), best)
    assert saved(tmp_path, "model_best.pth")["iteration"] == 2


def test_predict_ignores_a_best_file_that_the_run_has_outgrown(shapes, tmp_path):
    for iterations, metric, name in ((2, "bbox/AP", "best"), (3, "", "final")):
        scored(shapes, tmp_path / "run", iterations, metric)
        words = (tmp_path / "run", shapes / "JPEGImages/test_0000.jpg", "--output", tmp_path / name)
        assert f"model_{name}.pth" in Command("predict", *words).finish().last_line


def test_an_unknown_metric_needs_its_mode(shapes, tmp_path):
    assert "TEST.BEST_MODE" in error_of(scored, shapes, tmp_path, 2, "count/MAE")
    assert not list(tmp_path.iterdir())
    scored(shapes, tmp_path, 2, "count/MAE", "TEST.BEST_MODE", "min")
    assert saved(tmp_path, "model_best.pth")["iteration"] == 1


def _scaled(rank, data, output, fail_at):
    cfg = tiny_config(data, output, *EACH, 2, "SOLVER.REFERENCE_WORLD_SIZE", 2)
    return error_of(train_with, [FailAt(fail_at)], cfg)


def test_a_scaled_run_does_not_resume_on_another_scale(shapes, tmp_path):
    run_ranks(1, _scaled, shapes, tmp_path, 2)
    for error in run_ranks(2, _scaled, shapes, tmp_path, None):
        assert "REFERENCE_WORLD_SIZE" in error
        assert "SOLVER.VIRTUAL_RANKS 1" in error


def detectron2s_loader(cfg):
    build_train_loader(cfg)  # registers the folder
    return build_detection_train_loader(cfg)


def a_generator(cfg):
    return (batch for batch in build_train_loader(cfg))


@pytest.mark.parametrize(
    "build, options",
    [
        (build_train_loader, ("SEED", -1, "DATALOADER.NUM_WORKERS", 2)),
        (build_train_loader, ("DATALOADER.ASPECT_RATIO_GROUPING", False)),
        (detectron2s_loader, ("SEED", -1)),
        (a_generator, ()),
    ],
)
def test_detectron2s_samplers_go_on_from_their_place(shapes, tmp_path, build, options):
    class Trainer(QuietTrainer):
        build_train_loader = staticmethod(build)

    def images(name):
        sampler = ("DATALOADER.SAMPLER_TRAIN", "TrainingSampler", "SOLVER.IMS_PER_BATCH", 3)
        trainer = Trainer(tiny_config(shapes, tmp_path / name, *EACH, 5, *sampler, *options))
        seen = []
        trainer.model.register_forward_pre_hook(
            lambda _, a: seen.append([x["image_id"] for x in a[0]])
        )
        trainer.resume_or_load()
        trainer.train()
        return seen

    whole = images("a")
    (tmp_path / "b").mkdir()
    shutil.copy(tmp_path / "a/model_0000001.pth", tmp_path / "b")
    assert images("b") == whole[2:] != whole[:3]


def test_a_resume_under_another_seed_refuses_tensors_that_it_cannot_restore(shapes, tmp_path):
    class Trainer(QuietTrainer):
        @classmethod
        def build_model(cls, cfg):
            model = super().build_model(cfg)
            model.projection = torch.randn(3)
            return model

    cfg = tiny_config(shapes, tmp_path, *EACH, 1, "SEED", -1)
    seed = train_with([], cfg, Trainer).seed
    assert f"Set SEED to {seed}" in error_of(train_with, [], cfg, Trainer)
