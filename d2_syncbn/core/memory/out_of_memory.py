"""What happens when a GPU runs out of memory."""

import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ..errors import InputError
from .host import gib
from .sharing import current_shared_gpu

_CHANGES_BITS = (
    "When that happens, cuDNN or the script may go on in another way, which changes the bits. So a "
    "deterministic run ends here."
)
_failures_before: list[int] = []  # at the start of each open `detect_caught_out_of_memory`


def advice() -> str:
    """Advice for an out-of-memory error, with the figures of a shared GPU."""
    card = current_shared_gpu()
    if card is not None and card.memory_table.peers:
        return card.advice()
    return (
        f"This process holds {gib(torch.cuda.memory_reserved())} of the GPU. Use a larger one, "
        "mixed precision or recomputation."
    )


def add_out_of_memory_advice(error: BaseException) -> None:
    if isinstance(error, torch.cuda.OutOfMemoryError) and "recomputation." not in str(error):
        error.args = (f"{error}\n{advice()}",)


def _failures() -> int:
    if not torch.cuda.is_initialized():
        return 0
    return torch.cuda.memory_stats_as_nested_dict().get("num_ooms", 0)


@contextmanager
def detect_caught_out_of_memory() -> Iterator[None]:
    """Make a failed GPU allocation in this block an error, also if cuDNN or a script catches it."""
    _failures_before.append(_failures())
    try:
        yield
        check_caught_out_of_memory()
    finally:
        _failures_before.pop()


def check_caught_out_of_memory() -> None:
    """Raise if a GPU allocation has failed since `detect_caught_out_of_memory` began."""
    if _failures_before and _failures() > _failures_before[0]:
        raise InputError(f"The GPU has run out of memory. {_CHANGES_BITS} {advice()}")


def exit_when_out_of_memory() -> None:
    """End the process at the first allocation that fails, before any code can swallow the error."""

    def leave(device: int, size: int, *figures: int) -> None:
        text = f"Error: the GPU is out of memory for {gib(size)} more. {_CHANGES_BITS} {advice()}"
        sys.stdout.flush()
        # Many scripts silence `print` on all ranks but the first.
        sys.stderr.writelines([*traceback.format_stack(), text, "\n"])
        sys.stderr.flush()
        os._exit(1)

    native = vars(torch._C)
    torch.cuda._lazy_call(lambda: native["_cuda_attach_out_of_memory_observer"](leave))
