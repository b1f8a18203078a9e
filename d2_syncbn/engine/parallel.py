"""Wrapping a model in DDP or FSDP, and moving state between sharded and ordinary tensors."""

from copy import copy
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from detectron2.engine import create_ddp_model
from detectron2.modeling import ResNetBlockBase
from torch import Tensor, nn

from .. import compat
from ..compat import machines
from ..core.comm.collectives import all_gather_objects, get_rank, get_world_size, quiet_gloo
from ..core.errors import InputError, format_list
from ..core.exact.tree import mean_of


def device_of(model: nn.Module) -> torch.device:
    return next(model.parameters()).device


def use_device(device: torch.device) -> None:
    """Start CUDA on ``device`` if that is a GPU, so that seeds reach its generator."""
    if device.type == "cuda":
        given = torch.cuda.current_device()
        index = given if device.index is None else device.index
        check_own_gpus(all_gather_objects((index, given)), machines())
        torch.cuda.set_device(index)


def check_own_gpus(indices: list[tuple[int, int]], by_machine: list[list[int]]) -> None:
    """``indices`` has each rank's GPU as its model has it, and as its launcher gave it."""
    for ranks in by_machine:
        pairs = [indices[rank] for rank in ranks]
        used = {of_model for of_model, _ in pairs}
        given = {of_launcher for _, of_launcher in pairs}
        if len(used) < len(given):
            raise InputError(
                f"MODEL.DEVICE puts the ranks {format_list(ranks, 8)} on GPU {format_list(used)}. "
                "Set it to 'cuda', and choose the GPUs with CUDA_VISIBLE_DEVICES."
            )


def parallelize(
    model: nn.Module, mode: str, *, virtual: bool = False, **ddp_options: Any
) -> nn.Module:
    """Wrap the model for "DDP" or "FSDP". Every rank must call this, before the optimizer.

    Args:
        virtual: average as virtual ranks do, which lets each leave any parameter unused.
    """
    device = device_of(model)
    if get_world_size() == 1:
        return model
    if mode == "FSDP":
        return _shard(model)
    defaults: dict[str, Any] = {
        "broadcast_buffers": False,
        "device_ids": None if device.type == "cpu" else [device],
    }
    if not virtual:
        return create_ddp_model(model, **{**defaults, **ddp_options})
    _spend_unused_parameters_warning(device)
    ours = {"find_unused_parameters": True, "fp16_compression": False}
    defaults["gradient_as_bucket_view"] = True  # which saves each rank a copy of the gradients
    wrapped = create_ddp_model(model, **{**defaults, **ddp_options, **ours})
    wrapped.register_comm_hook([], _average_at_the_end)
    return wrapped


def _average_at_the_end(
    waiting: list[tuple[Tensor, torch.futures.Future[Tensor]]], bucket: dist.GradBucket
) -> torch.futures.Future[Tensor]:
    """DDP's communication hook. It sums and then divides, where DDP itself divides first.

    A rank that leaves a parameter unused fills its buckets at other moments than the others. They
    are all sent after the last, so that none can meet the collective of a synced layer.
    """
    future: torch.futures.Future[Tensor] = torch.futures.Future()
    waiting.append((bucket.buffer(), future))
    if bucket.is_last():
        for gradients, promised in waiting:
            dist.all_reduce(gradients)
            promised.set_result(mean_of(gradients, get_world_size(), out=gradients))
        waiting.clear()
    return future


@cache
def _spend_unused_parameters_warning(device: torch.device) -> None:
    """Trigger, in silence, DDP's one warning that ``find_unused_parameters`` has found none.

    We set that option, so the user could not act on the warning.
    """
    layer = nn.Linear(1, 1, device="meta").to_empty(device=device)
    with quiet_gloo(stream=2), torch.enable_grad():
        wrapped = nn.parallel.DistributedDataParallel(layer, find_unused_parameters=True)
        wrapped(layer.bias.detach()).sum().backward()


def _shard(model: nn.Module) -> nn.Module:
    """Apply FSDP, with one unit for each residual block and one for the rest.

    Mixed precision is left to autocast, as under DDP, so parameters and BN statistics stay fp32.
    """
    from torch.distributed.device_mesh import DeviceMesh

    fully_shard = compat.fully_shard()
    for parameter in model.parameters():  # ranks were seeded differently; DDP does this itself
        dist.broadcast(parameter.detach(), 0)
    # torch's default mesh would use NCCL also in a script's own gloo world.
    mesh = DeviceMesh.from_group(dist.group.WORLD, device_of(model).type)  # type: ignore[arg-type]
    blocks = [module for module in model.modules() if isinstance(module, ResNetBlockBase)]
    for block in reversed(blocks):
        fully_shard(block, mesh=mesh)
    # Said explicitly, since the root would otherwise stay gathered after a forward without grad.
    fully_shard(model, mesh=mesh, reshard_after_forward=True)
    model.register_load_state_dict_pre_hook(_shard_loaded_parameters)
    return model


def is_shard(value: object) -> bool:
    return isinstance(value, Tensor) and hasattr(value, "full_tensor")


def shard_like(full: Any, parameter: Any) -> Any:
    """This rank's shard of ``full`` if the parameter is sharded, and otherwise ``full`` itself."""
    if not is_shard(parameter) or is_shard(full):
        return full
    if not isinstance(full, Tensor) or full.shape != parameter.shape:  # such as Adam's step
        return full
    from torch.distributed.tensor import distribute_tensor

    mesh = parameter.device_mesh
    placements = parameter.placements
    return distribute_tensor(full.to(parameter.device), mesh, placements, src_data_rank=None)


def _shard_loaded_parameters(model: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for name, parameter in model.named_parameters(prefix[:-1], remove_duplicate=False):
        if name in state:
            state[name] = shard_like(state[name], parameter)


def unshard(value: Any) -> Any:
    """Gather the shards in nested state on rank 0. If it has any, every rank must call this."""
    if is_shard(value):
        full = value.full_tensor()
        return full.to("cpu", copy=True) if get_rank() == 0 else None
    if isinstance(value, dict):
        result = copy(value)  # keeps a state dict's _metadata
        for key, item in value.items():
            result[key] = unshard(item)
        return result
    return [unshard(item) for item in value] if isinstance(value, list) else value
