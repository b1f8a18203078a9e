"""Seeds, the command's processes, and --steps."""

import os
import re
import signal
import sys

import psutil
import pytest
from under_run import TORCHRUN, fingerprint, finish, start

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
TRAINING = """
import os, sys, torch
model = torch.nn.Linear(2, 1).cuda(int(os.environ.get("LOCAL_RANK", 0)))
if "RANK" in os.environ:
    torch.distributed.init_process_group("nccl")
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
try:
    for step in range(int(sys.argv[1])):
        model(torch.rand(2).to(next(model.parameters()))).backward()
        optimizer.step()
finally:
    print("has ended")
"""


def printed(code, seed=0, **env):
    output = finish(start(sys.executable, "-c", code, flags=("--seed", seed), **env))
    return re.findall(r"drew (\S+)", output)


def has_ended(process):
    try:
        return process.status() == "zombie"
    except psutil.NoSuchProcess:
        return True


def started_process(process):
    lines = (line for line in process.stdout if line.startswith("started"))
    return psutil.Process(int(next(lines).split()[1]))


def test_a_commands_own_seed_wins(device, tmp_path):
    code = f"""
import random, numpy
random.seed(42)
numpy.random.seed(42)
import torch
torch.default_generator.manual_seed(42)
torch.cuda.manual_seed_all(42)
torch.distributed.init_process_group("nccl", "file://{tmp_path}/store", world_size=1, rank=0)
print("drew", random.random() == random.Random(42).random())
print("drew", numpy.random.rand() == numpy.random.RandomState(42).rand())
print("drew", torch.initial_seed() == torch.cuda.initial_seed() == 42)"""
    assert printed(code, **NO_GPU if device == "cpu" else {}) == ["True"] * 3


def test_forked_children_draw_other_numbers_that_repeat():
    code = """
import os, random
random.random()
for _ in range(3):
    if os.fork() == 0:
        print("drew", random.random(), flush=True)
        os._exit(0)
    os.wait()"""
    first = printed(code, **NO_GPU)
    assert len(set(first)) == 3
    assert printed(code, **NO_GPU) == first
    assert not set(printed(code, 1, **NO_GPU)) & set(first)


def test_ranks_differ_although_they_drew_before_they_met(tmp_path):
    code = f"""
import os, random, numpy, torch
draw = lambda: (random.random(), numpy.random.rand(), torch.rand(1).item())
draw()
rank = int(os.fork() == 0)
torch.distributed.init_process_group("nccl", "file://{tmp_path}/store", world_size=2, rank=rank)
os.write(1, "".join(f"drew {{value}} " for value in draw()).encode())
torch.distributed.barrier()"""
    assert len(set(printed(code, **NO_GPU))) == 6


@pytest.mark.parametrize("number, status", [(signal.SIGUSR1, 9), (signal.SIGKILL, -9)])
def test_signals_are_passed_on_and_no_process_is_left(number, status):
    process = start("sh", "-c", "trap 'exit 9' USR1; setsid sleep 99 & echo started $!; wait")
    left = started_process(process)
    process.send_signal(number)
    finish(process, status)
    assert has_ended(left)


def test_a_kill_of_the_process_group_leaves_nothing():
    process = start("sh", "-c", "setsid sh -c 'echo started $$; exec sleep 99' & wait")
    left = started_process(process)
    os.killpg(process.pid, signal.SIGKILL)
    finish(process, -9)
    assert has_ended(left)


def test_a_job_in_the_background_finishes_and_a_server_is_not_waited_for(tmp_path):
    script = (
        f'sleep 99 >/dev/null 2>&1 & echo started $!; nohup $0 -c "$1" 3 >{tmp_path}/log 2>&1 &'
    )
    process = start("sh", "-c", script, sys.executable, TRAINING, **NO_GPU)
    server = started_process(process)
    output = finish(process)
    assert not has_ended(server)
    server.kill()
    assert "has ended" in (tmp_path / "log").read_text()
    assert fingerprint(output)


@pytest.mark.slow
@pytest.mark.parametrize("flag", ["-I", "-E", "-S", None])
def test_a_python_that_would_see_the_real_gpus_is_stopped(flag):
    code = f"import sys, time; sys.path += {sys.path}; import torch; time.sleep(99)"
    python = [sys.executable, flag] if flag else ["env", "PYTHONPATH=.", sys.executable]
    assert "would see the real GPUs" in finish(start(*python, "-c", code), 1)


@pytest.mark.slow
def test_steps_ends_a_command_with_the_weights_of_that_step(tmp_path):
    (tmp_path / "train.py").write_text(TRAINING)

    def run(steps, *flags):
        command = *TORCHRUN, "--nproc-per-node=2", tmp_path / "train.py", steps
        return finish(start(*command, flags=("--seed", 0, *flags), ranks=2, **NO_GPU))

    stopped = run(10**9, "--steps", 3)
    assert re.search(r"Took 3 step\(s\), [\d.e-]+ s a step.* [\d.]+ GiB on the host", stopped)
    assert "Traceback" not in stopped
    assert "has ended" not in stopped
    assert fingerprint(stopped) == fingerprint(run(3)) != fingerprint(run(4))


def test_steps_refuses_a_command_that_takes_none():
    assert "without a step" in finish(start("true", flags=("--steps", 1)), 1)


def test_a_shell_sees_the_variable_of_a_machine_with_that_many_gpus():
    assert "sees 0,1,2." in finish(start("sh", "-c", 'echo "sees $CUDA_VISIBLE_DEVICES."'))
