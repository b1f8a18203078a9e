"""Putting a function in the place of another package's, and telling who has called it."""

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

# These see the real GPUs. Code that torch has generated has no module.
_LIBRARIES = ("torch.", "triton.", "d2_syncbn.core.", ".")
# These parts of torch choose GPUs on the command's behalf.
_CHOOSERS = ("torch.distributed.run", "torch.distributed.device_mesh")


class _Thread(threading.local):
    is_user_code = False


_thread = _Thread()


def replace(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """A decorator that puts a function in place of ``owner.name``. It is passed the original."""

    def decorate(function: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def replaced(*args: Any, **kwargs: Any) -> Any:
            return function(original, *args, **kwargs)

        setattr(owner, name, replaced)

    return decorate


def _is_forwarding_frame(frame: FrameType) -> bool:
    is_ours = frame.f_globals.get("__package__") == __package__
    is_forwarding = frame.f_code.co_name == "__getattr__"  # as that of a compiled module does
    is_mode = frame.f_code.co_name in ("__torch_function__", "handle_torch_function")
    return is_ours or is_forwarding or is_mode


def called_by_user_code() -> bool:
    """Whether the call of a replacement comes from the command, which has its own GPU numbers."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and _is_forwarding_frame(frame):
        frame = frame.f_back
    if frame is None:
        return False
    name = frame.f_globals.get("__name__", "")
    return _thread.is_user_code or name in _CHOOSERS or not f"{name}.".startswith(_LIBRARIES)


@contextmanager
def as_user_code() -> Iterator[None]:
    """Count torch's calls as the command's, while it passes one of the command's devices on."""
    before = _thread.is_user_code
    _thread.is_user_code = True
    try:
        yield
    finally:
        _thread.is_user_code = before
