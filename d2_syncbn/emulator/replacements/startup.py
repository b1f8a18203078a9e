"""What happens when a process of the command has imported torch."""

from types import ModuleType
from typing import Any

import torch.distributed as dist
from torch import nn

from ...core.exact.install import make_new_groups_exact
from ..options import current_options
from ..report import note_precise_bn
from . import seeds
from .determinism import keep_deterministic
from .entry_points import current_device_map, is_translating, replace_counts, replace_entry_points
from .generators import Generators, replace_generators
from .steps import watch_optimizers
from .tensors import translate_tensors
from .without_gpu import emulate_cuda_on_cpu


def _may_use_nccl(store: dist.Store, rank: int, size: int) -> bool:
    """Whether every rank, on every machine, has a GPU of its own, as NCCL needs."""
    # Processes that a shell has started may differ in nothing but their rank.
    seeds.extend_identity("rank", rank)
    visible = current_device_map().visible
    visible.update()
    has_enough = visible.count > 0 and not is_translating()
    store.set(f"d2_syncbn/has_enough/{rank}", str(int(has_enough)))
    return all(int(store.get(f"d2_syncbn/has_enough/{other}")) for other in range(size))


def patch_torch(torch: ModuleType) -> None:
    options = current_options()
    device_map = current_device_map()
    make_new_groups_exact(_may_use_nccl)
    replace_counts()
    if is_translating():
        generators = Generators(device_map)
        replace_generators(generators, device_map)
        replace_entry_points()
        translate_tensors(device_map, generators)
    if not options.gpus:
        emulate_cuda_on_cpu()
    seeds.patch_torch(torch)
    if options.deterministic:
        keep_deterministic()
    watch_optimizers(options)


def _precise_bn(model: nn.Module, data_loader: Any, num_iters: int = 200) -> None:
    from ...engine.hooks.audit import log_audit
    from ...precise_bn_hook import recalibrate

    note_precise_bn(current_options().reports)
    recalibrate(model, data_loader, num_iters)
    log_audit(model, None)


def patch_detectron2_hooks(hooks: ModuleType) -> None:
    if current_options().precise_bn:
        vars(hooks)["update_bn_stats"] = _precise_bn
