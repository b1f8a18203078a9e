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
from .numbers import Claim, Numbers, as_device
from .patching import for_command, is_command, replace
from .visible import Visible

# The names of arguments that hold a device, or a list of them.
ARGUMENTS = """device device_id device_ids device_index devices output_device peer_device
target_device target_gpus""".split()  # noqa: SIM905
# These spread one process's work over several GPUs, and torch would take those for one.
_SPREADING = """nn.parallel.data_parallel nn.parallel.replicate nn.parallel.scatter
nn.parallel.parallel_apply cuda.comm.broadcast cuda.comm.broadcast_coalesced cuda.comm.scatter"""


_numbers: list[Numbers] = []  # Dynamo would trace through functools.cache


def current_numbers() -> Numbers:
    if not _numbers:
        _numbers.append(Numbers(Visible(current_options())))
    return _numbers[0]


def is_translating() -> bool:
    """With enough real GPUs, the command sees the first of them as they are."""
    return len(current_options().gpus) < current_options().ranks


def _real(named: Any) -> Any:
    numbers = current_numbers()
    if not isinstance(named, list | tuple):
        return numbers.real(named)
    # Without a GPU there is nothing for a list of them to name.
    return [numbers.real(one) for one in named] if numbers.visible.real_count else []


def _change_arguments(owner: Any, name: str, change: Callable[[Any], Any]) -> None:
    """Pass each argument of `ARGUMENTS` that the function has through ``change``."""
    function = getattr(owner, name, None)
    if not inspect.isfunction(function):
        return
    places = {
        argument: place
        for place, argument in enumerate(inspect.signature(function).parameters)
        if argument in ARGUMENTS
    }
    if not places:
        return

    @replace(owner, name)
    def changed(original: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            current_numbers().visible.update()
        listed = list(args)
        for argument, place in places.items():
            if argument in kwargs:
                kwargs[argument] = change(kwargs[argument])
            elif place < len(listed):
                listed[place] = change(listed[place])
        return original(*listed, **kwargs)


def _public(module: ModuleType) -> list[str]:
    return [name for name in vars(module) if name == "__init__" or not name.startswith("_")]


def _answer_as_if(owner: Any, name: str, answer: Callable[[], Any]) -> None:
    """The command gets ``answer``, and torch itself the truth."""
    if not hasattr(owner, name):
        return

    @replace(owner, name)
    def replaced(original: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return original(*args, **kwargs)
        current_numbers().visible.update()
        return answer() if is_command() else original(*args, **kwargs)


def replace_counts() -> None:
    visible = current_numbers().visible
    accelerator = getattr(torch, "accelerator", None)
    for owner in (torch.cuda, accelerator):
        _answer_as_if(owner, "device_count", lambda: visible.count)
        _answer_as_if(owner, "is_available", lambda: visible.count > 0)
    _answer_as_if(accelerator, "current_accelerator", lambda: torch.device("cuda"))
    _answer_as_if(dist, "is_nccl_available", lambda: True)
    keep_uncompiled(dist.is_nccl_available)  # all replacements share its code


def _replace_current_device(numbers: Numbers) -> None:
    def choose(named: Any) -> int | None:
        """The command's number of a device that is made the current one."""
        gpu = as_device(named)
        numbers.visible.update()
        if gpu is None:
            return numbers.thread.current
        numbers.real(gpu)
        is_beyond = (gpu.index or 0) >= numbers.visible.real_count
        return numbers.number(gpu) if is_beyond or is_command() else None

    def set_device(original: Any, device: Any) -> None:
        number = choose(device)
        if numbers.visible.real_count:
            original(numbers.real(device))
        numbers.thread.current = number
        if number is not None:
            numbers.claim(number, Claim.SET_DEVICE)

    replace(torch.cuda, "set_device")(set_device)
    _answer_as_if(torch.cuda, "current_device", numbers.current)
    accelerator = getattr(torch, "accelerator", None)
    for suffix in ("index", "idx"):
        if hasattr(accelerator, f"set_device_{suffix}"):
            replace(accelerator, f"set_device_{suffix}")(set_device)
            _answer_as_if(accelerator, f"current_device_{suffix}", numbers.current)
    for context in filter(None, (torch.cuda.device, getattr(accelerator, "device_index", None))):

        @replace(context, "__init__")
        def new(original: Any, self: Any, device: Any) -> None:
            self._number = choose(device)
            nothing = -1 if isinstance(self, torch.cuda.device) else None
            original(self, numbers.real(device) if numbers.visible.real_count else nothing)

        @replace(context, "__enter__")
        def enter(original: Any, self: Any) -> Any:
            self._before = numbers.thread.current
            numbers.thread.current = self._number
            return original(self)

        @replace(context, "__exit__")
        def leave(original: Any, self: Any, *error: Any) -> Any:
            numbers.thread.current = self._before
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
        return current_numbers().shown(real) if is_command() else real

    def put(self: Any, value: Any) -> None:
        vars(self)[name] = _real(value) if is_command() else value

    keep_uncompiled(get)
    setattr(kind, name, property(get, put))


def _replace_streams() -> None:
    _change_arguments(torch.cuda.Stream, "__new__", _real)
    _change_arguments(torch.cuda.ExternalStream, "__new__", _real)
    _show_attribute(torch.cuda.Stream, "device")
    _show_attribute(torch.cuda.Stream, "device_index")
    _show_attribute(torch.cuda.Event, "device")


def _replace_modules(numbers: Numbers) -> None:
    def move(name: str, original: Any, module: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        if not is_command():
            return original(module, *args, **kwargs)
        named = args[0] if args else kwargs.get("device")
        gpu = as_device("cuda" if name == "cuda" and named is None else named)
        numbers.visible.update()
        if gpu is not None:
            numbers.real(gpu)
            numbers.claim(numbers.number(gpu), Claim.MODULE)
            args = (gpu, *args[1:]) if args else args
        with for_command():
            return original(module, *args, **kwargs)

    for name in ("to", "cuda", "cpu", "to_empty"):
        replace(nn.Module, name)(partial(move, name))


def _replace_storages(numbers: Numbers) -> None:
    def place(storage: Any, named: Any) -> Any:
        gpu = as_device(named)
        number = None if gpu is None else numbers.number(gpu)
        if number is not None:
            numbers.claim(number, Claim.TENSOR)
        numbers.tag(storage._untyped_storage if hasattr(storage, "dtype") else storage, number)
        return storage

    @replace(torch.serialization, "default_restore_location")
    def restore(original: Any, storage: Any, location: str) -> Any:
        numbers.visible.update()
        return place(original(storage, numbers.real(location)), location)

    @replace(torch.serialization, "location_tag")
    def location(original: Any, storage: Any) -> str:
        number = numbers.tags.get(storage)
        if number is not None:
            return f"cuda:{number}"
        return str(numbers.shown(storage.device)) if storage.is_cuda else original(storage)

    @replace(torch.UntypedStorage, "__new__")
    def new(original: Any, *args: Any, **kwargs: Any) -> Any:
        named = kwargs.get("device")
        if as_device(named) is None or not is_command():
            return original(*args, **kwargs)
        numbers.visible.update()
        return place(original(*args, **kwargs | {"device": numbers.real(named)}), named)

    for kind in (torch.UntypedStorage, torch.TypedStorage):
        _show_attribute(kind, "device")

        @replace(kind, "cuda")
        def cuda(original: Any, storage: Any, device: Any = None, *args: Any, **kwargs: Any) -> Any:
            numbers.visible.update()
            named = "cuda" if device is None else device
            if not numbers.visible.real_count:
                return place(storage.clone(), named)
            moved = original(storage, numbers.real(device), *args, **kwargs)
            return place(moved, named) if is_command() else moved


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


def _replace_wrappers(numbers: Numbers) -> None:
    visible = numbers.visible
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
    return _real(named) if current_numbers().visible.real_count else None


def replace_entry_points() -> None:
    numbers = current_numbers()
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
        return original(f, numbers.real(map_location), *args, **kwargs)

    _replace_current_device(numbers)
    _replace_streams()
    replace_streams_and_events(numbers)
    replace_tensor_types(numbers)
    _replace_modules(numbers)
    _replace_storages(numbers)
    _replace_wrappers(numbers)


def in_fsdp(fsdp: ModuleType) -> None:
    if is_translating():
        _change_arguments(fsdp.FullyShardedDataParallel, "__init__", _real)
        _show_attribute(fsdp.FullyShardedDataParallel, "compute_device")
