"""A turn is only advice, so nothing that a rank does with it can hold the others up."""

import os
import signal
import time
from datetime import timedelta
from itertools import pairwise

import pytest
import torch
import torch.distributed as dist
from on_a_card import LARGE, counts, images, network, on_card, train

from d2_syncbn.core.memory.sharing import current_shared_gpu

pytestmark = [pytest.mark.gpu, pytest.mark.simulated]


@pytest.fixture(scope="module")
def small():
    return 0.4 * on_card(LARGE, train, "local")[1]


def _meeting_elsewhere(rank, folder, way):
    """Each rank waits for all, with the turn and with its activations."""
    model = network()
    dist.all_reduce(torch.ones(1).cuda())
    loss = model(images()).sum()
    has_turn = current_shared_gpu().has_turn
    store = dist.distributed_c10d._get_default_store()
    if way == "store":
        store.set(f"here {rank}", "")
        store.wait([f"here {other}" for other in range(4)])
    else:
        (folder / str(rank)).touch()
        while len(list(folder.iterdir())) < 4:
            if way == "sleeping":
                time.sleep(0.01)
    loss.backward()
    return has_turn


@pytest.mark.parametrize(
    "way", ["sleeping", "store", pytest.param("spinning", marks=pytest.mark.slow)]
)
def test_a_rank_may_wait_for_the_others_while_it_has_the_turn(small, tmp_path, way):
    assert on_card(1.5 * small, _meeting_elsewhere, tmp_path, way, timeout=90)[0] == [True] * 4


def _losing_the_holder(rank, folder):
    model = network()
    dist.all_reduce(torch.ones(1).cuda())
    if rank == 0:
        model(images())
        assert current_shared_gpu().has_turn
        (folder / "frozen").touch()
        if os.fork() == 0:  # the test needs this rank's result in the end
            while len(list(folder.iterdir())) < 4:
                time.sleep(0.05)
            os.kill(os.getppid(), signal.SIGCONT)
            os._exit(0)
        os.kill(os.getpid(), signal.SIGSTOP)
        return 1
    while not (folder / "frozen").exists():
        time.sleep(0.01)
    model(images())
    (folder / str(rank)).touch()
    return counts().turns


def test_the_others_go_on_when_the_holder_is_dead_or_frozen(small, tmp_path):
    assert all(on_card(2 * small, _losing_the_holder, tmp_path, timeout=60)[0])


def _busy(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        torch.ones(8, device="cuda")


def _slow_steps(rank):
    """Each step takes longer than the timeout, and rank 0 waits for three of them."""
    model = network()
    model[-1].register_forward_hook(lambda *args: _busy(2.5))
    group = dist.new_group(timeout=timedelta(seconds=2))
    wrapped = torch.nn.parallel.DistributedDataParallel(model, process_group=group)
    wrapped(images()).sum().backward()
    return counts().turns


@pytest.mark.slow
def test_waiting_for_turns_does_not_count_against_a_collectives_timeout(small):
    assert all(on_card(small, _slow_steps)[0])


def _long_evaluation(rank):
    model = network().eval()
    model[-1].register_forward_hook(lambda *args: _busy(0.1))
    dist.all_reduce(torch.ones(1).cuda())
    ends = []
    with torch.no_grad():
        for _ in range(30):
            model(images(side=96))
            ends.append(time.monotonic())
    return ends


@pytest.mark.slow
def test_ranks_that_never_meet_keep_pace_with_each_other():
    """So no wait of the command's own gets longer, whatever it waits with."""
    ranks, _ = on_card(7 << 20, _long_evaluation)
    first_to_finish = min(ends[-1] for ends in ranks)
    all_ends = [end for ends in ranks for end in ends]
    assert sum(end > first_to_finish for end in all_ends) < 30  # 3 s of batches of 0.1 s
    waits = [pair for ends in ranks for pair in pairwise(ends)]
    passing = [sum(start < end < stop for end in all_ends) for start, stop in waits]
    assert max(passing) <= 15  # one turn of five batches for each other rank
