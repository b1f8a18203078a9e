"""What ``d2-syncbn run`` costs a plain DDP script. `virtual` starts this module under it."""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torchvision.models import resnet50

from d2_syncbn.core.comm.collectives import PLAIN

from . import thin
from .common import interleaved, show


def main() -> None:
    dist.init_process_group("gloo")
    batches = [torch.randn(2, 3, 192, 192)]
    plain_group = dist.new_group(backend="gloo", group_desc=PLAIN)
    replaced = thin.stepper(DistributedDataParallel(resnet50()), batches)
    on_gloo = thin.stepper(DistributedDataParallel(resnet50(), process_group=plain_group), batches)

    def plain() -> None:
        with torch._C.DisableTorchFunction():  # which leaves out the translation of devices
            on_gloo()

    times = interleaved({"under run": replaced, "plain": plain}, 21)
    if dist.get_rank() == 0:
        row = [f"{1000 * times['plain'].median:.0f}", times["under run"].over(times["plain"])]
        title = f"torchvision's ResNet-50 on {dist.get_world_size()} ranks"
        show(title, ["plain DDP, ms", "time under run"], [row])
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
