"""Tensors go to the real GPUs, and tell the command its own numbers."""

import re
import threading
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext, _device_constructors

from ...core.memory.out_of_memory import add_out_of_memory_advice
from .device_map import DeviceMap, UsageStrength, as_device, storage_of
from .generators import Generators
from .patching import called_by_user_code, replace

_HOST = torch.device("cpu")
_FACTORIES = _device_constructors()
# They return the tensor itself if it is on the device already.
_MOVES = {Tensor.to, Tensor.cuda, Tensor.cpu, Tensor.type_as, torch.as_tensor, torch.asarray}
_QUERIES: dict[Any, Any] = {
    Tensor.device.__get__: lambda number: torch.device("cuda", number),
    Tensor.is_cuda.__get__: lambda number: True,  # type: ignore[attr-defined]
    Tensor.is_cpu.__get__: lambda number: False,  # type: ignore[attr-defined]
    Tensor.get_device: lambda number: number,
    torch.get_device: lambda number: number,
}
_ONLY_FOR_GPUS = {Tensor.pin_memory: lambda tensor: tensor, Tensor.record_stream: lambda _: None}
_TEXTS = {Tensor.__repr__, Tensor.__format__}
_SPECIAL = {*_MOVES, *_QUERIES, *_FACTORIES, *_ONLY_FOR_GPUS, *_TEXTS, torch.device}


def _tensors_in(values: Any) -> list[Tensor]:
    if isinstance(values, list | tuple):
        return [tensor for value in values for tensor in _tensors_in(value)]
    return [values] if isinstance(values, Tensor) else []


def _default_device() -> torch.device | None:
    """That of ``torch.set_default_device``, whose mode comes after ours."""
    bottom = torch._C._get_function_stack_at(0) if torch._C._len_torch_function_stack() else None
    return bottom.device if isinstance(bottom, DeviceContext) else None


