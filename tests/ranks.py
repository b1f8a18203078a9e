"""Real ranks for tests, forked from a server that has already imported torch."""

import multiprocessing
import os
import pickle
import sys
import tempfile
import time
import traceback
import warnings
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

if sys.platform == "linux":
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
CONTEXT = multiprocessing.get_context("forkserver")
# Older versions of Python do not give the server our sys.path.
_PATHS = [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, _PATHS))
CONTEXT.set_forkserver_preload(["preload"])


def _backend(device, rank, world):
    """NCCL if each rank has a GPU of its own. Otherwise ranks share GPUs, which needs gloo."""
    if device == "cpu":
        return "gloo"
    torch.cuda.set_device(rank % torch.cuda.device_count())
    return "nccl" if torch.cuda.device_count() >= world else "gloo"


def _rank_main(function, rank, world, folder, args, device, filters):
    warnings.resetwarnings()
    warnings.filters.extend(filters)  # so that pytest's -W reaches the ranks
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    try:
        url, timeout = f"file://{folder}/store", timedelta(seconds=90)
        backend = _backend(device, rank, world)
        dist.init_process_group(backend, url, timeout, world_size=world, rank=rank)
        outcome = True, function(rank, *args)
    except BaseException:
        outcome = False, traceback.format_exc()
    Path(folder, f"{rank}.partial").write_bytes(pickle.dumps(outcome))
    Path(folder, f"{rank}.partial").rename(Path(folder, str(rank)))
    time.sleep(600)  # leaving early would break a slower rank's last collective


def run_ranks(world, function, *args, timeout=180, device="cpu"):
    """Every rank's ``function(rank, *args)``. An error or a hang on any rank fails the test.

    With ``device="cuda"``, each rank's current device is its own GPU if there are enough.
    """
    with tempfile.TemporaryDirectory() as folder:
        shared = (world, folder, args, device, warnings.filters)
        processes = [
            CONTEXT.Process(target=_rank_main, args=(function, rank, *shared))
            for rank in range(world)
        ]
        results, deadline = {}, time.monotonic() + timeout
        try:
            for process in processes:
                process.start()
            while len(results) < world:
                assert time.monotonic() < deadline, f"only ranks {list(results)} finished"
                for rank in set(range(world)) - set(results):
                    assert processes[rank].is_alive(), f"rank {rank} died"
                    if Path(folder, str(rank)).exists():
                        ok, results[rank] = pickle.loads(Path(folder, str(rank)).read_bytes())
                        assert ok, f"rank {rank} raised:\n{results[rank]}"
                time.sleep(0.02)
        finally:
            for process in processes:
                if process.pid:
                    process.kill()
                    process.join()
    return [results[rank] for rank in range(world)]


def error_of(function, *args, **kwargs):
    """The message of the error that the call raises, for a rank to hand to the parent."""
    try:
        function(*args, **kwargs)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return "no error"
