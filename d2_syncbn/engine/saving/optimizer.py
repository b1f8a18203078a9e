"""Restoring an optimizer and its schedule, so that what the user has since changed takes effect."""

from collections.abc import Mapping, Sequence
from typing import Any

from detectron2.solver import LRMultiplier
from torch import nn
from torch.optim import Optimizer

from ...core.batch_norm.kinds import unwrap
from ...core.errors import InputError
from ...core.origin import module_of
from ..parallel import shard_like


def _configured(group: Mapping[str, Any]) -> dict[str, Any]:
    """A parameter group's options, without the rate that the schedule sets."""
    return {key: value for key, value in group.items() if key not in ("params", "lr")}


def _schedule_options(scheduler: Any) -> dict[str, Any]:
    """A scheduler's settings, such as its milestones. Loading its state would overwrite them."""
    plain = int | float | str | list | tuple
    return {
        key: value
        for key, value in getattr(scheduler, "__dict__", {}).items()
        if isinstance(value, plain) and key != "base_lrs" and not key.startswith("_")
        if not (isinstance(value, list | tuple) and any(map(callable, value)))
    }


class OptimizerState:
    """Remembers the options of an optimizer and its scheduler as the config gave them.

    On a resume, an option that the config now gives otherwise gets the new value. All others get
    their saved values, since a hook may have changed them.
    """

    def __init__(self, model: nn.Module, optimizer: Optimizer, scheduler: Any) -> None:
        self._optimizer = optimizer
        self._schedule = _schedule_options(scheduler)
        self._options = [_configured(group) for group in optimizer.param_groups]
        self._names = {id(p): name for name, p in unwrap(model).named_parameters()}

    def _parameters(self) -> dict[str, nn.Parameter]:
        """In the order in which a state dict numbers them."""
        listed = [p for group in self._optimizer.param_groups for p in group["params"]]
        return {self._names.get(id(p), f"#{number}"): p for number, p in enumerate(listed)}

    def describe(self, scheduler: Any) -> dict[str, Any]:
        """What `load` needs besides the optimizer's own state dict."""
        return {
            "parameters": list(self._parameters()),
            "options": self._options,
            "schedule": self._schedule,
            "scheduled_rates": scheduler.get_lr() if isinstance(scheduler, LRMultiplier) else None,
        }

    def load(
        self,
        saved: Mapping[str, Any] | None,
        description: Mapping[str, Any] | None,
        scheduler: Any,
        steps: int,
    ) -> None:
        """Call this after the scheduler has got its saved state.

        Args:
            description: from `describe`. Checkpoints before format version 2 have none.
        """
        rates_changed = True
        if saved is not None:
            description = description or self._describe_old(saved)
            rates_changed = self._load_optimizer(saved, description)
        groups = self._optimizer.param_groups
        if rates_changed and hasattr(scheduler, "base_lrs"):
            scheduler.base_lrs = [group["initial_lr"] for group in groups]
        old = (description or {}).get("schedule", {})
        changed = {k: v for k, v in self._schedule.items() if old.get(k, v) != v}
        if changed:
            vars(scheduler).update(changed)
            if not module_of(type(scheduler)).startswith("torch."):  # torch's scale the last rate
                for group, rate in zip(groups, scheduler.get_lr()):
                    group["lr"] = rate
        if isinstance(scheduler, LRMultiplier):  # the schedule, or MAX_ITER, may have changed
            scheduler.last_epoch = steps
            rates = scheduler.get_lr()
            if rates != (description or {}).get("scheduled_rates"):
                for group, rate in zip(groups, rates):
                    group["lr"] = rate

    def _describe_old(self, saved: Mapping[str, Any]) -> dict[str, Any]:
        sizes, saved_sizes = (
            [len(group["params"]) for group in groups]
            for groups in (self._optimizer.param_groups, saved["param_groups"])
        )
        if sizes != saved_sizes:
            raise InputError(
                f"Cannot resume: the saved optimizer has parameter groups of the sizes "
                f"{saved_sizes}, and the config gives {sizes}. Restore the saved run's options "
                "for biases, norms and frozen layers."
            )
        options = [_configured(group) for group in saved["param_groups"]]
        return {"parameters": list(self._parameters()), "options": options}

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
        places = {n: i for i, group in enumerate(saved["param_groups"]) for n in group["params"]}
        groups = self._optimizer.state_dict()["param_groups"]
        rates_changed = len(groups) != len(saved["param_groups"])
        for group, options in zip(groups, self._options):
            place = next(
                (places[sources[n]] for n in group["params"] if sources[n] in places), None
            )
            if place is not None:
                old = saved["param_groups"][place]
                changed = _changed(options, description["options"], place)
                group.update(old | changed | {"params": group["params"]})
                if "initial_lr" in changed and old.get("initial_lr"):
                    group["lr"] = old["lr"] * changed["initial_lr"] / old["initial_lr"]
                rates_changed |= "initial_lr" in changed
        self._optimizer.load_state_dict({**saved, "state": state, "param_groups": groups})
        return rates_changed


def _changed(
    options: Mapping[str, Any], saved: Sequence[Mapping[str, Any]], place: int
) -> dict[str, Any]:
    old = saved[place] if place < len(saved) else {}  # a hook may have added the group
    return {key: value for key, value in options.items() if key not in old or old[key] != value}
