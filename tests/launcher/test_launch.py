import atexit
import os
import weakref
from functools import partial
from pathlib import Path

import pytest
import torch
from commands import Command, free_port, torchrun, train_command
from detectors import ROOT, metrics, saved, tiny_config, tiny_options
from detectron2.utils import comm
from ranks import error_of, run_ranks
from reference import identical

from d2_syncbn import SYNC_GROUP_REGISTRY, build_sync_group, launch, new_sync_group
from d2_syncbn.compat import set_local_group
from d2_syncbn.launcher.cluster import first_host
from d2_syncbn.launcher.failure import Failure


def _report(folder):
    rank_info = comm.get_local_rank(), comm.get_local_size(), comm.all_gather(comm.get_rank())
    rank_info += tuple(
        os.environ[name] for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR")
    )
    world, path = weakref.ref(torch.distributed.group.WORLD), Path(folder, str(comm.get_rank()))
    atexit.register(
        lambda: path.write_text(f"{rank_info} {'freed' if world() is None else 'alive'}")
    )
    cycle = [world()]  # as a trainer's model keeps its group
    cycle.append(cycle)


@pytest.mark.slow
def test_launch_starts_cpu_ranks_which_free_their_group_before_python_shuts_down(tmp_path):
    launch(_report, 2, args=(tmp_path,), device="cpu")
    for n in range(2):
        assert (
            tmp_path / str(n)
        ).read_text() == f"({n}, 2, [0, 1], '{n}', '2', '{n}', '127.0.0.1') freed"


NODE = ("MODEL.SYNC_BN.GROUP", "Node")


@pytest.fixture(scope="module")
def in_pairs(shapes, tmp_path_factory):
    """What two machines of two ranks must give with Node groups."""
    folder = tmp_path_factory.mktemp("pairs")
    pairs = ("MODEL.SYNC_BN.GROUP", "Contiguous", "MODEL.SYNC_BN.GROUP_SIZE", 2)
    train_command(shapes, folder, *pairs, ranks=4).finish()
    assert "ranks=[0, 1]" in (folder / "log.txt").read_text()
    return saved(folder)


def check_machines(folder, expected):
    """Each machine has an OUTPUT_DIR of its own, as without a shared file system."""
    assert identical(saved(folder / "0"), expected)
    assert not list((folder / "1").glob("*.pth"))
    assert metrics(folder / "0")["bn_audit/differing_layers"] == 0


@pytest.mark.slow
def test_two_machines(shapes, tmp_path, in_pairs):
    def machines(*flags):
        flags += ("--num-machines", 2, "--dist-url", f"tcp://127.0.0.1:{free_port()}")
        return [
            train_command(shapes, tmp_path / str(n), *NODE, flags=(*flags, "--machine-rank", n))
            for n in range(2)
        ]

    for command in machines():
        command.finish()
    check_machines(tmp_path, in_pairs)
    for command in machines("--resume"):
        assert "Copy it to every machine" in command.finish(1).last_line
        assert "Traceback" not in command.output


def test_torchrun_on_two_machines(shapes, tmp_path, in_pairs):
    flags = ["--nnodes=2", "--nproc-per-node=2", "--master-addr=127.0.0.1", "--run-path"]
    flags += [f"--master-port={free_port()}", "--start-method=fork"]
    train = [ROOT / "tools/train_net.py", "--config-file", "demo_R_50_C4_narrow.yaml"]
    words = [[*train, *tiny_options(shapes, tmp_path / str(n)), *NODE] for n in range(2)]
    start = partial(Command, *flags, entry=torchrun, prepare=_one_thread)  # forks ignore OMP_*
    for command in [start(f"--node-rank={n}", *words[n]) for n in (0, 1)]:
        command.finish()
    check_machines(tmp_path, in_pairs)


@pytest.mark.parametrize("tasks", [4, 2], ids=["a-task-per-rank", "a-task-per-machine"])
def test_joining_a_job_through_slurms_variables(shapes, tmp_path, in_pairs, tasks):
    job = {"STEP_NUM_TASKS": tasks, "STEP_NUM_NODES": 2, "STEP_NODELIST": "127.0.0.[1-2]"}
    commands, port = [], str(free_port())
    for task in range(tasks):
        node, local = divmod(task, tasks // 2)
        variables = {**job, "PROCID": task, "NODEID": node, "LOCALID": local}
        env = {f"SLURM_{k}": str(v) for k, v in variables.items()} | {"MASTER_PORT": port}
        env["OMP_NUM_THREADS"] = "1"
        commands.append(
            train_command(shapes, tmp_path / str(node), *NODE, env=env, prepare=_one_thread)
        )
    for command in commands:
        command.finish()
    check_machines(tmp_path, in_pairs)


def _one_thread():
    torch.set_num_threads(1)


def test_slurm_node_lists():
    lists = ["gpu7", "gpu[03-05,09],x1", "a1,b[2-3]", "r[1-2]n[08-09]"]
    assert list(map(first_host, lists)) == ["gpu7", "gpu03", "a1", "r1n08"]


@SYNC_GROUP_REGISTRY.register()
def Lopsided(cfg):
    return new_sync_group(ranks=[[0, 1, 2], [3]])


def _warnings(rank):
    import logging.handlers

    handler = logging.handlers.BufferingHandler(9)
    logging.getLogger("detectron2").addHandler(handler)
    set_local_group(new_sync_group(2))
    counts = []
    for name in ("World", "Node", "Lopsided"):
        build_sync_group(tiny_config("", "", "MODEL.SYNC_BN.GROUP", name))
        counts.append(sum("straddles" in record.getMessage() for record in handler.buffer))
    bad = tiny_config("", "", "MODEL.SYNC_BN.GROUP", "Contiguous", "MODEL.SYNC_BN.GROUP_SIZE", 3)
    return counts, error_of(build_sync_group, bad)


def test_a_group_that_straddles_machines_unevenly_is_warned_of():
    for counts, error in run_ranks(4, _warnings):
        assert counts == [0, 0, 1]
        assert "GROUP_SIZE is 3, which does not divide 4" in error


def test_a_signal_without_a_name_is_reported_by_its_number():
    assert "killed by signal 35" in Failure.of_exit(-35, 1).summary
