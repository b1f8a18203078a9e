"""The PreciseBN hook, and the registry behind TEST.PRECISE_BN.NAME."""

import itertools
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.engine import DefaultTrainer, HookBase, hooks
from detectron2.utils.events import EventStorage
from detectron2.utils.registry import Registry
from torch import nn

from ...compat import get_logger, registered_hooks
from ...config import editable_copy, look_up
from ...core.batch_norm.kinds import live_bn_layers
from ...core.comm.collectives import failing_together, get_rank, process_count, process_rank
from ...core.comm.context import hosted_ranks
from ...core.errors import InputError
from ...core.precise_bn.audit import audit_bn
from ...core.precise_bn.estimator import PreciseBNReport, length_of, update_bn_stats
from ...core.sampling.seeds import derive_seed, preserved_rng, shared_seed
from ...core.virtual.ranks import VirtualRanks, run_on_replicas
from ...data.train_loader import TrainLoader, build_train_loader
from ...modeling.bn_forward import choose_forward
from ..step import VirtualStep, check_loader
from .schedule import is_due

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


def precise_bn_seed(seed: int | None) -> int:
    return derive_seed(shared_seed(seed), "precise_bn") % 2**31


def precise_bn_config(cfg: CfgNode) -> CfgNode:
    """``cfg`` with the seed of PreciseBN's own data stream."""
    cfg = editable_copy(cfg)
    cfg.SEED = precise_bn_seed(cfg.SEED)
    return cfg


def check_num_iter(num_iter: int) -> None:
    if num_iter < 1 and num_iter != -1:
        raise InputError(
            f"TEST.PRECISE_BN.NUM_ITER is {num_iter}. Use 1 or more, or -1 for one exact pass."
        )


def has_layers_to_update(model: nn.Module) -> bool:
    """Whether PreciseBN has work to do on the model. It warns if not."""
    if not (layers := live_bn_layers(model)):
        logger.warning(
            "PreciseBN is enabled, but the model has no BN layer in training mode, so it does "
            "nothing. Set the NORM keys to 'SyncBN' or 'BN', or turn PreciseBN off."
        )
    return bool(layers)


class _TrainersLoader:
    """Stands for the loader of the trainer that a hook will be registered with.

    A hook built from a config does not know its trainer yet, and that trainer's
    ``build_train_loader`` may use a mapper or a data set that the config does not show.
    """

    def __init__(self, cfg: CfgNode) -> None:
        self._cfg = precise_bn_config(cfg)
        self.hook: HookBase | None = None

    def build(self) -> Iterable[Any]:
        """Every rank must call this."""
        build = getattr(getattr(self.hook, "trainer", None), "build_train_loader", None)
        inherited = getattr(build, "__func__", None) is DefaultTrainer.build_train_loader.__func__
        with preserved_rng():
            return (build_train_loader if build is None or inherited else build)(self._cfg)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.build())


