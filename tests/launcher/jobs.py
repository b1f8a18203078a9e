"""Small jobs without a model, for the launcher's tests. torchrun runs this file as a script."""

import ctypes
import os
import signal
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from d2_syncbn.core.comm.groups import require_virtual_ranks
from d2_syncbn.core.errors import InputError
from d2_syncbn.data.workers import ShieldedLoader
from d2_syncbn.launcher.failure import Preempted, RankError, StopRequest
from d2_syncbn.launcher.launch import start
from d2_syncbn.launcher.rank import Task


def meet():
    total = torch.tensor([dist.get_rank() + 1])
    dist.all_reduce(total)
    print(f"the ranks sum to {total.item()}", flush=True)


def ask_for_three():
    require_virtual_ranks(3)
    meet()


def block():
    """Wait as in an NCCL collective: in C, for ever, while the trainer handles stop signals."""
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    with StopRequest().listening():
        while True:
            ctypes.CDLL(None).pause()


def fail(victim, how):
    """One rank fails, and the others never notice by themselves."""
    meet()
    if dist.get_rank() != int(victim):
        block()
    time.sleep(0.2)
    print(f"failing at {time.time()}", flush=True)
    if how == "reset":
        raise ConnectionResetError(104, "Connection reset by peer")
    if how == "timeout":
        raise TimeoutError("the download timed out")
    if how == "assert":  # NCCL's watchdog aborts the process soon after a CUDA error
        threading.Timer(0.25, os.kill, [os.getpid(), signal.SIGKILL]).start()
        raise RuntimeError("CUDA error: device-side assert triggered\nCompile with DSA.")
    if how == "input":
        next(iter(ShieldedLoader([0], num_workers=1, collate_fn=_refuse)))
    os.kill(os.getpid(), getattr(signal, how))


def _refuse(batch):
    raise InputError("The batch is bad. Fix it.")


def fail_while_the_other_sets_up_a_group():
    meet()
    if dist.get_rank() == 0:
        dist.new_group()  # this waits inside the store's client
    time.sleep(0.2)
    os.kill(os.getpid(), signal.SIGKILL)


def fail_once(marker):
    is_first_attempt = not Path(marker).exists()
    meet()
    if is_first_attempt:
        if dist.get_rank() == 0:
            time.sleep(600)
        Path(marker).touch()
        os.kill(os.getpid(), signal.SIGKILL)
    print("finished after a restart", flush=True)


def outlast_the_others(seconds):
    """Rank 0 holds the GIL after the others have finished, as when it scores a large data set."""
    meet()
    if dist.get_rank() == 0:
        ctypes.PyDLL(None).sleep(int(seconds))


def tell_place():
    from detectron2.utils import comm

    meet()
    gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else comm.get_local_rank()
    rank_info = (
        dist.get_rank(),
        dist.get_world_size(),
        comm.get_local_rank(),
        gpu,
        dist.get_backend(),
    )
    print("rank {} of {} has the local rank {} and GPU {}, over {}\n".format(*rank_info), end="")


def wait_for_a_stop():
    stop = StopRequest()
    with stop.listening():
        meet()
        stop.set_all_saved(True)
        time.sleep(600)


def main(argv):
    """``RANKS MACHINES MACHINE URL JOB ARGUMENT...``.

    JOB_TIMEOUT is the timeout in seconds, JOB_GPUS the number of GPUs that the ranks share, and
    JOB_VIRTUAL_RANKS the number that a config would give.
    """
    ranks, machines, machine, url, job, *arguments = argv
    timeout = timedelta(seconds=int(os.environ.get("JOB_TIMEOUT", 1800)))
    task = Task(globals()[job], tuple(arguments), os.environ.get("JOB_DEVICE", "cpu"), timeout)
    split = {"gpus": int(ranks)}
    if "JOB_GPUS" in os.environ:
        split = {"gpus": int(os.environ["JOB_GPUS"]), "ranks": int(ranks)}
    try:
        start(
            task,
            machines=int(machines),
            machine=int(machine),
            url=url,
            start_method="fork" if task.device == "cpu" else "spawn",
            virtual_ranks=int(os.environ.get("JOB_VIRTUAL_RANKS", 0)),
            **split,
        )
    except (InputError, RankError) as error:
        return str(error)
    except Preempted as stop:
        return stop.code


if __name__ == "__main__":
    import jobs  # under its own name, by which a spawned rank finds the job

    status = jobs.main(sys.argv[1:])
    if status:
        sys.exit(status)
