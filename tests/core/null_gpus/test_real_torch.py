"""The CUDA build of torch, with its own allocator and bindings, on GPUs that compute nothing."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from ranks import run_ranks

from benchmarks.shared_card import RANKS, measure
from d2_syncbn.core.exact.install import use_exact_backend
from d2_syncbn.core.repeatable.table import deterministic_kernels

pytestmark = pytest.mark.null_gpu
TORCHRUN = (sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1")


@pytest.fixture(scope="module")
def peak():
    return measure("local", 80_000, ranks=2, is_plain=True)[0].peak


def test_with_local_bn_on_half_of_their_peaks_the_ranks_copy_nothing(peak):
    assert [rank.copied for rank in measure("local", 0.48 * RANKS * peak)] == [0] * RANKS


def test_with_synced_bn_they_copy_what_does_not_fit_with_one_sync_a_batch(peak):
    for rank in measure("synced", 0.78 * RANKS * peak):
        assert 0 < rank.copied < 0.45 * peak
        assert rank.syncs == rank.batches
        assert rank.copied / rank.batches > 64


def observed(folder, *starter, **env):
    folder.mkdir()
    script = Path(__file__).with_name("bindings.py")
    command = [*starter, *TORCHRUN, "--nproc-per-node=2", script, folder]
    subprocess.run(command, env=os.environ | env, check=True, timeout=240)
    return json.loads((folder / "1.json").read_text())


def test_a_rank_without_a_gpu_of_its_number_sees_what_one_with_it_sees(tmp_path):
    truth = observed(tmp_path / "plain", NULLGPU_CARDS="2", CUDA_VISIBLE_DEVICES="0,1")
    assert "Traceback" not in str(truth)
    run = (sys.executable, "-m", "d2_syncbn", "run", "--num-ranks", "2", "--")
    assert observed(tmp_path / "shared", *run, NULLGPU_CARDS="1") == truth


def _backward_of(rank, name):
    import nullgpu
    from torchvision import ops

    nullgpu.allow_roi_pooling()
    x = torch.ones(1, 4, 8, 8).cuda().requires_grad_()
    boxes = torch.tensor([[0.0, 0, 0, 4, 4]]).cuda()
    with deterministic_kernels():
        if name == "deform_conv2d":
            y = ops.deform_conv2d(x, torch.ones(1, 2, 8, 8).cuda(), torch.ones(1, 4, 1, 1).cuda())
        else:
            y = getattr(ops, name)(x, boxes, 2)
        y.backward(torch.ones_like(y))
    return x.grad.shape


@pytest.mark.parametrize(
    "name", ["roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool", "deform_conv2d"]
)
def test_torchvisions_operators_have_a_deterministic_backward(name):
    assert run_ranks(1, _backward_of, name) == [(1, 4, 8, 8)]


def _expandable(rank, variables):
    os.environ.update(variables)
    use_exact_backend()
    model = torch.nn.Linear(1024, 1024).cuda()
    kept = model(torch.empty(8192, 1024, device="cuda"))
    segments = torch.cuda.memory_snapshot()

    def is_expandable(tensor):
        [own] = [s for s in segments if 0 <= tensor.data_ptr() - s["address"] < s["total_size"]]
        return own["is_expandable"]

    return {"weight": is_expandable(model.weight), "activation": is_expandable(kept)}


@pytest.mark.parametrize("name", [None, "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"])
def test_only_activations_get_expandable_segments_and_a_scripts_settings_stay(name):
    variables = {name: "max_split_size_mb:64"} if name else {}
    for found in run_ranks(2, _expandable, variables):
        assert found == {"weight": False, "activation": name is None}
