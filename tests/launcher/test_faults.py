"""Each fault is caused in a real launcher's real ranks."""

import os
import shutil
import signal
import time
from functools import partial

import pytest
import torch
from commands import free_port, train_command
from detectors import saved
from detectron2.modeling import META_ARCH_REGISTRY, GeneralizedRCNN
from detectron2.utils import comm
from detectron2.utils.events import get_event_storage
from reference import identical

RUN = ("SOLVER.MAX_ITER", 5, "SOLVER.CHECKPOINT_PERIOD", 4, "DATALOADER.NUM_WORKERS", 1)
RUN += ("MODEL.META_ARCHITECTURE", "FaultyRCNN")


@META_ARCH_REGISTRY.register()
class FaultyRCNN(GeneralizedRCNN):
    """Rank 1 does what the variable FAULT says, such as "raise in step 4"."""

    def forward(self, batch):
        phase = "PreciseBN" if self.training else "evaluation"
        if torch.is_grad_enabled():
            phase = f"step {get_event_storage().iter}"
        action, _, when = os.environ.get("FAULT", "").partition(" in ")
        if when == phase and comm.get_rank() == 1:
            print("at the fault", flush=True)
            if action == "raise":
                raise ZeroDivisionError("the first cause")
            if action == "pause":
                time.sleep(2)
            elif action == "diverge":
                return {name: loss * torch.nan for name, loss in super().forward(batch).items()}
            else:
                os.kill(os.getpid(), getattr(signal, action))
        return super().forward(batch)


def _import_this_module():
    """Unpickling this function registers FaultyRCNN in the launcher."""


def start(data, output, fault="", *overrides, flags=(), ranks=2):
    options = {"env": {"FAULT": fault}, "prepare": _import_this_module, "ranks": ranks}
    return train_command(data, output, *RUN, *overrides, flags=("--resume", *flags), **options)


@pytest.fixture(scope="module")
def undisturbed(shapes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")
    start(shapes, folder).finish()
    return saved(folder)


def check_resume(data, output, undisturbed):
    resumed = start(data, output).finish()
    assert identical(saved(output), undisturbed)
    assert "bbox: AP" in resumed.output
    assert not (output / "model_unfinished.pth").exists()
    return resumed.output


@pytest.mark.parametrize(
    "send, number",
    [
        (os.kill, signal.SIGTERM),
        (os.killpg, signal.SIGTERM),
        (os.killpg, signal.SIGUSR1),
        (os.killpg, signal.SIGINT),
    ],
    ids=["launcher", "every-process", "sigusr1", "ctrl-c"],
)
def test_a_stop_signal_saves_and_asks_for_a_requeue(shapes, tmp_path, undisturbed, send, number):
    command = start(shapes, tmp_path, "pause in step 1")
    command.wait_for("at the fault")
    send(command.pid, number)
    assert "saved model_0000001.pth" in command.finish(75).last_line
    assert saved(tmp_path, "model_0000001.pth")["trainer"]["d2_syncbn"]["phase"] == "between"
    if number == signal.SIGUSR1:
        assert "Starting training from iteration 2" in check_resume(shapes, tmp_path, undisturbed)


@pytest.mark.parametrize("number, status", [(signal.SIGKILL, -9), (signal.SIGTERM, 75)])
@pytest.mark.slow
def test_a_kill_in_the_final_precise_bn_loses_nothing(
    shapes, tmp_path, undisturbed, number, status
):
    command = start(shapes, tmp_path, "pause in PreciseBN")
    command.wait_for("at the fault")
    assert len(command.processes()) >= 5  # the launcher, two ranks and their workers
    os.kill(command.pid, number)
    command.finish(status)
    assert not (tmp_path / "model_final.pth").exists()
    assert "Starting training from iteration 4" in check_resume(shapes, tmp_path, undisturbed)


@pytest.mark.parametrize(
    "fault, cause",
    [
        ("raise in step 4", "Rank 1 failed first, with ZeroDivisionError: the first cause"),
        ("raise in PreciseBN", "Rank 1 failed first, with ZeroDivisionError: the first cause"),
        ("raise in evaluation", "Rank 1 failed first, with ZeroDivisionError: the first cause"),
        ("diverge in step 4", "not finite at iteration 4 on rank 1"),
        ("SIGKILL in step 4", "Rank 1 failed first: it was killed by SIGKILL"),
    ],
)
@pytest.mark.slow
def test_an_error_on_one_rank_ends_all_with_its_cause(shapes, tmp_path, undisturbed, fault, cause):
    command = start(shapes, tmp_path, fault)
    command.wait_for("at the fault")
    assert cause in command.finish(1, timeout=30).last_line
    assert "copypaste" not in command.output
    check_resume(shapes, tmp_path, undisturbed)


def test_the_workers_of_detectron2s_loader_survive_a_stop_signal_too(shapes, tmp_path):
    command = start(
        shapes, tmp_path, "pause in step 1", "DATALOADER.SAMPLER_TRAIN", "TrainingSampler"
    )
    command.wait_for("at the fault")
    os.killpg(command.pid, signal.SIGTERM)
    assert "saved model_0000001.pth" in command.finish(75).last_line


@pytest.mark.slow
def test_a_frozen_rank_ends_the_job_after_the_timeout(shapes, tmp_path):
    command = start(shapes, tmp_path, "SIGSTOP in step 1", flags=("--timeout", 10)).finish(1)
    assert "No answer came from rank 1" in command.last_line


@pytest.mark.parametrize("image, workers", [("trainval_0003", 1), ("test_0001", 0)])
def test_a_truncated_image_is_named(shapes, tmp_path, image, workers):
    path = shutil.copytree(shapes, tmp_path / "data") / f"JPEGImages/{image}.jpg"
    path.write_bytes(path.read_bytes()[:1500])
    last = (
        start(tmp_path / "data", tmp_path, "", "DATALOADER.NUM_WORKERS", workers)
        .finish(1)
        .last_line
    )
    assert f"{image}.jpg" in last
    assert "truncated" in last
    assert last.startswith("Rank ")


@pytest.mark.parametrize(
    "action, lines",
    [("raise", ["Rank 1 failed first, with ZeroD"] * 2), ("SIGKILL", ["Rank 1 died", "SIGKILL"])],
)
def test_an_error_reaches_the_other_machine(shapes, tmp_path, action, lines):
    flags = ("--num-machines", 2, "--dist-url", f"tcp://127.0.0.1:{free_port()}", "--machine-rank")
    machine = partial(start, shapes, fault=f"{action} in step 1", ranks=1)
    commands = [machine(tmp_path / str(n), flags=(*flags, n)) for n in range(2)]
    for command, line in zip(commands, lines):
        assert line in command.finish(1).last_line
