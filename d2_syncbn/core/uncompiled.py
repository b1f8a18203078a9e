"""Keeping torch.compile from compiling functions that torch itself calls back."""

from types import FunctionType

import torch


def keep_uncompiled(*functions: object) -> None:
    """Dynamo may still trace each as a part of its caller.

    Unlike ``torch.compiler.disable``, this neither imports Dynamo nor slows a call down.
    """
    native = vars(torch._C)["_dynamo"].eval_frame
    for function in functions:
        if not isinstance(function, FunctionType):
            continue
        if hasattr(native, "set_code_exec_strategy"):  # which skips what the function calls too
            skip = native._FrameAction.SKIP
            native.set_code_exec_strategy(function.__code__, native._FrameExecStrategy(skip, skip))
        else:
            native.skip_code(function.__code__)
