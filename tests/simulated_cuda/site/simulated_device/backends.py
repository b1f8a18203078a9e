"""gloo and NCCL for the device's tensors. Both run on the real gloo."""

import _simulated_cuda as native
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from .runtime import nothing

_Gloo = c10d.ProcessGroupGloo


class ProcessGroupGloo(native.Relay):
    Options = _Gloo._Options

    def __init__(self, store, rank, size, timeout):
        super().__init__(_Gloo(store, rank, size, timeout=timeout), False)


class ProcessGroupNCCL(native.Relay):
    Options = type("Options", (), {})

    def __init__(self, store, rank, size, options):
        super().__init__(_Gloo(store, rank, size, timeout=options._timeout), True)

    _set_default_timeout = eager_connect_single_device = nothing


c10d.ProcessGroupGloo = ProcessGroupGloo
c10d.ProcessGroupNCCL = dist.ProcessGroupNCCL = ProcessGroupNCCL
c10d._NCCL_AVAILABLE = True
dist.Logger.set_construction_data_and_log = nothing  # it would cast our backend to gloo's class
c10d.default_pg_nccl_timeout = dist.constants.default_pg_timeout / 3
dist.constants.default_pg_nccl_timeout = c10d.default_pg_nccl_timeout
