"""SOLVER.EMA_DECAY: evaluating and saving an average of the weights."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from detectron2.engine import HookBase, hooks
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from ...compat import registered_hooks
from ...core.batch_norm.kinds import unwrap
from ...core.errors import InputError
from ..parallel import shard_like
from .schedule import hooks_of, is_due, long_pass_is_due, move_before, precise_bn_hooks


class AverageWeights(HookBase):
    """Keeps a moving average of the parameters, as torch's ``AveragedModel`` does.

    The model has the average while PreciseBN, the checkpointer and the evaluation run, and after
    training. The trained weights are then in this hook's state. A step that AMP skips is not
    averaged. Register it on every rank before ``resume_or_load``, anywhere in the list.
    """

    def __init__(self, decay: float) -> None:
        if not 0 <= decay < 1:
            raise InputError(f"decay is {decay}. Pass a value from 0 to below 1, such as 0.999.")
        self._update = get_ema_multi_avg_fn(decay)
        self._others: dict[str, Tensor] = {}  # the weights that are not in the model just now
        self._is_applied = self._has_stepped = False

    def _parameters(self) -> dict[str, nn.Parameter]:
        return dict(unwrap(self.trainer.model).named_parameters())

    def before_train(self) -> None:
        trainer, kinds = self.trainer, (hooks.PeriodicCheckpointer, hooks.EvalHook)
        users = precise_bn_hooks(trainer) + hooks_of(trainer, *kinds, hooks.BestCheckpointer)
        move_before(self, users)
        if not hooks_of(trainer, _PutBack):
            listed = registered_hooks(trainer)
            after = max(map(listed.index, [self, *users])) + 1
            # A new list, since the trainer is iterating over the old one.
            trainer._hooks = [*listed[:after], _PutBack(self), *listed[after:]]
        self._handle = trainer.optimizer.register_step_post_hook(self._note_step)

    def _note_step(self, *args: Any) -> None:
        self._has_stepped = True

    def before_step(self) -> None:
        self.apply(False)  # a resumed checkpoint holds the average

    def after_step(self) -> None:
        trainer = self.trainer
        if self._has_stepped:
            now = {name: p.detach() for name, p in self._parameters().items() if p.requires_grad}
            if known := [name for name in now if name in self._others]:
                self._update([self._others[n] for n in known], [now[n] for n in known], None)
            self._others |= {name: now[name].clone() for name in now if name not in self._others}
            self._has_stepped = False
        periods = [hook.period for hook in hooks_of(trainer, hooks.PeriodicCheckpointer)]
        is_saved = any(is_due(trainer.iter, period, trainer.max_iter) for period in periods)
        self.apply(is_saved or long_pass_is_due(trainer))

    def after_train(self) -> None:
        self._handle.remove()
        self.apply(True)

    def apply(self, average: bool) -> None:
        """Put the average, or the trained weights, into the model."""
        if average != self._is_applied:
            parameters, self._is_applied = self._parameters(), average
            for name, other in self._others.items():
                self._others[name] = parameters[name].detach().clone()
                parameters[name].detach().copy_(other)

    @contextmanager
    def applied(self) -> Iterator[None]:
        before = self._is_applied
        self.apply(True)
        try:
            yield
        finally:
            self.apply(before)

    def state_dict(self) -> dict[str, Any]:
        return {"trained" if self._is_applied else "average": dict(self._others)}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        [(kind, others)], parameters = state_dict.items(), self._parameters()
        self._is_applied = kind == "trained"
        self._others = {
            name: shard_like(value.to(parameters[name].device), parameters[name])
            for name, value in others.items()
        }


class _PutBack(HookBase):
    """Stands after the last hook that needs the average, so later ones see the trained weights."""

    def __init__(self, average: AverageWeights) -> None:
        self._average = average

    def after_step(self) -> None:
        self._average.apply(False)
