"""Making SyncBN layers reach the batch-norm operator, which in training they never call.

In eval mode they do call it. So during a pass, the ``forward`` of the SyncBN class itself runs in
that mode, while a subclass's ``forward`` and all other code go on seeing a layer in training.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from torch import nn

from ..batch_norm.kinds import synced_base
from ..errors import InputError


class _Current(threading.local):
    layer: nn.Module | None = None


_current = _Current()


def current_synced_layer() -> nn.Module | None:
    """The training SyncBN layer that is calling the operator, if any. It is given only once."""
    layer = _current.layer
    _current.layer = None
    return layer


@cache
def _with_eval_forward(cls: type, base: Any) -> type:
    """A subclass of ``cls`` in which ``super().forward`` reaches ``base`` in eval mode."""

    class InEvalMode(base):
        _is_of_precise_bn = True  # so it does not count as a forward of the user's
        training: bool

        def forward(self, *args: Any, **kwargs: Any) -> Any:
            if not self.training:
                return super().forward(*args, **kwargs)
            _current.layer = self
            self.training = False
            try:
                output = super().forward(*args, **kwargs)
            finally:
                self.training = True
                is_unseen = current_synced_layer() is not None
            if is_unseen:
                raise InputError(
                    f"PreciseBN cannot see what a {cls.__name__} normalises, since it does not "
                    "call F.batch_norm even in eval mode. Use d2_syncbn.SyncBatchNorm."
                )
            return output

    bases = (InEvalMode,) if cls is base else (cls, InEvalMode)
    return type(cls.__name__, bases, {"__module__": __name__})


@contextmanager
def calling_the_operator(layer: nn.Module) -> Iterator[None]:
    """Give the layer such a subclass for a while, as torch's parametrizations and FSDP do."""
    cls: Any = type(layer)
    layer.__class__ = _with_eval_forward(cls, synced_base(layer))
    try:
        yield
    finally:
        layer.__class__ = cls
