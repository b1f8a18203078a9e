"""SOLVER.VIRTUAL_RANKS_AS: code that we do not know gets processes, and the bits stay the same."""

import shutil

import pytest
import torch
from commands import Command, free_port, train_command
from detectors import ROOT, QuietTrainer, needs_fsdp, rows, saved, tiny_config, train, train_with
from detectron2.engine import CallbackHook
from detectron2.modeling import META_ARCH_REGISTRY, GeneralizedRCNN
from detectron2.utils import comm
from detectron2.utils.events import EventStorage
from ranks import error_of, run_ranks
from reference import identical
from torch import nn

from d2_syncbn import SyncBNTrainer, VirtualRanks, build_train_loader
from d2_syncbn.cli.common import start_here
from d2_syncbn.core.exact.processes import is_exact
from d2_syncbn.engine.parallel import parallelize
from d2_syncbn.engine.threads_or_processes import unknown_code

THREE = ("SOLVER.VIRTUAL_RANKS", 3, "SOLVER.IMS_PER_BATCH", 3, "SOLVER.WARMUP_ITERS", 0)
AS = "SOLVER.VIRTUAL_RANKS_AS"


@META_ARCH_REGISTRY.register()
class ChoosyRCNN(GeneralizedRCNN):
    """Only rank 1 uses its last parameter, and it uses that before the synced layers."""

    def __init__(self, cfg):
        super().__init__(cfg)
        self.gain = nn.Linear(1, 1)

    def preprocess_image(self, batch):
        images = super().preprocess_image(batch)
        if self.training and comm.get_rank() == 1:
            images.tensor = images.tensor * self.gain.weight
        return images


CHOOSY = (*THREE, "MODEL.META_ARCHITECTURE", "ChoosyRCNN", "SOLVER.CHECKPOINT_PERIOD", 1)
IMPORT = ("--import", __file__)


def test_an_unknown_model_gets_processes_and_resumes_as_threads(shapes, tmp_path):
    def run(name, ranks, *options):
        flags = (*IMPORT, "--resume")
        return train_command(shapes, tmp_path / name, *CHOOSY, *options, flags=flags, ranks=ranks)

    output = run("auto", 2).finish().output
    assert output.count("Starting a process for each of the 3") == 1 and "ChoosyRCNN" in output
    assert "find_unused_parameters" not in output
    (tmp_path / "resumed").mkdir()
    shutil.copy(tmp_path / "auto/model_0000000.pth", tmp_path / "resumed")
    for name in ("threads", "resumed"):
        assert "Starting a process" not in run(name, 1, AS, "threads").finish().output
        assert identical(saved(tmp_path / name), saved(tmp_path / "auto"))


@pytest.mark.slow
def test_two_machines_start_again_together(shapes, tmp_path):
    flags = ("--num-machines", 2, "--dist-url", f"tcp://127.0.0.1:{free_port()}", *IMPORT)
    options = (*CHOOSY, "DATASETS.TEST", (), "SOLVER.MAX_ITER", 1)
    machines = [
        train_command(
            shapes, tmp_path / str(n), *options, flags=(*flags, "--machine-rank", n), ranks=1
        )
        for n in range(2)
    ]
    assert all(machine.finish() for machine in machines)
    assert saved(tmp_path / "0")["trainer"]["d2_syncbn"]["world_size"] == 3


def test_what_counts_as_unknown(shapes):
    def changed(change):
        model = QuietTrainer.build_model(tiny_config(shapes, ""))
        change(model)
        return unknown_code(model)

    def mine(*args):
        pass

    assert changed(mine) == []
    for change in (
        lambda model: model.backbone.register_forward_hook(mine),
        lambda model: setattr(model.backbone.stem.conv1, "activation", mine),
        lambda model: setattr(model.roi_heads, "proposal_matcher", CallbackHook(after_step=mine)),
    ):
        assert changed(change) == [mine.__qualname__]
    assert "a hook on" in changed(lambda model: next(model.parameters()).register_hook(mine))[0]


