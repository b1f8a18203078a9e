import io
import shutil
import subprocess
import sys
import tarfile

import pytest
import torch
from commands import Command
from detectors import ROOT, saved, tiny_config, tiny_options, train
from reference import identical, worst_error

from d2_syncbn import build_train_loader


@pytest.fixture(scope="module")
def checkpoint(shapes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    train(tiny_config(shapes, folder, "TEST.PRECISE_BN.ENABLED", False, "DATASETS.TEST", ()))
    return folder / "model_final.pth"


def recalibrate(data, checkpoint, output, *flags, overrides=()):
    files = ("--config-file", "demo_R_50_C4_narrow.yaml", "--checkpoint", checkpoint)
    options = (*tiny_options(data, ""), *overrides)
    return Command("recalibrate", *files, "--output", output, *flags, *options)


def bn_statistics(path):
    state = torch.load(path, weights_only=True)["model"]
    means = [key for key in state if key.endswith("running_mean")]
    return {key: (state[key], state[key.replace("_mean", "_var")]) for key in means}


@pytest.mark.slow
def test_recalibrate_on_any_rank_count(shapes, checkpoint, tmp_path):
    """Batches of 4, 4 and 2 images do not divide between 3 ranks."""
    original = checkpoint.read_bytes()
    for ranks in (1, 3):
        flags = ("--exact", "--evaluate", "--num-gpus", ranks)
        command = recalibrate(
            shapes,
            checkpoint,
            tmp_path / f"{ranks}.pth",
            *flags,
            overrides=("SOLVER.VIRTUAL_RANKS", 4),
        )
        output = command.finish().output
    assert all(text in output for text in ("moved most", "bbox/AP50", "from 10 images"))
    assert checkpoint.read_bytes() == original
    assert (tmp_path / "3.png").stat().st_size
    one, three = (bn_statistics(tmp_path / f"{ranks}.pth") for ranks in (1, 3))
    assert worst_error(three, one) < 1e-4 < 0.1 < worst_error(bn_statistics(checkpoint), one)
    old, new = saved(checkpoint.parent), saved(tmp_path, "3.pth")
    for state in (old, new):
        state["model"] = {k: v for k, v in state["model"].items() if "running" not in k}
    assert identical(dict(sorted(old.items())), dict(sorted(new.items())))


def test_recalibrate_on_another_domain_without_labels(shapes, checkpoint, tmp_path):
    images = shutil.copytree(shapes / "JPEGImages", tmp_path / "images")
    flags = ("--dataset", "all", "--num-images", 6)
    assert (
        "from 6 images"
        in recalibrate(images, checkpoint, tmp_path / "new.pth", *flags).finish().output
    )
    assert worst_error(bn_statistics(checkpoint), bn_statistics(tmp_path / "new.pth")) > 0.1


@pytest.mark.parametrize("flags", [("--exact",), ("--dataset", "trainval", "--exact")])
def test_recalibrate_leaves_out_the_held_out_images(shapes, checkpoint, tmp_path, flags):
    options = ("DATASETS.TEST", ("trainval",), "DATASETS.HOLDOUT", 0.4)
    count = build_train_loader(tiny_config(shapes, "", *options)).num_images
    command = recalibrate(shapes, checkpoint, tmp_path / "new.pth", *flags, overrides=options)
    assert count < 10
    assert f"from {count} images" in command.finish().output


def test_recalibrate_refuses_its_own_input_and_a_wrong_config(shapes, checkpoint, tmp_path):
    (tmp_path / "link.pth").symlink_to(checkpoint)
    assert "overwrite" in recalibrate(shapes, checkpoint, tmp_path / "link.pth").finish(1).last_line
    wider = ("MODEL.RESNETS.WIDTH_PER_GROUP", 4)
    command = recalibrate(shapes, checkpoint, tmp_path / "new.pth", overrides=wider).finish(1)
    assert "no usable value" in command.last_line
    assert not (tmp_path / "new.pth").exists()


def test_recalibrate_replaces_only_its_own_output(shapes, checkpoint, tmp_path):
    best = shutil.copy(checkpoint, tmp_path / "model_best.pth")
    assert "did not write" in recalibrate(shapes, checkpoint, best).finish(1).last_line
    assert best.read_bytes() == checkpoint.read_bytes()
    output = tmp_path / "new.pth"
    recalibrate(shapes, checkpoint, output, "--num-images", 4).finish()
    first = bn_statistics(output)
    recalibrate(shapes, checkpoint, output, "--num-images", 8).finish()
    assert worst_error(bn_statistics(output), first) > 0


def test_check_data(shapes, tmp_path):
    path = shutil.copytree(shapes, tmp_path / "data") / "JPEGImages/test_0001.jpg"
    path.write_bytes(path.read_bytes()[:1500])
    command = ("check-data", "--voc-root", tmp_path / "data")
    assert "trainval: 10 images" in Command(*command).finish().output
    assert "test_0001.jpg" in Command(*command, "--decode").finish(1).last_line


@pytest.mark.slow
def test_demo_on_a_given_folder(shapes, tmp_path):
    flags = ("--voc-root", shapes, "--iterations", 1, "--output-dir", tmp_path)
    output = Command("demo", *flags, env={"SLURM_NTASKS": "4"}).finish().output
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in output.split("\n")]
    rows = {row[0]: row[1:] for row in rows if row}
    stock, ours = rows["detectron2's"], rows["ours"]
    assert int(stock[0].split()[0]) > 40
    assert float(stock[1]) > 1e-3
    assert stock[2] != "0 of 5"
    assert ours[0] == "0 of 54"
    assert float(ours[1]) < 1e-5
    assert ours[2] == "0 of 5"
    assert len(set(rows["0 (off)"][:2])) == 2
    assert len(set(rows["2"][:2])) == 1
    assert len(output.splitlines()) < 22
    assert "\r" not in output
    assert "Gloo" not in output
    assert (tmp_path / "layers.png").stat().st_size


def python(code):
    result = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    return result.stdout + result.stderr


def test_help_imports_no_torch():
    code = "import sys, atexit; atexit.register(lambda: print('torch' in sys.modules))\n"
    output = python(code + "from d2_syncbn.cli import main; main(['train', '--help'])")
    assert "--num-gpus" in output
    assert output.endswith("False\n")


def test_torch_only_names_need_no_detectron2():
    output = python(
        "import sys; sys.modules['detectron2'] = sys.modules['fvcore'] = None\n"
        "import torch, d2_syncbn as d\n"
        "d.gather_samples, d.PaddedSampler, d.audit_bn, d.convert_sync_batchnorm\n"
        "print(d.update_bn_stats(d.SyncBatchNorm(2), [torch.ones(3, 2)], 1))\n"
        "d.SyncBNTrainer"
    )
    assert "updated 1 layers" in output
    assert "SyncBNTrainer needs detectron2" in output


def test_prepare_voc_lays_out_tar_files(tmp_path):
    with tarfile.open(tmp_path / "voc.tar", "w") as tar:
        for name in ("VOCdevkit/VOC2007/Annotations/1.xml", "VOCdevkit/VOC2007/../../escaped"):
            member = tarfile.TarInfo(name)
            member.size = 3
            tar.addfile(member, io.BytesIO(b"abc"))
    script = [sys.executable, ROOT / "datasets/prepare_voc.py", "--root", tmp_path / "sets"]
    subprocess.run([*script, tmp_path / "voc.tar"], check=True)
    files = {p.relative_to(tmp_path).as_posix() for p in tmp_path.rglob("*") if p.is_file()}
    assert files == {"voc.tar", "sets/VOC2007/Annotations/1.xml"}
