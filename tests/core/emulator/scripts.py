"""Commands as people write them for a machine with many GPUs. Nothing here knows of d2_syncbn."""

import argparse
import hashlib
import os
import random

import numpy as np
import torch
import torch.distributed as dist
from torch import nn


def train(local_rank, url="env://", world=-1, rank=None):
    if url != "env://" and rank is None:
        rank = local_rank
    dist.init_process_group("nccl", url, world_size=world, rank=-1 if rank is None else rank)
    assert torch.cuda.is_available()
    assert dist.get_backend() == "nccl"
    torch.backends.cudnn.benchmark = True
    torch.cuda.set_device(local_rank)
    device = torch.device("cuda", local_rank)
    model = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))
    model = nn.SyncBatchNorm.convert_sync_batchnorm(model).cuda(local_rank)
    model = nn.parallel.DistributedDataParallel(model, device_ids=[local_rank])
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
    drawn = [None] * dist.get_world_size()
    dist.all_gather_object(drawn, (random.random(), np.random.rand(), torch.rand(1).item()))
    for _ in range(3):
        x = torch.randn(12 // dist.get_world_size(), 3, device=f"cuda:{local_rank}")
        optimizer.zero_grad()
        model(x + torch.tensor(drawn[0]).to(device)).pow(2).mean().backward()
        optimizer.step()
    dist.barrier(device_ids=[local_rank])
    path = f"{os.environ['FOLDER']}/{dist.get_rank()}.pth"
    torch.save(model.state_dict(), path)
    state = torch.load(path, map_location=f"cuda:{local_rank}", weights_only=True)
    bits = hashlib.sha256(b"".join(v.cpu().numpy().tobytes() for v in state.values())).hexdigest()
    distinct = min(len(set(column)) for column in zip(*drawn))
    print(f"result {bits} {distinct} {torch.backends.cudnn.benchmark}\n", end="", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--url")
    parser.add_argument("--rank", type=int)
    args = parser.parse_args()
    if args.url is None:
        train(int(os.environ["LOCAL_RANK"]))
    elif args.rank is None:
        count = torch.cuda.device_count()
        torch.multiprocessing.spawn(train, (args.url, count), count)
    else:
        assert torch.cuda.device_count() == 1
        train(0, args.url, 3, args.rank)
