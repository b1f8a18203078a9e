"""Each launcher starts a process for each of SOLVER.VIRTUAL_RANKS."""

import os
import re
import signal
from functools import partial
from pathlib import Path

import jobs
import pytest
import torch
from commands import Command, free_port, torchrun, train_command
from detectors import ROOT, QuietTrainer, StockTrainer, saved, tiny_config, tiny_options, train
from detectron2.utils import comm
from detectron2.utils.events import EventStorage
from ranks import error_of, run_ranks
from reference import identical
from test_clusters import finish_soon, rank_infos, under_our_launcher, under_srun, under_torchrun

from d2_syncbn import SyncBNTrainer, build_test_loader, build_train_loader, launch
from d2_syncbn.cli.common import start_here
from d2_syncbn.engine.parallel import parallelize

THREE = ("SOLVER.VIRTUAL_RANKS", 3, "SOLVER.IMS_PER_BATCH", 3, "SOLVER.WARMUP_ITERS", 0)
FIVE = {"JOB_VIRTUAL_RANKS": "5"}


def two_agents(*job, env):
    master = ("--master-addr=127.0.0.1", f"--master-port={free_port()}")
    return under_torchrun(*job, flags=lambda n: (*master, f"--node-rank={n}"), env=env)


@pytest.mark.parametrize("start", [under_our_launcher, under_srun, two_agents])
def test_each_machine_or_task_starts_its_share(start):
    commands = start("tell_place", env=FIVE)
    shares = [re.findall(r"rank (\d) of 5", command.finish().output) for command in commands]
    assert [sorted(share) for share in shares] == [["0", "1", "2"], ["3", "4"]]


@pytest.mark.slow
@pytest.mark.parametrize("start", [under_our_launcher, under_srun, two_agents])
def test_a_main_function_that_asks_for_ranks_starts_again(start):
    outputs = [command.finish().output for command in start("ask_for_three", env={})]
    assert [output.count("the ranks sum to 6") for output in outputs] == [2, 1]


def test_a_tasks_ranks_take_its_gpu(device):
    flags = ("--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2")
    env = FIVE | {"JOB_DEVICE": device}
    script = ("--start-method=fork", "--run-path") if device == "cpu" else ()
    words = (*flags, *script, jobs.__file__, 1, 1, 0, "auto", "tell_place")
    second = 1 if device == "cpu" else 1 % torch.cuda.device_count()
    expected = [(0, 0, "gloo")] * 3 + [(second, second, "gloo")] * 2
    assert rank_infos(Command(*words, entry=torchrun, env=env)) == expected


@pytest.mark.parametrize("start", [under_srun, two_agents])
def test_a_dead_rank_ends_every_task(start):
    commands = start("fail", 4, "SIGKILL", env=FIVE)
    finish_soon(commands, [1, 1])
    assert "Rank 4 died" in commands[0].output
    assert "Rank 4 failed first: it was killed by SIGKILL" in commands[1].output


@pytest.mark.parametrize(
    "number, statuses", [(signal.SIGUSR1, [75, 75]), (signal.SIGKILL, [1, -signal.SIGKILL])]
)
def test_a_signal_to_one_task_reaches_all_ranks(number, statuses):
    commands = under_srun("wait_for_a_stop", env=FIVE)
    for command in commands:
        command.wait_for("the ranks sum to 15")
    os.kill(commands[1].pid, number)
    assert all(command.finish(status, timeout=30) for command, status in zip(commands, statuses))


