"""torch's functions that take or give a GPU's number, apart from those of tensors."""

import inspect
from collections.abc import Callable
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ...core.uncompiled import keep_uncompiled
from ..options import current_options
from .classes import replace_streams_and_events, replace_tensor_types
from .device_map import DeviceMap, UsageStrength, as_device
from .patching import as_user_code, called_by_user_code, replace
from .visible import VisibleDevices

# The names of arguments that hold a device, or a list of them.
ARGUMENTS = """device device_id device_ids device_index devices output_device peer_device
target_device target_gpus""".split()  # noqa: SIM905
# These spread one process's work over several GPUs, and torch would take those for one.
_SPREADING = """nn.parallel.data_parallel nn.parallel.replicate nn.parallel.scatter
nn.parallel.parallel_apply cuda.comm.broadcast cuda.comm.broadcast_coalesced cuda.comm.scatter"""


_device_map: list[DeviceMap] = []  # Dynamo would trace through functools.cache


def current_device_map() -> DeviceMap:
    if not _device_map:
        _device_map.append(DeviceMap(VisibleDevices(current_options())))
    return _device_map[0]


def is_translating() -> bool:
    """With enough real GPUs, the command sees the first of them as they are."""
    return len(current_options().gpus) < current_options().ranks


def _real(named: Any) -> Any:
    device_map = current_device_map()
    if not isinstance(named, list | tuple):
        return device_map.real(named)
    # Without a GPU there is nothing for a list of them to name.
    return [device_map.real(one) for one in named] if device_map.visible.real_count else []


