"""The commands on two GPUs, at a tiny size."""

import json
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec

import pytest
from commands import Command, free_port, train_command
from detectors import ROOT, metrics, rows, saved, tiny_options
from reference import identical

pytestmark = [pytest.mark.gpu, pytest.mark.two_gpus]

# A GPU's ranks are new interpreters, which know only detectron2's own backbones.
CUDA = ("MODEL.DEVICE", "cuda", "MODEL.BACKBONE.NAME", "build_resnet_backbone")
EXACT = (*CUDA, "SOLVER.VIRTUAL_RANKS", 4, "SOLVER.DETERMINISTIC", True, "SOLVER.BASE_LR", 0.002)
EXACT += ("SOLVER.CHECKPOINT_PERIOD", 1)


@pytest.fixture(scope="module")
def run(shapes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    train_command(shapes, folder, *EXACT).finish(timeout=300)
    return folder


def test_a_run_resumes_on_another_number_of_gpus_and_on_the_cpu(shapes, run, tmp_path):
    for name, more in (("gpu", ()), ("cpu", ("MODEL.DEVICE", "cpu"))):
        (tmp_path / name).mkdir()
        shutil.copy(run / "model_0000000.pth", tmp_path / name)
        train_command(shapes, tmp_path / name, *EXACT, *more, flags=["--resume"], ranks=1).finish()
    assert identical(saved(tmp_path / "gpu")["model"], saved(run)["model"])
    [step] = rows(tmp_path / "cpu", "steps.jsonl")
    assert step["iteration"] == 1
    assert metrics(tmp_path / "cpu")["bbox/AP"] >= 0


def test_recalibrate_predict_and_export(shapes, run, tmp_path):
    files = ("--checkpoint", run / "model_final.pth", "--output", tmp_path / "precise.pth")
    flags = ("--config-file", run / "config.yaml", "--num-gpus", 2, "--exact", "--evaluate")
    Command("recalibrate", *files, *flags).finish(timeout=300)
    old, new = saved(run)["model"], saved(tmp_path, "precise.pth")["model"]
    assert {key.rpartition(".")[2] for key in old if not identical(old[key], new[key])} == {
        "running_mean",
        "running_var",
    }
    scores = []
    for device in ("cuda", "cpu"):
        words = (shapes / "JPEGImages/test_0000.jpg", "--output", tmp_path / device)
        Command("predict", run, *words, "--device", device).finish()
        [entry] = json.loads((tmp_path / device / "predictions.json").read_text())
        scores.append(entry["detections"][0]["score"])
    assert scores[0] == pytest.approx(scores[1], abs=1e-2)
    assert "Wrote" in Command("export", run, "--output", tmp_path / "model").finish().last_line


@pytest.mark.skipif(find_spec("triton") is None, reason="needs Triton")
def test_a_short_training_on_our_kernels(shapes, tmp_path):
    def run(kernels):
        options = (*tiny_options(shapes, tmp_path / kernels), "MODEL.DEVICE", "cuda")
        options += ("MODEL.SYNC_BN.KERNELS", kernels, "TEST.PRECISE_BN.NUM_ITER", 1)
        flags = ("--import", ROOT / "tests/detectors.py", "--num-gpus", 2)
        Command("train", "--config-file", "demo_R_50_C4_narrow.yaml", *flags, *options).finish(
            0, 600
        )
        assert saved(tmp_path / kernels)["trainer"]["d2_syncbn"]["kernels"] == kernels
        return [row["total_loss"] for row in rows(tmp_path / kernels, "steps.jsonl")]

    assert run("triton") == pytest.approx(run("torch"), rel=1e-2)


STOCK_SCRIPT = """
import sys
from detectron2.engine import DefaultTrainer, hooks, launch
from d2_syncbn import audit_bn, build_train_loader
from d2_syncbn.modeling.roi_heads import register_roi_heads
from d2_syncbn.recipe.files import load_recipe

Trainer = DefaultTrainer
{hook}

def main(options):
    cfg = load_recipe("demo_R_50_C4_narrow.yaml", options).cfg
    build_train_loader(cfg)  # registers the folder
    register_roi_heads()
    trainer = Trainer(cfg)
    trainer.train()
    print(audit_bn(trainer.model), flush=True)

if __name__ == "__main__":
    launch(main, 2, dist_url=sys.argv[1], args=(sys.argv[2:],))
"""


@pytest.mark.parametrize("way, differing", [("stock", "43"), ("hook", "0"), ("run", "0")])
def test_detectron2s_trainer_and_launcher_with_each_hook(shapes, tmp_path, way, differing):
    """The setting of the bug report, the README's hook alone, and the unchanged script."""
    hook, _ = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    (tmp_path / "train.py").write_text(STOCK_SCRIPT.format(hook=hook if way == "hook" else ""))
    options = (*tiny_options(shapes, tmp_path), *CUDA, "DATASETS.TEST", ())
    options += (
        "DATALOADER.SAMPLER_TRAIN",
        "TrainingSampler",
        "MODEL.RESNETS.RES2_OUT_CHANNELS",
        32,
    )
    command = [sys.executable, tmp_path / "train.py", f"tcp://127.0.0.1:{free_port()}", *options]
    if way == "run":
        command[:0] = [
            sys.executable,
            "-m",
            "d2_syncbn",
            "run",
            "--num-ranks",
            2,
            "--precise-bn",
            "--",
        ]
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=300)
    assert set(re.findall(r"(\d+) of 54 layers differ", result.stdout)) == {differing}, (
        result.stdout
    )
