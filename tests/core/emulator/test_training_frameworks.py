"""Training frameworks that choose GPUs and store generators in their own ways."""

import socket
import sys

import pytest
from under_run import HERE, REPEATABLY, TORCHRUN, fingerprint, finish, start

pytestmark = [pytest.mark.gpu, pytest.mark.two_gpus]
SCRIPT = HERE / "frameworks.py"


def trained(gpus, *command):
    output = finish(start(*command, flags=REPEATABLY, CUDA_VISIBLE_DEVICES=gpus))
    assert "of 3 ranks" in output
    return fingerprint(output)


def test_lightning_with_sync_bn(tmp_path):
    pytest.importorskip("lightning")
    command = sys.executable, SCRIPT, "lightning"
    assert trained("0", *command, tmp_path / "a") == trained("0,1", *command, tmp_path / "b")


def test_accelerate_launch(tmp_path):
    pytest.importorskip("accelerate")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launch = sys.executable, "-m", "accelerate.commands.launch", "--main_process_port", port
    command = *launch, "--main_process_ip", "127.0.0.1", SCRIPT, "accelerate", tmp_path
    assert trained("0", *command) == trained("0,1", *command)


def test_a_trainer_of_transformers_resumes_on_other_gpus(tmp_path):
    pytest.importorskip("transformers")
    command = *TORCHRUN, "--nproc-per-node=3", SCRIPT, "transformers"
    whole = trained("0", *command, tmp_path / "a")
    assert trained("0,1", *command, tmp_path / "b", tmp_path / "a/checkpoint-3") == whole
