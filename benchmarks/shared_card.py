"""The host's time and the copied bytes of a ResNet-50 under ``d2-syncbn run``, on null GPUs.

Their kernels compute nothing, so torch's allocators and all of its host code are real, and no time
of a GPU is measured. This file is also the training script, which needs only torchvision.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).parents[1]
CONTEXT_MIB = 460
RANKS = 4
MIB = 2**20


class Figures(NamedTuple):
    """Those of a rank's last step, apart from the peak. Sizes are in MiB."""

    peak: float
    copied: float
    batches: int
    syncs: int
    seconds: float


def _train(norm: str, steps: int, folder: str) -> None:
    import nullgpu
    import torch
    import torch.distributed as dist
    from torchvision.models import resnet50

    from d2_syncbn.core.memory.sharing import current_shared_gpu

    nullgpu.take_masks_as_true()
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    with torch.device("meta"):
        model = resnet50()
    if norm == "synced":
        model = torch.nn.SyncBatchNorm.convert_sync_batchnorm(model)
    is_timed = norm == "timed"  # its collectives are left out
    model = model.to_empty(device="cuda")
    wrapped = torch.nn.parallel.DistributedDataParallel(model, broadcast_buffers=not is_timed)
    wrapped.require_backward_grad_sync = not is_timed
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
    card = current_shared_gpu()

    def counts() -> list[int]:
        syncs = nullgpu.counters()["device_syncs"]
        return [card.offloader.copied, card.offloader.batches, syncs] if card else [0, 0, syncs]

    seconds = []
    for _ in range(steps):
        before = counts()
        start = time.process_time()
        loss = wrapped(torch.empty(32, 3, 224, 224, device="cuda")).sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        seconds.append(time.process_time() - start)
    copied, batches, syncs = (now - old for now, old in zip(counts(), before))
    peak = torch.cuda.max_memory_reserved()
    figures = Figures(peak / MIB, copied / MIB, batches, syncs, statistics.median(seconds))
    Path(folder, str(dist.get_rank())).write_text(json.dumps(figures))
    dist.destroy_process_group()


def measure(
    norm: str, card_mib: float, *, ranks: int = RANKS, steps: int = 3, is_plain: bool = False
) -> list[Figures]:
    """Each rank's figures on a card with that much memory beside the contexts.

    Args:
        is_plain: give each rank a card of its own, and run without ``d2-syncbn run``.
    """
    python = [str(ROOT / "run"), "python", "--null-gpus", str(ranks if is_plain else 1)]
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    run = ["-m", "d2_syncbn", "run", "--num-ranks", str(ranks), "--"]
    run.append(str(ROOT / ".venv-cuda/bin/python"))
    sizes = {"CARD": card_mib + ranks * CONTEXT_MIB, "CONTEXT": CONTEXT_MIB, "COPY_LIMIT": 0.25}
    env = os.environ | {f"NULLGPU_{name}_MIB": str(size) for name, size in sizes.items()}
    with tempfile.TemporaryDirectory() as folder:
        script = [f"--nproc-per-node={ranks}", __file__, norm, str(steps), folder]
        command = [*python, *([] if is_plain else run), *torchrun, *script]
        result = subprocess.run(command, env=env, capture_output=True, text=True)
        if result.returncode:
            raise RuntimeError(result.stdout + result.stderr)
        return [Figures(*json.loads(path.read_text())) for path in Path(folder).iterdir()]


def _copies(norm: str, share: float) -> list[Any]:
    peak = measure(norm, 80_000, ranks=2, is_plain=True)[0].peak
    worst = max(measure(norm, share * RANKS * peak), key=lambda figures: figures.copied)
    return [norm, f"{peak:.0f}", share, f"{worst.copied:.0f}", worst.batches, worst.syncs]


def run(args: argparse.Namespace) -> None:
    from .report import Timing, show

    headers = ["BN", "a rank's peak, MiB", "card over the ranks' peaks", "copied in a step, MiB"]
    rows = [_copies("local", 0.48), _copies("synced", 0.78)]
    show(f"{RANKS} ranks on one null GPU", [*headers, "batches", "host syncs"], rows)
    times: dict[bool, list[float]] = {True: [], False: []}
    for _ in range(3):
        for is_plain, rounds in times.items():
            ranks = measure("timed", 80_000, ranks=2, steps=100, is_plain=is_plain)
            rounds.append(max(figures.seconds for figures in ranks))
    plain, shared = (Timing(rounds) for rounds in times.values())
    row = [f"{1000 * plain.median:.1f}", shared.over(plain)]
    show("The host's time for a step when all fits", ["plain DDP, ms", "time under run"], [row])


if __name__ == "__main__":
    _train(sys.argv[1], int(sys.argv[2]), sys.argv[3])
