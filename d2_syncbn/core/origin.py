"""Where a class or a function comes from."""


def module_of(code: object) -> str:
    """The name of its module. A class that a .py config makes with ``type`` has none at all."""
    return getattr(code, "__module__", None) or "builtins"
