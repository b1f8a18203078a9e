"""The fingerprint of `run` covers all that was trained, and a failed run has none."""

import re
import sys

import pytest
from under_run import fingerprint, finish, start

pytestmark = pytest.mark.slow
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
PRELUDE = """
import os, sys, torch
def new(lr=0.1, **options):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2, affine=False))
    return model, torch.optim.SGD(model.parameters(), lr, **options)
def step(model, optimizer):
    optimizer.zero_grad()
    model(torch.randn(4, 2)).exp().sum().backward()
    optimizer.step()
"""


def run(code, *flags, status=0):
    process = start(sys.executable, "-c", PRELUDE + code, flags=("--seed", 0, *flags), **NO_GPU)
    return finish(process, status)


def test_a_step_that_a_fused_optimizer_skips_does_not_count():
    code = """
model, optimizer = new({lr}, fused=True)
scaler = torch.amp.GradScaler("cpu")
for number in range(9):
    optimizer.zero_grad()
    loss = model(torch.randn(4, 2)).exp().sum()
    scaler.scale(loss * (torch.inf if number < 3 else 1)).backward()
    scaler.step(optimizer)
    scaler.update()
    print("done", number)"""
    first, second = (run(code.format(lr=lr), "--steps", 3) for lr in (0.1, 0.2))
    assert re.findall(r"done (\d)", first)[-1] == "4"
    assert fingerprint(first) != fingerprint(second)


def test_runs_that_differ_in_their_statistics_alone_differ():
    code = """
def main():
    model, optimizer = new()
    model[1].momentum = {}
    step(model, optimizer)
main()"""
    assert fingerprint(run(code.format(0.1))) != fingerprint(run(code.format(0.2)))


def test_the_first_of_two_models_that_are_trained_in_turn_counts():
    code = "for lr in ({}, 0.1): step(*new(lr))"
    assert fingerprint(run(code.format(0.1))) != fingerprint(run(code.format(0.2)))


def test_it_says_that_an_optimizer_has_not_stepped():
    code = """
critic, generator = new(), new()
while True:
    for _ in range(5):
        step(*critic)
    step(*generator)"""
    assert "An optimizer (SGD) has not applied a step" in run(code, "--steps", 3)
    assert "has not applied" not in run(code, "--steps", 6)


SPAWNING = """
def train(rank, url):
    torch.distributed.init_process_group("nccl", url, world_size=2, rank=rank)
    parts = new()
    try:
        for number in range(int(os.environ["STEPS"])):
            step(*parts)
            assert not (number == 2 and "FAIL" in os.environ), "failed on purpose"
    finally:
        print("has ended", flush=True)

if __name__ == "__main__":
    torch.multiprocessing.spawn(train, (sys.argv[1],), 2)
"""


def test_under_spawn_each_rank_reports_once_and_runs_nothing_afterwards(tmp_path):
    (tmp_path / "train.py").write_text(PRELUDE + SPAWNING)
    command = sys.executable, tmp_path / "train.py", f"file://{tmp_path}/store"
    output = finish(start(*command, flags=("--steps", 2), ranks=2, STEPS="99", **NO_GPU))
    assert "of 2 ranks is" in output
    assert "has ended" not in output


@pytest.mark.parametrize("ending", ["1 / 0", "raise SystemExit(3)", "os._exit(3)"])
def test_a_job_whose_failure_the_shell_hides_gives_no_fingerprint(ending):
    code = f"{PRELUDE}step(*new())\n{ending}"
    output = finish(start("sh", "-c", '$0 -c "$1" & wait', sys.executable, code, **NO_GPU), 1)
    assert "failed in training, so there is no fingerprint" in output


@pytest.mark.parametrize("is_restarted", [False, True])
def test_spawned_ranks_that_fail_must_be_restarted_and_finish(tmp_path, is_restarted):
    (tmp_path / "train.py").write_text(PRELUDE + SPAWNING)
    script = "FAIL=1 $0 $1 file://$2/first & wait"
    script += "; $0 $1 file://$2/second" if is_restarted else ""
    command = "sh", "-c", script, sys.executable, tmp_path / "train.py", tmp_path
    output = finish(start(*command, ranks=2, STEPS="4", **NO_GPU), int(not is_restarted))
    assert ("of 2 ranks is" in output) == is_restarted