def test_a_class_that_a_config_makes_without_a_module_is_unknown(shapes):
    model = QuietTrainer.build_model(tiny_config(shapes, ""))
    stem = model.backbone.stem
    stem.__class__ = eval("type('Made', (base,), {})", {"base": type(stem)})
    assert unknown_code(model) == ["Made"]
    assert VirtualRanks(model, 2).each(lambda own: own.training) == [True, True]


class OwnStep(QuietTrainer):
    def run_step(self):
        loss = sum(self.model(next(self._trainer._data_loader_iter)).values())
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()


def _own_step(data, output):
    train(tiny_config(data, output, *THREE, "DATASETS.TEST", ()), False, OwnStep)


def _own_loop(data, output):
    """As detectron2's plain_train_net.py."""
    cfg = tiny_config(data, output, *THREE)
    torch.manual_seed(comm.get_rank())
    model = parallelize(SyncBNTrainer.build_model(cfg), "DDP")
    optimizer = SyncBNTrainer.build_optimizer(cfg, model)
    with EventStorage():
        for _, batch in zip(range(2), build_train_loader(cfg)):
            optimizer.zero_grad()
            sum(model(batch).values()).backward()
            optimizer.step()
    assert is_exact(torch.distributed.group.WORLD) and comm.get_world_size() == 3
    if comm.is_main_process():
        output.mkdir()
        torch.save({"model": model.state_dict()}, output / "model_final.pth")


def _launch(argv):
    name, data, output, gpus = argv
    start_here(globals()[name], (data, ROOT / output), int(gpus))


@pytest.mark.parametrize("main", ["_own_step", "_own_loop"])
@pytest.mark.slow
def test_a_step_or_a_loop_of_ones_own_simply_works(shapes, tmp_path, main):
    for gpus in (2, 3):
        output = Command(main, shapes, tmp_path / str(gpus), gpus, entry=_launch).finish().output
        assert ("Starting a process" in output) == (gpus == 2)
    assert identical(saved(tmp_path / "2")["model"], saved(tmp_path / "3")["model"])


def _refused(rank, data, output):
    cfg = tiny_config(data, output, *THREE)
    threads = tiny_config(data, output, *THREE, AS, "threads")
    return error_of(OwnStep, cfg), error_of(train, threads, False, OwnStep)


def test_another_launchers_ranks_get_both_ways_out(shapes, tmp_path):
    for auto, threads in run_ranks(2, _refused, shapes, tmp_path):
        assert "Start 3 ranks with torchrun" in auto and "VIRTUAL_RANKS_AS to threads" in auto
        assert "without the virtual ranks" in threads and "VIRTUAL_RANKS_AS processes" in threads


def _thawing(rank, data, output):
    class Trainer(QuietTrainer):
        @classmethod
        def build_optimizer(cls, cfg, model):
            return torch.optim.SGD(model.parameters(), 0.01)

        @classmethod
        def build_model(cls, cfg):
            model = super().build_model(cfg)
            model.backbone.stem.requires_grad_(False)
            return model

    thaw = CallbackHook(after_step=lambda trainer: trainer.model.requires_grad_(True))
    train_with([thaw], tiny_config(data, output, *THREE, "DATASETS.TEST", ()), Trainer)


def test_a_layer_that_starts_to_train_later_is_averaged(shapes, tmp_path):
    for processes in (1, 3):
        run_ranks(processes, _thawing, shapes, tmp_path / str(processes))
    assert identical(saved(tmp_path / "1")["model"], saved(tmp_path / "3")["model"])


@needs_fsdp
@pytest.mark.slow
def test_fsdp_on_ranks_that_share_a_device(shapes, tmp_path, device):
    options = (*THREE, "MODEL.DEVICE", device, "DATASETS.TEST", (), "SOLVER.PARALLEL")
    gpus = 2 if device == "cpu" else 1
    for mode in ("FSDP", "DDP"):
        train_command(shapes, tmp_path / mode, *options, mode, flags=IMPORT, ranks=gpus).finish()
    sharded, whole = (
        [r["total_loss"] for r in rows(tmp_path / m, "steps.jsonl")] for m in ("FSDP", "DDP")
    )
    assert sharded == pytest.approx(whole, rel=1e-4) and saved(tmp_path / "FSDP")["iteration"] == 1
