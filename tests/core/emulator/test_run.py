"""d2-syncbn run, which needs torch alone."""

import re
import sys
import time
from pathlib import Path

import pytest
import torch
from under_run import fingerprint, finish, start

SCRIPT = Path(__file__).with_name("scripts.py")
SHELL = "for n in 0 1 2; do CUDA_VISIBLE_DEVICES=$n $0 $1 --url $2 --rank $n & done; wait"


def trained(way, folder, gpus, seed=0):
    url = f"file://{folder}/store_{time.time_ns()}"
    torchrun = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1")
    command = {
        "torchrun": (sys.executable, *torchrun, "--nproc-per-node=gpu", SCRIPT),
        "spawn": (sys.executable, SCRIPT, "--url", url),
        "shell": ("sh", "-c", SHELL, sys.executable, SCRIPT, url),
    }[way]
    flags = ("--seed", seed, "--deterministic")
    output = finish(start(*command, flags=flags, FOLDER=str(folder), CUDA_VISIBLE_DEVICES=gpus))
    results = re.findall(r"result (\w+) (\d) (\w+)", output)
    # The ranks agree on the weights, have drawn different numbers, and cuDNN does not benchmark.
    assert results == [(results[0][0], "3", "False")] * 3, output
    return results[0][0], fingerprint(output)


@pytest.mark.slow
def test_without_a_gpu_a_command_runs_on_the_cpu_and_repeats(tmp_path):
    assert trained("torchrun", tmp_path, "") == trained("torchrun", tmp_path, "")


@pytest.mark.gpu
@pytest.mark.two_gpus
@pytest.mark.parametrize("way", ["torchrun", "spawn", "shell"])
def test_the_weights_do_not_depend_on_the_real_gpus(tmp_path, way):
    expected = trained(way, tmp_path, "0")
    assert trained(way, tmp_path, "0,1") == expected
    if way == "spawn":
        assert trained(way, tmp_path, "0", seed=1)[1] != expected[1]
    if way == "torchrun" and torch.cuda.device_count() > 2:  # NCCL then carries the sums
        assert trained(way, tmp_path, "0,1,2") == expected


@pytest.mark.gpu
def test_out_of_memory_says_what_a_rank_holds():
    code = "import torch; torch.empty(2**42, device='cuda:2')"
    output = finish(start(sys.executable, "-c", code, CUDA_VISIBLE_DEVICES="0"), 1)
    assert "This process holds" in output
    assert "mixed precision" in output


@pytest.mark.gpu
def test_a_swallowed_out_of_memory_error_ends_a_deterministic_run(tmp_path):
    code = f"""
import builtins, torch
builtins.print = lambda *args, **kwargs: None
try:
    torch.empty(2**42, device="cuda")
except:
    pass
torch.save(1, "{tmp_path}/saved")"""
    output = finish(start(sys.executable, "-c", code, flags=["--deterministic"]), 1)
    assert "changes the bits" in output
    assert not (tmp_path / "saved").exists()
    finish(start(sys.executable, "-c", code))
    assert (tmp_path / "saved").exists()


@pytest.mark.slow
def test_what_it_cannot_do_names_the_cause(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('the other sitecustomize')")
    code = """
import torch
for call in (lambda: torch.ones(1).cuda(3), lambda: torch.nn.DataParallel(torch.nn.ReLU())):
    try:
        call()
    except RuntimeError as error:
        print(error)
raise SystemExit(7)"""
    env = {"PYTHONPATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    output = finish(start(sys.executable, "-c", code, **env), 7)
    assert "uses GPU 3" in output
    assert "nn.DataParallel" in output
    assert output.count("the other sitecustomize") == 2  # in our process and in the command's
    assert "cannot be started" in finish(start("no-such-program"), 127)


def test_a_group_can_be_destroyed_right_after_a_collective(tmp_path):
    code = f"""
import faulthandler, sys, torch.distributed as dist
for number in range(30):
    faulthandler.dump_traceback_later(60, exit=True)
    url = f"file://{tmp_path}/{{number}}"
    dist.init_process_group("nccl", url, world_size=2, rank=int(sys.argv[1]))
    dist.barrier()
    dist.destroy_process_group()
print("done")"""
    both = '$0 -c "$1" 0 & $0 -c "$1" 1; wait'
    process = start("sh", "-c", both, sys.executable, code, CUDA_VISIBLE_DEVICES="")
    assert finish(process).count("done") == 2


def test_a_command_that_ends_right_after_a_collective_is_not_aborted():
    process = start(sys.executable, SCRIPT.with_name("late_thread.py"), CUDA_VISIBLE_DEVICES="")
    output = process.communicate(timeout=240)[0]
    assert process.returncode == 0, output


def test_a_command_cannot_weaken_the_deterministic_mode():
    code = """
import torch, torch._inductor.config as inductor
def show():
    cudnn = torch.backends.cudnn
    is_strict = torch.get_deterministic_debug_mode() == 2 and cudnn.deterministic
    print("strict", is_strict and not cudnn.benchmark and getattr(inductor, "deterministic", True))
show()
torch.use_deterministic_algorithms(True, warn_only=True); show()
torch.use_deterministic_algorithms(False); show()
torch.set_deterministic_debug_mode("warn"); show()
with torch.backends.cudnn.flags(enabled=True, benchmark=True): show()"""
    output = finish(start(sys.executable, "-c", code, flags=["--deterministic"]))
    assert re.findall(r"strict (\w+)", output) == ["True"] * 5
