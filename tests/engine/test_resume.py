import re
import shutil
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from commands import train_command
from detectors import RETINANET_OPTIONS, QuietTrainer, losses, saved, tiny_config, train
from detectron2.engine import DefaultTrainer
from ranks import error_of, run_ranks
from reference import identical

from d2_syncbn import PaddedSampler, PaddedTrainingSampler, build_train_loader
from d2_syncbn.engine.saving.search import newest_intact_checkpoint
from d2_syncbn.modeling.roi_heads import register_roi_heads

NO_TEST = ("DATASETS.TEST", ())


def _run(rank, data, output, *overrides):
    return losses(train(tiny_config(data, output, *NO_TEST, *overrides), resume=True))


def keep_only(source, target, name):
    target.mkdir()
    shutil.copy(source / name, target)
    (target / "last_checkpoint").write_text(name)


@pytest.mark.parametrize("model", [(), RETINANET_OPTIONS], ids=["rcnn", "retinanet"])
def test_a_resumed_run_ends_bit_identical(shapes, tmp_path, model):
    """An epoch is 3 steps, and PreciseBN's stream has moved before the stop."""
    options = (*model, "SEED", -1, "SOLVER.MAX_ITER", 5, "SOLVER.CHECKPOINT_PERIOD", 2)
    options += ("TEST.EVAL_PERIOD", 2, "DATALOADER.NUM_WORKERS")
    whole = run_ranks(2, _run, shapes, tmp_path / "a", *options, 0)[0]
    keep_only(tmp_path / "a", tmp_path / "b", "model_0000001.pth")
    assert run_ranks(2, _run, shapes, tmp_path / "b", *options, 2)[0] == whole[2:]
    assert identical(saved(tmp_path / "a"), saved(tmp_path / "b"))


@pytest.mark.slow
def test_under_our_launcher_a_resume_is_exact_on_four_ranks(shapes, tmp_path):
    options = (*NO_TEST, "SOLVER.MAX_ITER", 3, "SOLVER.CHECKPOINT_PERIOD", 2)
    train_command(shapes, tmp_path / "a", *options, ranks=4).finish()
    keep_only(tmp_path / "a", tmp_path / "b", "model_0000001.pth")
    train_command(shapes, tmp_path / "b", *options, ranks=4, flags=["--resume"]).finish()
    assert identical(saved(tmp_path / "a"), saved(tmp_path / "b"))


def test_a_finished_run_can_be_given_more_iterations(shapes, tmp_path):
    options = ("SOLVER.WARMUP_ITERS", 1, "SOLVER.MAX_ITER")
    for folder, iterations in (("a", 4), ("b", 2), ("b", 4)):
        _run(0, shapes, tmp_path / folder, *options, iterations)
    assert identical(saved(tmp_path / "a"), saved(tmp_path / "b"))


@pytest.mark.parametrize("period", [1, 9])
def test_an_interrupted_evaluation_is_run_on_resume(shapes, tmp_path, period):
    evaluated = []

    class Trainer(QuietTrainer):
        def test(self, cfg, model):
            evaluated.append(self.iter)
            assert len(evaluated) > 1

    cfg = tiny_config(shapes, tmp_path, "TEST.EVAL_PERIOD", 1, "SOLVER.CHECKPOINT_PERIOD", period)
    assert "AssertionError" in error_of(train, cfg, True, Trainer)
    train(cfg, True, Trainer)
    assert evaluated == [0, 0, 2]


