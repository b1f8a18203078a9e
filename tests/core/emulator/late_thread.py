"""Ends while gloo's thread waits for the GIL to free a tensor, as it may on a busy machine."""

import sys
import time

import torch
import torch.distributed as dist


class SlowToFree:
    """Lets other threads run while Python shuts down."""

    def __del__(self, sleep=time.sleep):
        sleep(0.3)


if __name__ == "__main__":
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    sys.setswitchinterval(100)
    size = 20_000_000  # the copy ends after the call has returned
    carrier = dist.group.WORLD.transport.carrier
    dist.all_gather([torch.empty(size)], torch.ones(size), carrier, async_op=True)
    end = time.monotonic() + 1
    while time.monotonic() < end:  # this holds the GIL
        pass
    slow = SlowToFree()
