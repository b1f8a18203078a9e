"""compare and verify."""

import re
import shutil

import pytest
import torch
from commands import Command
from detectors import saved, tiny_config, tiny_options, train

SHORT = ("DATASETS.TEST", (), "TEST.PRECISE_BN.ENABLED", False, "SOLVER.WARMUP_ITERS", 0)
CARELESS = """
import numpy as np
import torch
from detectors import tiny_resnet
from detectron2.modeling import META_ARCH_REGISTRY, GeneralizedRCNN

UNSEEDED = np.random.default_rng()


def jitter(tensor):
    return tensor * (1 + 1e-5 * UNSEEDED.random())


@META_ARCH_REGISTRY.register()
class CarelessRCNN(GeneralizedRCNN):
    def __init__(self, cfg):
        super().__init__(cfg)
        self.backbone.res3.register_forward_pre_hook(self.disturb)

    def disturb(self, module, args):
        if torch.distributed.get_rank() == 1:
            {disturbance}
"""


def test_compare_names_the_first_step_the_tensors_and_the_keys(shapes, tmp_path):
    for name, steps in zip("abc", ((), (), (2,))):
        options = ("SOLVER.MAX_ITER", 4, "SOLVER.STEPS", steps)
        train(tiny_config(shapes, tmp_path / name, *SHORT, *options))
    same = Command("compare", tmp_path / "a", tmp_path / "b").finish(0)
    assert "all 4 steps" in same.output
    assert "differs" not in same.output
    # The rate drops in step 2, and the loss of step 3 is the first to show it.
    other = Command("compare", tmp_path / "a", tmp_path / "c").finish(1).output
    assert "They first differ at iteration 3" in other
    assert "SOLVER.STEPS: [] -> [2]" in other
    assert "tensors differ: backbone.stem.conv1.weight" in other
    (tmp_path / "b/model_final.pth").write_bytes(b"cut")
    refusal = Command("compare", tmp_path / "a", tmp_path / "b").finish(1).last_line
    assert "model_final.pth is missing or unreadable" in refusal
    assert "OUTPUT_DIRs of two" in Command("compare", tmp_path, tmp_path / "a").finish(1).last_line
    assert "no folder typo" in Command("compare", tmp_path / "a", "typo").finish(1).last_line


def test_compare_gives_only_verdicts_that_are_true(shapes, tmp_path):
    train(tiny_config(shapes, a := tmp_path / "a", *SHORT))
    b = shutil.copytree(a, tmp_path / "b")
    (b / "steps.jsonl").write_bytes((a / "steps.jsonl").read_bytes()[:-9])
    assert "the same bits" in Command("compare", a, b).finish(0).last_line

    checkpoint = saved(a)
    checkpoint["trainer"]["_trainer"]["optimizer"]["state"][0]["momentum_buffer"] += 1
    torch.save(checkpoint, b / "model_final.pth")
    assert "momentum_buffer of backbone" in Command("compare", a, b).finish(1).output

    data = bytearray((a / "model_final.pth").read_bytes())
    middle = data.index(checkpoint["model"]["backbone.stem.conv1.weight"].numpy().tobytes())
    data[middle] ^= 1
    (b / "model_final.pth").write_bytes(data)
    assert "cannot be compared" in Command("compare", a, b).finish(1).last_line

    for path in (*tmp_path.glob("*/model_final.pth"), *tmp_path.glob("*/last_checkpoint")):
        path.unlink()
    assert "has no checkpoint" in Command("compare", a, b).finish(1).last_line


def verify(shapes, folder, disturbance, *overrides):
    (folder / "careless.py").write_text(CARELESS.format(disturbance=disturbance))
    flags = ("--import", folder / "careless.py", "--config-file", "demo_R_50_C4_narrow.yaml")
    options = ("SOLVER.VIRTUAL_RANKS", 2, "MODEL.META_ARCHITECTURE", "CarelessRCNN")
    words = (*tiny_options(shapes, folder / "run"), *options, "SOLVER.MAX_ITER", 99, *overrides)
    return Command("verify", "--steps", 2, *flags, *words)


@pytest.mark.slow
@pytest.mark.parametrize(
    "disturbance, first",
    [
        (
            "return jitter(args[0])",
            "rank 1, these differ first:\n  the input of backbone.res3.0\n",
        ),
        ("args[0].register_hook(jitter)", "these differ first:\n  the gradient of backbone.res2.0"),
    ],
    ids=["unseeded", "like-atomic-adds"],
)
def test_verify_names_the_first_tensor_that_does_not_repeat(shapes, tmp_path, disturbance, first):
    command = verify(shapes, tmp_path, disturbance).finish(1)
    assert first in command.output
    assert "does not repeat" in command.last_line


@pytest.mark.slow
def test_verify_passes_a_config_that_repeats_on_other_numbers_of_gpus(shapes, tmp_path, device):
    options = ("MODEL.DEVICE", device, "SOLVER.DETERMINISTIC", True, "SEED", -1)
    command = verify(shapes, tmp_path, "return args[0] * torch.rand(())", *options).finish(0, 300)
    most = 2 if device == "cpu" else min(torch.cuda.device_count(), 2)
    assert re.findall(r"--num-gpus (\d)", command.output) == [str(most), "1"]
    assert "all 2 steps" in command.last_line
    assert not (tmp_path / "run").exists()
