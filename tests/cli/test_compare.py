"""compare and verify."""

import shutil

import pytest
import torch
from commands import Command
from detectors import saved, tiny_config, tiny_options, train

SHORT = ("DATASETS.TEST", (), "TEST.PRECISE_BN.ENABLED", False, "SOLVER.WARMUP_ITERS", 0)
COUNTING = """
import itertools
from detectron2.modeling import META_ARCH_REGISTRY, GeneralizedRCNN

CALLS = itertools.count(1)


@META_ARCH_REGISTRY.register()
class CountingRCNN(GeneralizedRCNN):
    def forward(self, batch):
        scale = 1 / next(CALLS)
        return {name: loss * scale for name, loss in super().forward(batch).items()}
"""


def test_compare_names_the_first_step_the_tensors_and_the_keys(shapes, tmp_path):
    for name, steps in zip("abc", ((), (), (2,))):
        options = ("SOLVER.MAX_ITER", 4, "SOLVER.STEPS", steps)
        train(tiny_config(shapes, tmp_path / name, *SHORT, *options))
    same = Command("compare", tmp_path / "a", tmp_path / "b").finish(0)
    assert "all 4 steps" in same.output and "differs" not in same.output
    # The rate drops in step 2, and the loss of step 3 is the first to show it.
    other = Command("compare", tmp_path / "a", tmp_path / "c").finish(1).output
    assert "They first differ at iteration 3" in other and "SOLVER.STEPS: [] -> [2]" in other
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


@pytest.mark.parametrize("model, status", [("GeneralizedRCNN", 0), ("CountingRCNN", 1)])
def test_verify_catches_a_counter_outside_the_model(shapes, tmp_path, model, status):
    (tmp_path / "counting.py").write_text(COUNTING)
    flags = ("--import", tmp_path / "counting.py", "--config-file", "demo_R_50_C4_narrow.yaml")
    options = ("SOLVER.VIRTUAL_RANKS", 2, "MODEL.META_ARCHITECTURE", model, "SOLVER.MAX_ITER", 99)
    words = (*tiny_options(shapes, tmp_path / "run"), *options)
    command = Command("verify", "--steps", 2, *flags, *words).finish(status)
    assert ("They first differ at iteration 0" if status else "all 2 steps") in command.output
    assert not (tmp_path / "run").exists()


@pytest.mark.gpu
def test_ranks_that_share_a_gpu_give_the_bits_that_threads_give(shapes, tmp_path):
    options = ("SOLVER.VIRTUAL_RANKS", 2, "MODEL.DEVICE", "cuda", "MODEL.BACKBONE.NAME")
    words = (*tiny_options(shapes, tmp_path), *options, "build_resnet_backbone")
    Command("verify", "--config-file", "demo_R_50_C4_narrow.yaml", *words).finish(0, timeout=300)