def _from_config(cfg: CfgNode, model: nn.Module, data_loader: Any = None) -> dict[str, Any]:
    num_iter = cfg.TEST.PRECISE_BN.NUM_ITER
    check_num_iter(num_iter)
    return {
        "period": cfg.TEST.EVAL_PERIOD,
        "model": model,
        "data_loader": _TrainersLoader(cfg) if data_loader is None else data_loader,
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
        data_loader: this rank's batches. A loader with a length starts again for each pass, and
            any other goes on where the last pass stopped.
        num_iter: batches a pass. None is one exact pass over a sized loader, or over the data
            set of `build_train_loader`'s, without its padding.
    """

    @configurable
    def __init__(
        self, period: int, model: nn.Module, data_loader: Iterable[Any], num_iter: int | None
    ) -> None:
        if num_iter is not None and num_iter < 1:
            raise InputError(f"num_iter is {num_iter}. Pass 1 or more, or None for one exact pass.")
        self._period, self._model, self._num_iter = period, model, num_iter
        self._data_loader = data_loader
        self._running: Iterator[Any] | None = None
        if isinstance(data_loader, _TrainersLoader):
            data_loader.hook = self
        else:
            self._prepare_loader()

    def _prepare_loader(self) -> None:
        if isinstance(self._data_loader, _TrainersLoader):
            self._data_loader = self._data_loader.build()
        loader = self._data_loader
        has_end = isinstance(loader, TrainLoader) or length_of(loader) is not None
        if self._num_iter is None and not has_end:
            raise InputError(
                "One exact PreciseBN pass needs to know where the data ends. Use a loader that has "
                "a len(), or build_train_loader's with PaddedTrainingSampler, or give a number of "
                "batches."
            )

    @classmethod
    def from_config(cls, cfg: CfgNode, model: nn.Module, data_loader: Any = None) -> dict[str, Any]:
        return _from_config(cfg, model, data_loader)

    def before_train(self) -> None:
        self._check_set_up()

    def _check_set_up(self) -> None:
        with failing_together():  # only rank 0 has the stock checkpointer
            registered = registered_hooks(self.trainer)
            if any(isinstance(hook, hooks.PreciseBN) for hook in registered):
                raise InputError(
                    "DistributedPreciseBN is registered beside detectron2's PreciseBN hook, so "
                    f"one would overwrite the other's statistics. {_HOW_TO_PLACE}"
                )
            for hook in registered[: registered.index(self) if self in registered else 0]:
                if isinstance(hook, hooks.PeriodicCheckpointer | hooks.EvalHook):
                    raise InputError(
                        f"DistributedPreciseBN is registered after {type(hook).__name__}, which "
                        f"would see the old statistics; register_hooks appends. {_HOW_TO_PLACE}"
                    )
        self._prepare_loader()
        if (step := self._step()) is not None:
            check_loader(self._data_loader, step.rank_count, "PreciseBN's loader")

    def after_step(self) -> None:
        if not is_due(self.trainer.iter, self._period, self.trainer.max_iter):
            return
        place = self.state_dict()
        self.update_stats()
        log_audit(self._model, getattr(self.trainer, "storage", None))
        # A run that is later given more iterations must go on as if it had never ended.
        if place and not is_due(self.trainer.iter, self._period, max_iter=0):
            self.load_state_dict(place)

    def update_stats(self) -> PreciseBNReport:
        """Run one pass now. Every rank must call this."""
        if not has_layers_to_update(self._model):
            return PreciseBNReport()
        self._prepare_loader()
        try:
            count = getattr(self._data_loader, "virtual_ranks", 0)
            return recalibrate(self._model, self._batches(), self._num_iter, count, self._step())
        finally:
            if isinstance(self._data_loader, TrainLoader):
                self._data_loader.close()  # its workers would idle until the next pass

    def _step(self) -> VirtualStep | None:
        """The trainer's step, if that runs this hook's model on virtual ranks."""
        step = getattr(self.trainer, "_trainer", None)
        return step if isinstance(step, VirtualStep) and step.model is self._model else None

    def _batches(self) -> Iterable[Any]:
        loader = self._data_loader
        if self._num_iter is None and isinstance(loader, TrainLoader):
            return loader.every_image_once()
        if self._num_iter is None or length_of(loader) is not None:
            return loader
        if self._running is None:
            with preserved_rng():  # a DataLoader draws its workers' seed here
                self._running = iter(loader)
        return self._running

    def state_dict(self) -> dict[str, Any]:
        loader = self._data_loader
        return {"data_loader": loader.state_dict()} if isinstance(loader, TrainLoader) else {}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._prepare_loader()
        if isinstance(self._data_loader, TrainLoader):
            self._data_loader.load_state_dict(state_dict["data_loader"])


@HOOK_REGISTRY.register()
@configurable(from_config=_from_config)
def PreciseBN(
    period: int, model: nn.Module, data_loader: Iterable[Any], num_iter: int | None
) -> HookBase:
    """detectron2's own hook, which leaves each rank with the statistics of its own batches."""
    if num_iter is None:
        raise InputError("detectron2's PreciseBN has no exact pass. Give a positive NUM_ITER.")
    hook = hooks.PreciseBN(period, model, data_loader, num_iter)
    if isinstance(data_loader, _TrainersLoader):
        data_loader.hook = hook
    return hook


def hook_entry(cfg: CfgNode) -> Any:
    return look_up(HOOK_REGISTRY, editable_copy(cfg).TEST.PRECISE_BN.NAME, "TEST.PRECISE_BN.NAME")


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
    if not cfg.TEST.PRECISE_BN.ENABLED or not has_layers_to_update(model):
        return None
    options = {} if data_loader is None else {"data_loader": data_loader}
    with preserved_rng():
        return hook_entry(cfg)(cfg, model, **options)


def log_audit(model: nn.Module, storage: EventStorage | None) -> None:
    """Every rank must call this."""
    audit = audit_bn(model)
    (logger.info if audit.identical else logger.warning)(audit)
    names = ("differing_layers", "mean_spread", "var_spread")
    for name, value in zip(names, (len(audit.spread), *audit.max_spread)):
        if storage is not None:
            storage.put_scalar(f"bn_audit/{name}", value, smoothing_hint=False)


class AuditBN(HookBase):
    """Logs the audit after each pass of a PreciseBN hook that does not log it itself."""

    def __init__(self, period: int) -> None:
        self._period = period

    def after_step(self) -> None:
        if is_due(self.trainer.iter, self._period, self.trainer.max_iter):
            log_audit(self.trainer.model, self.trainer.storage)


def recalibrate(
    model: nn.Module,
    batches: Iterable[Any],
    num_iter: int | None,
    virtual_ranks: int = 0,
    step: VirtualStep | None = None,
) -> PreciseBNReport:
    """Run `update_bn_stats`, and log its report. Every process must call this.

    Args:
        virtual_ranks: that of the loader that ``batches`` come from.
        step: the step that already has replicas of the model, if there is one.
    """
    logger.info("Running PreciseBN.")
    with EventStorage():  # detectors log to it as they run; this one is thrown away
        if virtual_ranks:
            report = _on_virtual_ranks(model, batches, num_iter, virtual_ranks, step)
        else:
            report = _update(model, batches, num_iter)
    logger.info(report)
    return report


def _update(model: nn.Module, batches: Iterable[Any], num_iter: int | None) -> PreciseBNReport:
    progress = "tqdm" if sys.stderr.isatty() else None
    return update_bn_stats(model, batches, num_iter, progress, forward=choose_forward(model))


def _on_virtual_ranks(
    model: nn.Module,
    batches: Iterable[Any],
    num_iter: int | None,
    count: int,
    step: VirtualStep | None,
) -> PreciseBNReport:
    hosted = hosted_ranks(count, process_count())[process_rank()]
    stream = itertools.islice(batches, num_iter)
    # The first batch starts the loader's workers, which must be children of the main thread.
    waiting = [deque([share]) for batch in itertools.islice(stream, 1) for share in batch.shares()]

    def own_batches(slot: int) -> Iterator[Any]:
        while waiting:
            if not waiting[slot]:
                if (batch := next(stream, None)) is None:
                    return
                for queue, share in zip(waiting, batch.shares()):
                    queue.append(share)
            if share := waiting[slot].popleft():
                yield share

    def update(replica: nn.Module) -> PreciseBNReport:
        return _update(replica, own_batches(get_rank() - hosted.start), num_iter)

    # Each rank sets this global switch and puts back what it found, but not in the reverse order.
    stance = getattr(torch.compiler, "set_stance", lambda _: nullcontext())
    with stance("force_eager"):
        if step is not None:
            return step.on_each_rank(update)[0]
        return run_on_replicas(VirtualRanks(model, count), update, seed=("precise_bn",))[0]