@pytest.fixture(scope="module")
def on_one_gpu(shapes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("one")
    output = train_command(shapes, folder, *THREE, ranks=1).finish().output
    assert "Starting again" not in output
    assert "Ranks: 3" in output
    return saved(folder)


def test_train_under_torchrun_with_fewer_processes(shapes, tmp_path, on_one_gpu):
    flags = ("--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2")
    flags += ("--start-method=fork", "--run-path", ROOT / "tools/train_net.py")
    words = ("--config-file", "demo_R_50_C4_narrow.yaml", *tiny_options(shapes, tmp_path), *THREE)
    output = Command(*flags, *words, entry=torchrun).finish().output
    assert identical(saved(tmp_path), on_one_gpu)
    assert "Starting again" not in output


def _script(data, output):
    train(tiny_config(data, output, *THREE), False, SyncBNTrainer)


def _launch(argv):
    launch(_script, 1, args=tuple(argv), device="cpu")


@pytest.mark.slow
def test_a_script_with_our_trainer_and_launch_needs_only_the_key(shapes, tmp_path, on_one_gpu):
    output = Command(shapes, tmp_path, entry=_launch).finish().output
    assert identical(saved(tmp_path), on_one_gpu)
    assert output.count("Starting again") == 1


class OwnStep(QuietTrainer):
    def run_step(self):
        loss = sum(self.model(next(self._trainer._data_loader_iter)).values())
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()


def _own_step(data, output):
    train(tiny_config(data, output, *THREE, "DATASETS.TEST", ()), False, OwnStep)


def _own_loop(data, output):
    """As detectron2's plain_train_net.py."""
    cfg = tiny_config(data, output, *THREE)
    torch.manual_seed(comm.get_rank())
    model = parallelize(SyncBNTrainer.build_model(cfg), "DDP")
    optimizer = SyncBNTrainer.build_optimizer(cfg, model)
    with EventStorage():
        for _, batch in zip(range(2), build_train_loader(cfg)):
            optimizer.zero_grad()
            sum(model(batch).values()).backward()
            optimizer.step()
    assert comm.get_world_size() == 3
    if comm.is_main_process():
        output.mkdir()
        torch.save({"model": model.state_dict()}, output / "model_final.pth")


def _start(argv):
    name, data, output, gpus = argv
    start_here(globals()[name], (data, Path(output)), int(gpus))


@pytest.mark.parametrize("main", ["_own_step", "_own_loop"])
@pytest.mark.slow
def test_a_step_or_a_loop_of_ones_own_simply_works(shapes, tmp_path, main):
    for gpus in (2, 3):
        output = Command(main, shapes, tmp_path / str(gpus), gpus, entry=_start).finish().output
        assert ("Starting again" in output) == (gpus == 2)
    assert identical(saved(tmp_path / "2")["model"], saved(tmp_path / "3")["model"])


def _without_our_launcher(rank, data, output):
    cfg = tiny_config(data, output, *THREE)
    return [error_of(trainer, cfg) for trainer in (QuietTrainer, StockTrainer)]


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_trainer_without_our_launcher_is_shown_the_call(shapes, tmp_path, ranks):
    run = partial(run_ranks, ranks) if ranks > 1 else lambda f, *args: [f(0, *args)]
    for errors in run(_without_our_launcher, shapes, tmp_path):
        assert all("d2_syncbn.launch(main, num_gpus, args=(cfg,))" in error for error in errors)
    assert not list(tmp_path.iterdir())


def test_a_main_function_that_cannot_be_pickled_gets_the_way_out(shapes, tmp_path):
    cfg = tiny_config(shapes, tmp_path, *THREE)
    assert "top of a module" in error_of(launch, lambda: QuietTrainer(cfg), 1, device="cpu")


@pytest.mark.parametrize(
    "count, cause", [(1000, "1000 ranks cannot share"), (-1, "0 or more"), (1, "at most 1 GPU")]
)
def test_a_wrong_number_is_refused_before_it_starts(shapes, tmp_path, count, cause):
    command = train_command(shapes, tmp_path, "SOLVER.VIRTUAL_RANKS", count).finish(1, timeout=30)
    assert cause in command.last_line


def _worker_of(record):
    return os.getpid()


def _count_workers(workers):
    options = {"mapper": _worker_of, "num_workers": workers}
    records = [{"width": 1, "height": 1}] * 24
    batches = build_train_loader(records, total_batch_size=3, **options)
    used = [
        {next(batches)[0] for _ in range(8)},
        {b[0] for b in build_test_loader(records, **options)},
    ]
    counts = comm.all_gather([len(pids - {os.getpid()}) for pids in used])
    if comm.is_main_process():
        print(counts)


def _start_counting(argv):
    start_here(_count_workers, (int(argv[1]),), int(argv[0]), virtual_ranks=3)


@pytest.mark.parametrize("gpus, workers", [(1, 2), (2, 2), (1, 0)])
def test_a_virtual_rank_has_the_workers_of_a_real_one(gpus, workers):
    last = Command(gpus, workers, entry=_start_counting).finish().last_line
    assert last == str([[workers, workers]] * 3)
