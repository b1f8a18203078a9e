"""The iterations after which periodic work is done, and the hooks that do it."""

from typing import Any

from detectron2.engine import HookBase, hooks

from ...compat import period_of, registered_hooks


def is_due(iteration: int, period: int, max_iter: int = 0) -> bool:
    """True after every ``period`` steps if that is positive, and after the last step."""
    return iteration + 1 == max_iter or (period > 0 and (iteration + 1) % period == 0)


def evaluation_is_due(iteration: int, period: int, max_iter: int) -> bool:
    """Whether detectron2's ``EvalHook`` runs in ``after_step``. Its last run is in after_train."""
    return iteration + 1 != max_iter and is_due(iteration, period)


def hooks_of(trainer: Any, *kinds: type) -> list[Any]:
    return [hook for hook in registered_hooks(trainer) if isinstance(hook, kinds)]


def precise_bn_hooks(trainer: Any) -> list[HookBase]:
    """Ours, detectron2's, and the entry of HOOK_REGISTRY that our trainer built."""
    built = getattr(trainer, "_precise_bn", None)
    return [
        hook
        for hook in registered_hooks(trainer)
        if hook is built or isinstance(hook, hooks.PreciseBN) or hasattr(hook, "_is_precise_bn")
    ]


def long_pass_is_due(trainer: Any, ahead: int = 0) -> bool:
    """Whether PreciseBN or an evaluation follows the trainer's step, or the one ``ahead`` of it."""
    now = trainer.iter + ahead
    end = trainer.max_iter
    default = trainer.settings.eval_period if hasattr(trainer, "settings") else 0
    if any(is_due(now, period_of(hook, default), end) for hook in precise_bn_hooks(trainer)):
        return True
    evaluations = hooks_of(trainer, hooks.EvalHook)
    return any(evaluation_is_due(now, period_of(hook), end) for hook in evaluations)


def checkpoint_is_due(trainer: Any, ahead: int = 0) -> bool:
    """Whether a checkpoint follows the trainer's step, or the one ``ahead`` of it."""
    savers = hooks_of(trainer, hooks.PeriodicCheckpointer)
    return any(is_due(trainer.iter + ahead, hook.period, trainer.max_iter) for hook in savers)


def move_before(hook: HookBase, others: list[Any]) -> None:
    """From its own ``before_train``, move ``hook`` up to stand before all of ``others``."""
    listed = registered_hooks(hook.trainer)
    first = min(listed.index(other) for other in (hook, *others))
    listed.remove(hook)
    listed.insert(first, hook)