class RealDevices(TorchFunctionMode):
    """A function mode that runs each operator on the real device behind its virtual one."""

    def __init__(self, device_map: DeviceMap, generators: Generators) -> None:
        super().__init__()
        self._device_map = device_map
        self._generators = generators

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            return self._call_on_real(func, args, kwargs)
        try:
            if func in _SPECIAL or "device" in kwargs or "pin_memory" in kwargs:
                return self._special(func, args, kwargs)
            if self._device_map.tags:
                return self._follow(func, args, kwargs)
            return func(*args, **kwargs)
        except torch.cuda.OutOfMemoryError as error:
            add_out_of_memory_advice(error)
            raise

    def _call_on_real(self, func: Any, args: Any, kwargs: Any) -> Any:
        real = self._device_map.real
        if func is torch.device:
            return func(*args, **kwargs)
        if "device" in kwargs:
            kwargs = {**kwargs, "device": real(kwargs["device"])}
        if func is Tensor.to or func is Tensor.cuda:
            args = (args[0], *[real(named) for named in args[1:2]], *args[2:])
        if not self._device_map.visible.real_count:
            if func is Tensor.cuda:
                return args[0]
            if "pin_memory" in kwargs:
                kwargs = {**kwargs, "pin_memory": False}
        return func(*args, **kwargs)

    def _special(self, func: Any, args: Any, kwargs: Any) -> Any:
        device_map = self._device_map
        if func in _QUERIES or func in _TEXTS:
            return self._answer(func, args, kwargs)
        device_map.visible.update()
        if func is torch.device:  # a build without CUDA does not know what a bare number means
            is_number = len(args) == 1 and isinstance(args[0], int)
            return func("cuda", *args) if is_number else func(*args, **kwargs)
        if func in _ONLY_FOR_GPUS and not device_map.visible.real_count:
            return _ONLY_FOR_GPUS[func](args[0])
        is_default = func in _FACTORIES and kwargs.get("device") is None
        if is_default and _default_device() is not None:
            kwargs = {**kwargs, "device": _default_device()}
        target = self._target(func, args, kwargs)
        if target is None:
            return self._follow(func, args, kwargs)
        gpu = as_device(target)
        # torch names real devices, apart from those that it has from the command.
        is_beyond = gpu is not None and (gpu.index or 0) >= device_map.visible.real_count
        if is_default or is_beyond or called_by_user_code():
            return self._place(func, args, kwargs, None if gpu is None else device_map.number(gpu))
        return self._follow(func, args, kwargs)

    def _answer(self, func: Any, args: Any, kwargs: Any) -> Any:
        answer = func(*args, **kwargs)
        number = self._device_map.number_of(args[0])
        if number is None:
            return answer
        if func in _TEXTS:
            return re.sub(r"'cuda:\d+'", f"'cuda:{number}'", answer)
        return _QUERIES[func](number) if called_by_user_code() else answer

    def _target(self, func: Any, args: Any, kwargs: Any) -> Any:
        """The device that the call names, if any."""
        named = kwargs.get("device")
        if func in (Tensor.to, Tensor.cuda, Tensor.type_as) and len(args) > 1:
            named = args[1]
        if isinstance(named, Tensor):
            number = self._device_map.number_of(named)
            return named.device if number is None else number
        if named is None and func in (Tensor.cuda, Tensor.cpu):
            return "cuda" if func is Tensor.cuda else _HOST
        return named if isinstance(named, int | str | torch.device) else None

    def _draws_on(self, number: int | None) -> Any:
        is_away = number is not None and not self._device_map.is_main_index(number)
        if number is not None and is_away and self._device_map.visible.real_count:
            torch.cuda.init()
            return self._generators.swapped_in(number)
        return nullcontext()

    def _place(self, func: Any, args: Any, kwargs: Any, number: int | None) -> Any:
        """Make a tensor on the command's GPU ``number``, or for None on any other device."""
        device_map = self._device_map
        if number is not None:
            device_map.real(number)  # which refuses a GPU that the command does not have
            device_map.set_main_index(number, UsageStrength.TENSOR)
        with self._draws_on(number):
            result = self._call_on_real(func, args, kwargs)
        if not isinstance(result, Tensor):
            return result
        source = args[0] if args and isinstance(args[0], Tensor) else None
        if source is not None and storage_of(result) is storage_of(source):
            if device_map.number_of(source) == number or func not in _MOVES:
                return result
            result = result.clone()  # a move between two devices is a copy
        device_map.tag(storage_of(result), number)
        return result

    def _follow(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Give the results the tag of the arguments."""
        device_map = self._device_map
        given = _tensors_in([args, list(kwargs.values())]) if device_map.tags else []
        tags = [tag for tag in map(device_map.tag_of, given) if tag is not None]
        runs_others = func in (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
        with self._draws_on(tags[0] if tags and not runs_others else None):
            result = self._call_on_real(func, args, kwargs)
        if tags:
            old = {id(storage_of(tensor)) for tensor in given}
            is_on_gpus = device_map.visible.real_count > 0
            for tensor in _tensors_in(result):
                if id(storage_of(tensor)) not in old and tensor.is_cuda == is_on_gpus:
                    device_map.tag(storage_of(tensor), tags[0])
        return result


def translate_tensors(device_map: DeviceMap, generators: Generators) -> None:
    """Enter the mode in every thread. A mode is off while it handles a call, such as a backward."""
    mode = RealDevices(device_map, generators)
    mode.__enter__()

    @replace(threading.Thread, "_bootstrap_inner")
    def run_thread(original: Any, thread: threading.Thread) -> None:
        with mode:
            original(thread)

    @replace(torch.autograd, "_engine_run_backward")
    def run_backward(original: Any, *args: Any, **kwargs: Any) -> Any:
        with mode:
            return original(*args, **kwargs)

    optimizers = [kind for kind in vars(torch.optim).values() if isinstance(kind, type)]
    for kind in optimizers:
        if kind is not torch.optim.Optimizer and "step" in vars(kind):
            replace(kind, "step")(partial(_without_mode, device_map))
    replace(torch.optim.Optimizer, "zero_grad")(partial(_without_mode, device_map))


def _without_mode(
    device_map: DeviceMap, original: Any, optimizer: Any, *args: Any, **kwargs: Any
) -> Any:
    """Run an optimizer's step without our mode, which it does not need and which would slow it.

    A closure and a subclass's helpers are the command's code, and need the mode.
    """
    call = partial(original, optimizer, *args, **kwargs)
    if torch.compiler.is_dynamo_compiling() or device_map.tags:
        return call()
    is_stock = type(optimizer).__module__.startswith("torch.optim.")
    has_closure = any(map(callable, (*args, *kwargs.values())))
    modes = torch.overrides._get_current_function_mode_stack()
    if has_closure or not is_stock or [type(mode) for mode in modes] != [RealDevices]:
        return call()
    with torch.overrides._pop_mode_temporarily() as mode:
        return mode.__torch_function__(call, ())
