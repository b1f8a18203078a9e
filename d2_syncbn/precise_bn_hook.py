"""The PreciseBN hook, and the registry behind TEST.PRECISE_BN.NAME."""

from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from typing import Any

from detectron2.config import CfgNode, configurable
from detectron2.engine import HookBase, hooks
from detectron2.utils.events import EventStorage
from detectron2.utils.registry import Registry
from torch import nn

from .compat import get_logger, registered_hooks
from .config import check_num_iter, editable_copy, look_up
from .core.batch_norm.kinds import live_bn_layers
from .core.comm.collectives import failing_together, get_rank
from .core.errors import InputError
from .core.precise_bn.estimator import PreciseBNReport, check_layers, length_of, update_bn_stats
from .core.sampling.seeds import preserved_rng
from .data.precise_bn_data import PassData, TrainersLoader
from .engine.hooks.audit import log_audit
from .engine.hooks.schedule import is_due
from .modeling.bn_forward import choose_forward
from .progress import Progress

logger = get_logger(__name__)

HOOK_REGISTRY = Registry("HOOK")
HOOK_REGISTRY.__doc__ = """
Hooks for TEST.PRECISE_BN.NAME. An entry is called as ``entry(cfg, model)`` on every rank, and
returns a ``HookBase``.
"""

_HOW_TO_PLACE = (
    "Override build_hooks and put it in the stock hook's place: "
    "[ours if isinstance(h, hooks.PreciseBN) else h for h in super().build_hooks()]."
)


def has_layers_to_update(model: nn.Module) -> bool:
    """Whether PreciseBN has work to do on the model. It warns if not."""
    layers = live_bn_layers(model)
    if not layers:
        logger.warning(
            "PreciseBN is enabled, but the model has no BN layer in training mode, so it does "
            "nothing. Set the NORM keys to 'SyncBN' or 'BN', or turn PreciseBN off."
        )
    return bool(layers)


def recalibrate(model: nn.Module, batches: Iterable[Any], num_iter: int | None) -> PreciseBNReport:
    """Run `update_bn_stats` on a detector, and log it. Every rank must call this."""
    totals = [total for total in (length_of(batches), num_iter) if total is not None]
    if totals and get_rank() == 0:
        batches = Progress(batches, "PreciseBN", min(totals))
    logger.info("Running PreciseBN.")
    with EventStorage():  # detectors log as they run; that is thrown away
        report = update_bn_stats(model, batches, num_iter, forward=choose_forward(model))
    logger.info(report)
    return report


def _from_config(cfg: CfgNode, model: nn.Module, data_loader: Any = None) -> dict[str, Any]:
    num_iter = cfg.TEST.PRECISE_BN.NUM_ITER
    check_num_iter(num_iter)
    return {
        "period": cfg.TEST.EVAL_PERIOD,
        "model": model,
        "data_loader": TrainersLoader(cfg) if data_loader is None else data_loader,
        "num_iter": None if num_iter == -1 else num_iter,
    }


