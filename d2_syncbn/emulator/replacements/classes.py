"""torch's native classes that take a GPU. They are immutable, so subclasses take their names."""

from typing import Any

import torch

from .numbers import Claim, Numbers, as_device, storage_of
from .patching import is_command, replace

_TENSOR_TYPES = "Byte Char Short Int Long Half BFloat16 Float Double Bool"


def subclass_in_place(name: str, namespace: dict[str, Any]) -> Any:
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


def _replace_with_device(name: str, attributes: tuple[str, ...], numbers: Numbers) -> Any:
    original = getattr(torch, name)

    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        numbers.visible.update()
        if "device" in kwargs:
            kwargs["device"] = numbers.real(kwargs["device"])
        elif len(args) == 1:  # three numbers would be torch's own fields
            args = (numbers.real(args[0]),)
        return original.__new__(cls, *args, **kwargs)

    def shown(attribute: str) -> property:
        def get(self: Any) -> Any:
            real = getattr(original, attribute).__get__(self)
            return numbers.shown(real) if is_command() else real

        return property(get)

    properties = {attribute: shown(attribute) for attribute in attributes}
    return subclass_in_place(name, {"__new__": new, **properties})


def replace_streams_and_events(numbers: Numbers) -> None:
    stream_class = _replace_with_device("Stream", ("device", "device_index"), numbers)
    _replace_with_device("Event", ("device",), numbers)
    if not hasattr(torch, "accelerator"):
        return

    @replace(torch.accelerator, "current_stream")
    def current_stream(original: Any, *args: Any, **kwargs: Any) -> Any:
        stream = original(*args, **kwargs)
        if torch.compiler.is_dynamo_compiling() or not is_command():
            return stream
        return stream_class(stream.stream_id, stream.device_index, stream.device_type)


def replace_tensor_types(numbers: Numbers) -> None:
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
            numbers.visible.update()
            number = numbers.number(gpu)
            real = numbers.real(torch.device("cuda", number))
            numbers.claim(number, Claim.TENSOR)
            kind = cls.original if real.type == "cuda" else getattr(torch, cls.__qualname__)
            tensor = kind(*args, device=real, **kwargs)
            numbers.tag(storage_of(tensor), number)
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