def _change_arguments(owner: Any, name: str, change: Callable[[Any], Any]) -> None:
    """Pass each argument of `ARGUMENTS` that the function has through ``change``."""
    function = getattr(owner, name, None)
    if not inspect.isfunction(function):
        return
    positions = {
        argument: place
        for place, argument in enumerate(inspect.signature(function).parameters)
        if argument in ARGUMENTS
    }
    if not positions:
        return

    @replace(owner, name)
    def changed(original: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            current_device_map().visible.update()
        listed = list(args)
        for argument, place in positions.items():
            if argument in kwargs:
                kwargs[argument] = change(kwargs[argument])
            elif place < len(listed):
                listed[place] = change(listed[place])
        return original(*listed, **kwargs)


def _public(module: ModuleType) -> list[str]:
    return [name for name in vars(module) if name == "__init__" or not name.startswith("_")]


def _fake_result_for_user_code(owner: Any, name: str, answer: Callable[[], Any]) -> None:
    """The command gets ``answer``, and torch itself the truth."""
    if not hasattr(owner, name):
        return

    @replace(owner, name)
    def replaced(original: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return original(*args, **kwargs)
        current_device_map().visible.update()
        return answer() if called_by_user_code() else original(*args, **kwargs)


def replace_counts() -> None:
    visible = current_device_map().visible
    accelerator = getattr(torch, "accelerator", None)
    for owner in (torch.cuda, accelerator):
        _fake_result_for_user_code(owner, "device_count", lambda: visible.count)
        _fake_result_for_user_code(owner, "is_available", lambda: visible.count > 0)
    _fake_result_for_user_code(accelerator, "current_accelerator", lambda: torch.device("cuda"))
    _fake_result_for_user_code(dist, "is_nccl_available", lambda: True)
    keep_uncompiled(dist.is_nccl_available)  # all replacements share its code


def _replace_current_device(device_map: DeviceMap) -> None:
    def choose(named: Any) -> int | None:
        """The command's number of a device that is made the current one."""
        gpu = as_device(named)
        device_map.visible.update()
        if gpu is None:
            return device_map.thread.current
        device_map.real(gpu)
        is_beyond = (gpu.index or 0) >= device_map.visible.real_count
        return device_map.number(gpu) if is_beyond or called_by_user_code() else None

    def set_device(original: Any, device: Any) -> None:
        number = choose(device)
        if device_map.visible.real_count:
            original(device_map.real(device))
        device_map.thread.current = number
        if number is not None:
            device_map.set_main_index(number, UsageStrength.SET_DEVICE)

    replace(torch.cuda, "set_device")(set_device)
    _fake_result_for_user_code(torch.cuda, "current_device", device_map.current)
    accelerator = getattr(torch, "accelerator", None)
    for suffix in ("index", "idx"):
        if hasattr(accelerator, f"set_device_{suffix}"):
            replace(accelerator, f"set_device_{suffix}")(set_device)
            _fake_result_for_user_code(accelerator, f"current_device_{suffix}", device_map.current)
    for context in filter(None, (torch.cuda.device, getattr(accelerator, "device_index", None))):

        @replace(context, "__init__")
        def new(original: Any, self: Any, device: Any) -> None:
            self._number = choose(device)
            nothing = -1 if isinstance(self, torch.cuda.device) else None
            original(self, device_map.real(device) if device_map.visible.real_count else nothing)

        @replace(context, "__enter__")
        def enter(original: Any, self: Any) -> Any:
            self._before = device_map.thread.current
            device_map.thread.current = self._number
            return original(self)

        @replace(context, "__exit__")
        def leave(original: Any, self: Any, *error: Any) -> Any:
            device_map.thread.current = self._before
            return original(self, *error)


def _show_attribute(kind: type, name: str) -> None:
    """An attribute in which torch keeps real GPUs tells the command its own numbers."""
    inherited = getattr(kind, name, None)

    def get(self: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            torch._dynamo.graph_break()  # it would take vars(self)[name] for this property
        if inherited is None and name not in vars(self):
            raise AttributeError(name)
        real = inherited.__get__(self) if inherited else vars(self)[name]
        return current_device_map().to_virtual(real) if called_by_user_code() else real

    def put(self: Any, value: Any) -> None:
        vars(self)[name] = _real(value) if called_by_user_code() else value

    keep_uncompiled(get)
    setattr(kind, name, property(get, put))


def _replace_streams() -> None:
    _change_arguments(torch.cuda.Stream, "__new__", _real)
    _change_arguments(torch.cuda.ExternalStream, "__new__", _real)
    _show_attribute(torch.cuda.Stream, "device")
    _show_attribute(torch.cuda.Stream, "device_index")
    _show_attribute(torch.cuda.Event, "device")


def _replace_modules(device_map: DeviceMap) -> None:
    def move(name: str, original: Any, module: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        if not called_by_user_code():
            return original(module, *args, **kwargs)
        named = args[0] if args else kwargs.get("device")
        gpu = as_device("cuda" if name == "cuda" and named is None else named)
        device_map.visible.update()
        if gpu is not None:
            device_map.real(gpu)
            device_map.set_main_index(device_map.number(gpu), UsageStrength.MODULE)
            args = (gpu, *args[1:]) if args else args
        with as_user_code():
            return original(module, *args, **kwargs)

    for name in ("to", "cuda", "cpu", "to_empty"):
        replace(nn.Module, name)(partial(move, name))


def _replace_storages(device_map: DeviceMap) -> None:
    def place(storage: Any, named: Any) -> Any:
        gpu = as_device(named)
        number = None if gpu is None else device_map.number(gpu)
        if number is not None:
            device_map.set_main_index(number, UsageStrength.TENSOR)
        device_map.tag(storage._untyped_storage if hasattr(storage, "dtype") else storage, number)
        return storage

    @replace(torch.serialization, "default_restore_location")
    def restore(original: Any, storage: Any, location: str) -> Any:
        device_map.visible.update()
        return place(original(storage, device_map.real(location)), location)

    @replace(torch.serialization, "location_tag")
    def location(original: Any, storage: Any) -> str:
        number = device_map.tags.get(storage)
        if number is not None:
            return f"cuda:{number}"
        return str(device_map.to_virtual(storage.device)) if storage.is_cuda else original(storage)

    @replace(torch.UntypedStorage, "__new__")
    def new(original: Any, *args: Any, **kwargs: Any) -> Any:
        named = kwargs.get("device")
        if as_device(named) is None or not called_by_user_code():
            return original(*args, **kwargs)
        device_map.visible.update()
        return place(original(*args, **kwargs | {"device": device_map.real(named)}), named)

    for kind in (torch.UntypedStorage, torch.TypedStorage):
        _show_attribute(kind, "device")

        @replace(kind, "cuda")
        def cuda(original: Any, storage: Any, device: Any = None, *args: Any, **kwargs: Any) -> Any:
            device_map.visible.update()
            named = "cuda" if device is None else device
            if not device_map.visible.real_count:
                return place(storage.clone(), named)
            moved = original(storage, device_map.real(device), *args, **kwargs)
            return place(moved, named) if called_by_user_code() else moved


def _refuse_spreading(named: Any) -> Any:
    if isinstance(named, list | tuple) and len(named) > 1:
        raise RuntimeError(
            f"The command spreads one process over {len(named)} GPUs, as nn.DataParallel does, "
            "which `d2-syncbn run` cannot do on fewer. Use its distributed mode."
        )
    return _real(named)


def _with_cpu_sync_bn(model: nn.Module) -> nn.Module:
    """torch's layer refuses the CPU, and ours computes the same."""
    from ...core.batch_norm.convert import convert_layers  # which imports Dynamo

    groups = {m.process_group for m in model.modules() if isinstance(m, nn.SyncBatchNorm)}
    for group in groups:

        def is_of_group(layer: nn.Module, group: Any = group) -> bool:
            return isinstance(layer, nn.SyncBatchNorm) and layer.process_group is group

        model = convert_layers(model, group, is_of_group)
    return model


def _replace_data_parallel(device_map: DeviceMap) -> None:
    """Make DDP and ``nn.DataParallel`` take and report virtual GPU indices."""
    visible = device_map.visible
    ddp = nn.parallel.DistributedDataParallel
    _change_arguments(ddp, "__init__", lambda named: _real(named) if visible.real_count else None)

    @replace(ddp, "__init__")
    def new_ddp(original: Any, self: Any, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        original(self, module if visible.real_count else _with_cpu_sync_bn(module), *args, **kwargs)

    for name in ("device", "device_ids", "output_device"):
        _show_attribute(ddp, name)
    for name in ("src_device_obj", "device_ids", "output_device"):
        _show_attribute(nn.DataParallel, name)
    _change_arguments(nn.DataParallel, "__init__", _refuse_spreading)

    @replace(nn.DataParallel, "__init__")
    def new_dp(
        original: Any, self: Any, module: Any, device_ids: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        visible.update()
        listed = list(range(visible.count)) if device_ids is None else list(device_ids)
        if len(listed) == 1:
            module.to(listed[0])  # as torch does, which would name the real GPU
        original(self, module, listed, *args, **kwargs)

    for path in _SPREADING.split():
        module, _, name = path.rpartition(".")
        _change_arguments(import_module(f"torch.{module}"), name, _refuse_spreading)


def _only_gpus(named: Any) -> Any:
    """For an argument that must be a GPU or None."""
    return _real(named) if current_device_map().visible.real_count else None


def replace_entry_points() -> None:
    device_map = current_device_map()
    accelerator = getattr(torch, "accelerator", None)
    own = {"set_device", "set_device_index", "set_device_idx", "get_rng_state", "set_rng_state"}
    owners = [torch.cuda, torch.cuda.memory, accelerator, getattr(accelerator, "memory", None)]
    for module in [*owners, getattr(torch.cuda, "GreenContext", None)]:
        for name in set(_public(module)) - own if module else ():
            _change_arguments(module, name, _real)
    for module in (dist, dist.distributed_c10d):
        for name in ("init_process_group", "new_group", "barrier"):
            _change_arguments(module, name, _only_gpus)
        for name in ("broadcast_object_list", "send_object_list", "recv_object_list"):
            _change_arguments(module, name, _real)
    _change_arguments(torch.futures.Future, "__init__", _real)
    _change_arguments(nn.parallel, "gather", _real)

    @replace(torch.jit, "load")
    def load_script(
        original: Any, f: Any, map_location: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        return original(f, device_map.real(map_location), *args, **kwargs)

    _replace_current_device(device_map)
    _replace_streams()
    replace_streams_and_events(device_map)
    replace_tensor_types(device_map)
    _replace_modules(device_map)
    _replace_storages(device_map)
    _replace_data_parallel(device_map)


def patch_fsdp(fsdp: ModuleType) -> None:
    if is_translating():
        _change_arguments(fsdp.FullyShardedDataParallel, "__init__", _real)
        _show_attribute(fsdp.FullyShardedDataParallel, "compute_device")