@HOOK_REGISTRY.register()
class DistributedPreciseBN(HookBase):
    """A drop-in for detectron2's ``hooks.PreciseBN`` that pools the data of all ranks.

    Register it on every rank, before the checkpointer and the evaluator. Build it as
    ``DistributedPreciseBN(cfg, model)``, to use the trainer's ``build_train_loader``, or with the
    arguments below. After each pass it logs whether the ranks agree.

    Args:
        period: run after every that many steps, and after the last. 0 is only after the last.
        data_loader: this rank's batches. A loader with a length starts again for each pass. Any
            other, and one with a ``state_dict``, goes on where the last pass stopped.
        num_iter: batches a pass. None is one exact pass over a sized loader, or over the data
            set of `build_train_loader`'s, without its padding.
    """

    _is_precise_bn = True

    @configurable
    def __init__(
        self, period: int, model: nn.Module, data_loader: Iterable[Any], num_iter: int | None
    ) -> None:
        if num_iter is not None and num_iter < 1:
            raise InputError(f"num_iter is {num_iter}. Pass 1 or more, or None for one exact pass.")
        self._period = period
        self._model = model
        self._num_iter = num_iter
        self._data = PassData(data_loader, num_iter)
        if isinstance(data_loader, TrainersLoader):
            data_loader.hook = self

    @classmethod
    def from_config(cls, cfg: CfgNode, model: nn.Module, data_loader: Any = None) -> dict[str, Any]:
        return _from_config(cfg, model, data_loader)

    def before_train(self) -> None:
        self.check_setup()
        self._data.note_places()

    def check_setup(self) -> None:
        """Refuse a wrong place among the hooks, and a model or loader that cannot work."""
        with failing_together():  # only rank 0 has the stock checkpointer
            registered = registered_hooks(self.trainer)
            if any(isinstance(hook, hooks.PreciseBN) for hook in registered):
                raise InputError(
                    "DistributedPreciseBN is registered beside detectron2's PreciseBN hook, so "
                    f"one would overwrite the other's statistics. {_HOW_TO_PLACE}"
                )
            earlier = registered[: registered.index(self)] if self in registered else []
            for hook in earlier:
                if isinstance(hook, hooks.PeriodicCheckpointer | hooks.EvalHook):
                    raise InputError(
                        f"DistributedPreciseBN is registered after {type(hook).__name__}, which "
                        f"would see the old statistics; register_hooks appends. {_HOW_TO_PLACE}"
                    )
        check_layers(self._model)
        self._data.loader()

    def after_step(self) -> None:
        if is_due(self.trainer.iter, self._period):
            self._run()
        elif self.trainer.iter + 1 == self.trainer.max_iter:
            with self._data.place_kept():  # a run that is extended goes on as if it had not ended
                self._run()

    def _run(self) -> None:
        self.update_stats()
        log_audit(self._model, getattr(self.trainer, "storage", None))

    def update_stats(self) -> PreciseBNReport:
        """Run one pass now. Every rank must call this."""
        if not has_layers_to_update(self._model):
            return PreciseBNReport()
        self._data.loader()
        as_own_rank = getattr(self.trainer, "as_own_rank", nullcontext)  # our trainer has that
        with as_own_rank(), self._data.batches() as batches:
            return recalibrate(self._model, batches, self._num_iter)

    def state_dict(self) -> dict[str, Any]:
        return self._data.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._data.load_state_dict(state_dict)


@HOOK_REGISTRY.register()
@configurable(from_config=_from_config)
def PreciseBN(
    period: int, model: nn.Module, data_loader: Iterable[Any], num_iter: int | None
) -> HookBase:
    """detectron2's own hook, which leaves each rank with the statistics of its own batches."""
    if num_iter is None:
        raise InputError("detectron2's PreciseBN has no exact pass. Give a positive NUM_ITER.")
    hook = hooks.PreciseBN(period, model, data_loader, num_iter)
    if isinstance(data_loader, TrainersLoader):
        data_loader.hook = hook
    return hook


def build_precise_bn_hook(
    cfg: CfgNode, model: nn.Module, *, data_loader: Iterable[Any] | None = None
) -> HookBase | None:
    """The hook that TEST.PRECISE_BN.NAME names. Every rank must call this.

    Args:
        data_loader: the batches to use. By default they come from the ``build_train_loader`` of
            the trainer that the hook is registered with, or else from the config.

    Returns:
        None if TEST.PRECISE_BN.ENABLED is off, or the model has no BN layer in training mode.
    """
    if not cfg.TEST.PRECISE_BN.ENABLED:
        logger.warning("TEST.PRECISE_BN.ENABLED is off, so d2_syncbn's PreciseBN will not run.")
    return build_hook_if_enabled(cfg, model, data_loader)


def build_hook_if_enabled(
    cfg: CfgNode, model: nn.Module, data_loader: Iterable[Any] | None = None
) -> HookBase | None:
    """`build_precise_bn_hook`, for a trainer whose user has not asked for PreciseBN by name."""
    precise_bn = editable_copy(cfg).TEST.PRECISE_BN
    if not precise_bn.ENABLED or not has_layers_to_update(model):
        return None
    entry = look_up(HOOK_REGISTRY, precise_bn.NAME, "TEST.PRECISE_BN.NAME")
    options = {} if data_loader is None else {"data_loader": data_loader}
    with preserved_rng():
        return entry(cfg, model, **options)
