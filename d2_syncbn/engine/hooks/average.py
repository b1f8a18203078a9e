"""SOLVER.EMA_DECAY: evaluating and saving an average of the weights."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from detectron2.engine import HookBase, hooks
from torch import Tensor
from torch.optim.swa_utils import get_ema_multi_avg_fn

from ...compat import registered_hooks
from ...core.batch_norm.kinds import unwrap
from ...core.errors import InputError
from ...migration.checkpoints import count_of_updates
from ..parallel import shard_like
from .schedule import checkpoint_is_due, hooks_of, long_pass_is_due, move_before, precise_bn_hooks


class AverageWeights(HookBase):
    """Keeps a moving average of the parameters.

    The first update copies the weights. After n updates the decay is at most (1 + n) / (10 + n), so
    that the untrained weights of the first steps fade quickly.

    The model has the average while PreciseBN, the checkpointer and the evaluation run, and after
    training. The trained weights are then in this hook's state. A step that AMP skips is not
    averaged. Register it on every rank before ``resume_or_load``, anywhere in the list.
    """

    def __init__(self, decay: float) -> None:
        if not 0 <= decay < 1:
            raise InputError(f"decay is {decay}. Pass a value from 0 to below 1, such as 0.999.")
        self._decay = decay
        self._updates = 0
        self._others: dict[str, Tensor] = {}  # the weights that are not in the model just now
        self._is_applied = False
        self._has_stepped = False

    def _parameters(self) -> dict[str, Tensor]:
        """With the buffers, since freezing a BN layer turns its parameters into buffers."""
        model = unwrap(self.trainer.model)
        return dict(model.named_buffers()) | dict(model.named_parameters())

    def _update(self) -> None:
        """A layer that has been frozen stays in the average, which then settles on its weights."""
        weights = self._parameters()
        known = [name for name in self._others if name in weights]
        if known:
            decay = min(self._decay, (1 + self._updates) / (10 + self._updates))
            update = get_ema_multi_avg_fn(decay)
            averages = [self._others[name] for name in known]
            update(averages, [weights[name].detach() for name in known], None)
        for name, weight in weights.items():
            if weight.requires_grad and name not in self._others:
                self._others[name] = weight.detach().clone()
        self._updates += 1

    def before_train(self) -> None:
        trainer = self.trainer
        kinds = (hooks.PeriodicCheckpointer, hooks.EvalHook, hooks.BestCheckpointer)
        users = precise_bn_hooks(trainer) + hooks_of(trainer, *kinds)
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
            self._update()
            self._has_stepped = False
        self.apply(checkpoint_is_due(trainer) or long_pass_is_due(trainer))

    def after_train(self) -> None:
        self._handle.remove()
        self.apply(True)

    def apply(self, average: bool) -> None:
        """Put the average, or the trained weights, into the model."""
        if average != self._is_applied:
            parameters = self._parameters()
            self._is_applied = average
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
        kind = "trained" if self._is_applied else "average"
        return {kind: dict(self._others), "updates": self._updates}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        parameters = self._parameters()
        self._is_applied = "trained" in state_dict
        self._updates = count_of_updates(state_dict, self.trainer.iter)
        saved = state_dict["trained" if self._is_applied else "average"]
        self._others = {}
        for name, value in saved.items():
            parameter = parameters[name]
            self._others[name] = shard_like(value.to(parameter.device), parameter)


class _PutBack(HookBase):
    """Stands after the last hook that needs the average, so later ones see the trained weights."""

    def __init__(self, average: AverageWeights) -> None:
        self._average = average

    def after_step(self) -> None:
        self._average.apply(False)
