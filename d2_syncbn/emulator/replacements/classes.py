"""torch's native classes that take a GPU. They are immutable, so subclasses take their names."""

from typing import Any

import torch

from .device_map import DeviceMap, UsageStrength, as_device, storage_of
from .patching import called_by_user_code, replace

_TENSOR_TYPES = "Byte Char Short Int Long Half BFloat16 Float Double Bool"


def replace_with_subclass(name: str, namespace: dict[str, Any]) -> Any:
    """Put a subclass in the place of ``torch.<name>``. torch's own objects count as its own."""
    original = getattr(torch, name)

    class Kind(type(original)):  # type: ignore[misc]
        def __instancecheck__(cls, value: object) -> bool:
            return cls.__subclasscheck__(type(value))

        def __subclasscheck__(cls, other: type) -> bool:
            return issubclass(other, original) if cls is subclass else cls in other.__mro__

    subclass = Kind(name, (original,), {"__module__": "torch", **namespace})
    setattr(torch, name, subclass)
    return subclass


def _replace_with_device(name: str, attributes: tuple[str, ...], device_map: DeviceMap) -> Any:
    original = getattr(torch, name)

    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        device_map.visible.update()
        if "device" in kwargs:
            kwargs["device"] = device_map.real(kwargs["device"])
        elif len(args) == 1:  # three numbers would be torch's own fields
            args = (device_map.real(args[0]),)
        return original.__new__(cls, *args, **kwargs)

    def to_virtual(attribute: str) -> property:
        def get(self: Any) -> Any:
            real = getattr(original, attribute).__get__(self)
            return device_map.to_virtual(real) if called_by_user_code() else real

        return property(get)

    properties = {attribute: to_virtual(attribute) for attribute in attributes}
    return replace_with_subclass(name, {"__new__": new, **properties})


def replace_streams_and_events(device_map: DeviceMap) -> None:
    stream_class = _replace_with_device("Stream", ("device", "device_index"), device_map)
    _replace_with_device("Event", ("device",), device_map)
    if not hasattr(torch, "accelerator"):
        return

    @replace(torch.accelerator, "current_stream")
    def current_stream(original: Any, *args: Any, **kwargs: Any) -> Any:
        stream = original(*args, **kwargs)
        if torch.compiler.is_dynamo_compiling() or not called_by_user_code():
            return stream
        return stream_class(stream.stream_id, stream.device_index, stream.device_type)


def replace_tensor_types(device_map: DeviceMap) -> None:
    """``torch.cuda.FloatTensor`` and its kin are called past all function modes."""

    class tensortype(type):  # Dynamo knows them by this name
        __module__ = "torch"
        __qualname__ = "tensortype"
        original: Any

        def __call__(cls, *args: Any, device: Any = None, **kwargs: Any) -> Any:
            gpu = as_device("cuda" if device is None else device)
            is_alias = any(torch.is_tensor(arg) or torch.is_storage(arg) for arg in args)
            if gpu is None or is_alias:
                return cls.original(*args, **kwargs, **{"device": device} if device else {})
            device_map.visible.update()
            number = device_map.number(gpu)
            real = device_map.real(torch.device("cuda", number))
            device_map.set_main_index(number, UsageStrength.TENSOR)
            kind = cls.original if real.type == "cuda" else getattr(torch, cls.__qualname__)
            tensor = kind(*args, device=real, **kwargs)
            device_map.tag(storage_of(tensor), number)
            return tensor

        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, cls.original)

        def __getattr__(cls, name: str) -> Any:
            return getattr(cls.original, name)

    for name in (f"{prefix}Tensor" for prefix in _TENSOR_TYPES.split()):
        fields = {"original": getattr(torch.cuda, name), "__module__": "torch.cuda"}
        # Tensor.type reads the class's full name.
        setattr(torch.cuda, name, tensortype(f"torch.cuda.{name}", (), fields))
        getattr(torch.cuda, name).__qualname__ = name

    @replace(torch, "set_default_tensor_type")
    def set_default(original: Any, t: Any) -> None:
        kind = torch._utils._import_dotted_name(t) if isinstance(t, str) else t
        original(kind.original if isinstance(kind, tensortype) else kind)
