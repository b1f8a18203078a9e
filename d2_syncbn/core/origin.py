"""Where a class or a function comes from."""


def module_of(code: object) -> str:
    """The name of its module. A class that a .py config makes with ``type`` has none at all."""
    return getattr(code, "__module__", None) or "builtins"


def has_base(value: object, *names: str) -> bool:
    return any(cls.__name__ in names for cls in type(value).__mro__)


def own_type(module: object) -> type:
    """The module's class, ignoring the subclass that FSDP puts in its place."""
    return type(module).__bases__[-1] if has_base(module, "FSDPModule") else type(module)
