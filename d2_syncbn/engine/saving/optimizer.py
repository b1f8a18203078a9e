"""Restoring an optimizer and its schedule, so that what the user has since changed takes effect."""

from collections.abc import Container, Mapping, Sequence
from typing import Any

from detectron2.solver import LRMultiplier
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ...core.batch_norm.kinds import unwrap
from ...core.origin import module_of
from ...migration.checkpoints import describe_optimizer
from ..parallel import shard_like
from .part import StatePart


def _configured(group: Mapping[str, Any]) -> dict[str, Any]:
    """A parameter group's options, without the rate that the schedule sets."""
    return {key: value for key, value in group.items() if key not in ("params", "lr")}


def _schedule_options(scheduler: Any) -> dict[str, Any]:
    """A scheduler's settings, such as its milestones. Loading its state would overwrite them."""
    options = {}
    for key, value in getattr(scheduler, "__dict__", {}).items():
        if key == "base_lrs" or key.startswith("_"):
            continue
        is_sequence = isinstance(value, list | tuple) and not any(map(callable, value))
        if is_sequence or isinstance(value, int | float | str):
            options[key] = value
    return options


class OptimizerState(StatePart):
    """Remembers the options of an optimizer and its scheduler as the config gave them.

    On a resume, an option that the config now gives otherwise gets the new value. All others get
    their saved values, since a hook may have changed them.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer  # scripts replace its scheduler and its step after building it
        self._optimizer = trainer.optimizer
        self._schedule = _schedule_options(trainer.scheduler)
        self._options = [_configured(group) for group in self._optimizer.param_groups]
        self._names = {id(p): name for name, p in unwrap(trainer.model).named_parameters()}

    def _parameters(self) -> dict[str, nn.Parameter]:
        """The parameters by name, in the order in which the optimizer's state dict numbers them."""
        listed = [p for group in self._optimizer.param_groups for p in group["params"]]
        return {self._names.get(id(p), f"#{number}"): p for number, p in enumerate(listed)}

    def states_of(self, names: Container[str]) -> dict[str, Any]:
        """A copy of the state of these parameters, for a rank on which they are not rank 0's."""
        states = self._optimizer.state
        parameters = self._parameters().items()
        own = {name: states[p] for name, p in parameters if name in names and p in states}
        return tree_map_only(Tensor, lambda tensor: tensor.to("cpu", copy=True), own)

    def load_states(self, own: Mapping[str, Any]) -> None:
        """Put what `states_of` gave in place of rank 0's, after `load`."""
        state = self._optimizer.state_dict()
        numbered = enumerate(self._parameters())
        state["state"] |= {number: own[name] for number, name in numbered if name in own}
        self._optimizer.load_state_dict(state)

    def entries(self) -> dict[str, Any]:
        """The parameters' names and the config's options, which a resume compares with its own."""
        scheduler = self._trainer.scheduler
        description = {
            "parameters": list(self._parameters()),
            "options": self._options,
            "schedule": self._schedule,
            "scheduled_rates": scheduler.get_lr() if isinstance(scheduler, LRMultiplier) else None,
        }
        return {"optimizer": description}

    def load(self, state: Mapping[str, Any]) -> None:
        step = self._trainer._trainer
        if state["_trainer"].get("grad_scaler") and hasattr(step, "grad_scaler"):
            step.grad_scaler.load_state_dict(state["_trainer"]["grad_scaler"])
        scheduler = self._trainer.scheduler
        saved = state["_trainer"].get("optimizer")
        description = state["d2_syncbn"].get("optimizer")
        rates_changed = True
        if saved is not None:
            names = list(self._parameters())
            description = description or describe_optimizer(
                saved, self._optimizer.param_groups, names
            )
            rates_changed = self._load_optimizer(saved, description)
        groups = self._optimizer.param_groups
        if rates_changed and hasattr(scheduler, "base_lrs"):
            scheduler.base_lrs = [group["initial_lr"] for group in groups]
        self._update_schedule(scheduler, description or {}, state["iteration"] + 1)

    def _update_schedule(self, scheduler: Any, description: Mapping[str, Any], steps: int) -> None:
        """Give the scheduler the options that the config has changed, and apply its rates."""
        old = description.get("schedule", {})
        changed = {key: now for key, now in self._schedule.items() if old.get(key, now) != now}
        if changed:
            vars(scheduler).update(changed)
            if not module_of(type(scheduler)).startswith("torch."):  # torch's scale the last rate
                self._set_rates(scheduler.get_lr())
        if isinstance(scheduler, LRMultiplier):  # the schedule, or MAX_ITER, may have changed
            scheduler.last_epoch = steps
            rates = scheduler.get_lr()
            if rates != description.get("scheduled_rates"):
                self._set_rates(rates)

    def _set_rates(self, rates: Sequence[float]) -> None:
        for group, rate in zip(self._optimizer.param_groups, rates):
            group["lr"] = rate

    def _load_optimizer(self, saved: Mapping[str, Any], description: Mapping[str, Any]) -> bool:
        """Load by parameter name, since the groups may differ. Return whether a base LR changed."""
        parameters = self._parameters()
        saved_numbers = {name: number for number, name in enumerate(description["parameters"])}
        sources = [saved_numbers.get(name) for name in parameters]
        state = {}
        for number, (source, parameter) in enumerate(zip(sources, parameters.values())):
            entry = saved["state"].get(source)
            if entry is not None:
                state[number] = {key: shard_like(value, parameter) for key, value in entry.items()}
        groups = self._optimizer.state_dict()["param_groups"]
        rates_changed = len(groups) != len(saved["param_groups"])
        group_of_saved = {
            number: group_index
            for group_index, group in enumerate(saved["param_groups"])
            for number in group["params"]
        }
        for group, options in zip(groups, self._options):
            numbers = [sources[number] for number in group["params"]]
            group_indices = [
                group_of_saved[number] for number in numbers if number in group_of_saved
            ]
            if not group_indices:  # all of its parameters are new
                continue
            changed = _changed(options, description["options"], group_indices[0])
            _restore_group(group, saved["param_groups"][group_indices[0]], changed)
            rates_changed |= "initial_lr" in changed
        self._optimizer.load_state_dict({**saved, "state": state, "param_groups": groups})
        return rates_changed


def _restore_group(group: dict[str, Any], saved: dict[str, Any], changed: dict[str, Any]) -> None:
    """Take the saved options, apart from the ``changed`` ones. A new base LR scales the rate."""
    group.update(saved | changed | {"params": group["params"]})
    if "initial_lr" in changed and saved.get("initial_lr"):
        group["lr"] = saved["lr"] * changed["initial_lr"] / saved["initial_lr"]


def _changed(
    options: Mapping[str, Any], saved: Sequence[Mapping[str, Any]], group_index: int
) -> dict[str, Any]:
    """The options that differ from those of the saved parameter group."""
    old = saved[group_index] if group_index < len(saved) else {}  # a hook may have added the group
    return {key: value for key, value in options.items() if key not in old or old[key] != value}