@pytest.fixture(scope="module")
def finished(shapes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    _run(0, shapes, folder, "SOLVER.CHECKPOINT_PERIOD", 1)
    return folder


@pytest.fixture
def folder(finished, tmp_path):
    return Path(shutil.copytree(finished, tmp_path / "run"))


def test_a_damaged_file_is_skipped_for_the_newest_intact_one(shapes, finished, folder, log):
    data = bytearray((folder / "model_final.pth").read_bytes())
    data[len(data) // 2 : len(data) // 2 + 400] = bytes(400)
    (folder / "model_final.pth").write_bytes(data)
    assert newest_intact_checkpoint(folder).name == "model_0000001.pth"
    assert "Skipping the damaged checkpoint" in log.text
    assert "model_final.pth" in log.text
    trainer = train(tiny_config(shapes, folder, *NO_TEST), resume=True)
    assert trainer.start_iter == 2
    assert identical(saved(folder), saved(finished))


def test_with_no_intact_file_it_does_not_start_over(shapes, folder):
    for path in folder.glob("*.pth"):
        path.write_bytes(path.read_bytes()[:-50])
    assert "Cannot resume" in error_of(_run, 0, shapes, folder)


def _full_disk(rank, data, folder):
    import resource

    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
    return error_of(
        _run, rank, data, folder, "SOLVER.MAX_ITER", 3, "TEST.PRECISE_BN.ENABLED", False
    )


def test_a_failed_write_leaves_the_old_file_intact_and_says_so_on_all_ranks(
    shapes, finished, folder
):
    for error in run_ranks(2, _full_disk, shapes, folder):
        assert "Could not write" in error
        assert "File too large" in error
    assert identical(saved(folder), saved(finished))
    assert sorted(p.name for p in folder.iterdir()) == sorted(p.name for p in finished.iterdir())


class Stock(DefaultTrainer):
    def build_writers(self):
        return []


def stock_config(shapes, folder, *overrides):
    cfg = tiny_config(
        shapes, folder, *NO_TEST, "DATALOADER.SAMPLER_TRAIN", "TrainingSampler", *overrides
    )
    build_train_loader(cfg)  # registers the folder
    register_roi_heads()
    return cfg


def test_a_checkpoint_of_the_installed_detectron2_resumes_with_a_warning(shapes, tmp_path, log):
    Stock(stock_config(shapes, tmp_path)).train()
    has_optimizer = "_trainer" in saved(tmp_path)["trainer"]
    trainer = QuietTrainer(tiny_config(shapes, tmp_path, *NO_TEST, "SOLVER.MAX_ITER", 30))
    trainer.resume_or_load()
    assert trainer.start_iter == trainer.data_loader.state_dict()["next_batch"] == 2
    assert trainer.optimizer.param_groups[0]["lr"] == pytest.approx(0.02 * (0.001 * 0.9 + 0.1))
    assert "position in the data stream" in log.text
    assert ("the optimizer state" in log.text) != has_optimizer == bool(trainer.optimizer.state)


def test_detectron2_resumes_our_checkpoint_and_we_resume_mains_layout(shapes, folder, log):
    stock = Stock(stock_config(shapes, folder))
    stock.resume_or_load()
    assert stock.start_iter == 2
    assert identical(dict(stock.model.state_dict()), dict(saved(folder)["model"]))
    checkpoint = saved(folder)
    del checkpoint["trainer"]["d2_syncbn"], checkpoint["trainer"]["hooks"]["DistributedPreciseBN"]
    torch.save(checkpoint, folder / "model_final.pth")
    trainer = train(tiny_config(shapes, folder, *NO_TEST), resume=True)
    assert trainer.optimizer.state
    assert "lacks the random state" in log.text


def test_state_from_a_newer_release_is_refused(shapes, folder):
    checkpoint = saved(folder)
    checkpoint["trainer"]["d2_syncbn"]["version"] += 1
    torch.save(checkpoint, folder / "model_final.pth")
    assert "Upgrade d2_syncbn" in error_of(_run, 0, shapes, folder)


def test_a_saved_seed_and_position_keep_their_meaning(finished):
    """Saved state holds a seed and a position, so what those give must never change."""
    assert saved(finished)["trainer"]["d2_syncbn"]["data_loader"] == {
        "version": 1,
        "seed": 0,
        "next_batch": 2,
        "total_batch_size": 4,
        "num_images": 10,
    }
    sampler = PaddedSampler(torch.utils.data.RandomSampler(range(8)), 2, 1)
    sampler.load_state_dict({"version": 1, "seed": 3, "epoch": 2, "size": 8, "consumed": 2})
    stream = PaddedTrainingSampler(10, total_batch_size=4, seed=3)
    assert [list(sampler), stream.global_batch(7).tolist()] == [[3, 4, 0], [3, 4, 1, 8]]


class PlacedLoader:
    """Reads its place when it is started, as torchdata's StatefulDataLoader does."""

    def __init__(self, batches):
        self.batches, self.place = batches, 0

    def __iter__(self):
        return map(self._serve, range(self.place, len(self.batches)))

    def _serve(self, place):
        self.place = place + 1
        return self.batches[place]

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class SizedPlacedLoader(PlacedLoader):
    def __len__(self):
        return len(self.batches)


@pytest.mark.parametrize(
    "virtual_ranks, kind", [(0, PlacedLoader), (1, PlacedLoader), (0, SizedPlacedLoader)]
)
def test_a_loader_with_a_state_goes_on_from_its_place(shapes, tmp_path, virtual_ranks, kind):
    class Trainer(QuietTrainer):
        @classmethod
        def build_train_loader(cls, cfg):
            return kind(batches)

    options = (*NO_TEST, "SOLVER.CHECKPOINT_PERIOD", 1, "TEST.EVAL_PERIOD", 1)
    options += ("TEST.PRECISE_BN.NUM_ITER", 1)  # its loader comes from the same method
    loader = build_train_loader(tiny_config(shapes, tmp_path, *options))
    batches = [next(loader), next(loader)]
    options += ("SOLVER.VIRTUAL_RANKS", virtual_ranks)
    whole = losses(train(tiny_config(shapes, tmp_path / "a", *options), True, Trainer))
    keep_only(tmp_path / "a", tmp_path / "b", "model_0000000.pth")
    assert losses(train(tiny_config(shapes, tmp_path / "b", *options), True, Trainer)) == whole[1:]
    assert identical(saved(tmp_path / "a"), saved(tmp_path / "b"))


class Counted:
    def __init__(self):
        self.steps = 0
        self.lock = threading.Lock()


def local_counter():
    class Local:
        steps = 0

    return Local()


class CountingTrainer(QuietTrainer):
    @classmethod
    def build_model(cls, cfg):
        def count(model, _):
            for counter in (model.locked, model.local, model.helper):
                counter.steps += torch.is_grad_enabled()

        model = super().build_model(cfg)
        model.locked, model.local, model.idle = Counted(), local_counter(), Counted()
        model.helper = SimpleNamespace(steps=0)
        model.register_forward_pre_hook(count)
        return model


def test_saving_and_resuming_warn_of_an_attribute_that_cannot_be_saved(shapes, tmp_path, log):
    def warned():
        return sorted(re.findall(r"The model's (\w+) changes in training", log.text))

    cfg = tiny_config(shapes, tmp_path, "DATASETS.TEST", ())
    train(cfg, trainer_class=CountingTrainer)
    assert warned() == ["local", "locked"]
    log.clear()
    resumed = CountingTrainer(cfg)
    resumed.resume_or_load()
    assert warned() == ["local", "locked"]
    assert resumed.model.helper.steps == 2
