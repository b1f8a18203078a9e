"""The iterations after which periodic work is done."""


def is_due(iteration: int, period: int, max_iter: int) -> bool:
    """True after every ``period`` steps if that is positive, and after the last step."""
    return iteration + 1 == max_iter or (period > 0 and (iteration + 1) % period == 0)


def evaluation_is_due(iteration: int, period: int, max_iter: int) -> bool:
    """Whether detectron2's ``EvalHook`` runs in ``after_step``. Its last run is in after_train."""
    return iteration + 1 != max_iter and is_due(iteration, period, max_iter)
