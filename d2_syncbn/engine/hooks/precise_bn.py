"""The PreciseBN hook."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

from detectron2.config import CfgNode, configurable
from detectron2.engine import DefaultTrainer, HookBase, hooks
from detectron2.utils.events import EventStorage
from torch import nn

from ...compat import get_logger, registered_hooks
from ...config import HOOK_REGISTRY, check_num_iter, editable_copy
from ...core.comm.collectives import all_gather_objects, failing_together, get_rank
from ...core.errors import InputError
from ...core.precise_bn.estimator import PreciseBNReport, length_of, update_bn_stats
from ...core.sampling.seeds import precise_bn_seed, preserved_rng
from ...data.train_loader import TrainLoader, build_seeded, build_train_loader
from ...modeling.bn_forward import choose_forward
from ...modeling.build import has_layers_to_update
from ...progress import Progress
from ...recipe.yaml_config import YAMLRecipe
from ..step import Step
from .audit import log_audit
from .schedule import is_due

logger = get_logger(__name__)

_HOW_TO_PLACE = (
    "Override build_hooks and put it in the stock hook's place: "
    "[ours if isinstance(h, hooks.PreciseBN) else h for h in super().build_hooks()]."
)


def precise_bn_config(cfg: CfgNode) -> CfgNode:
    """``cfg`` with the seed of PreciseBN's own data stream."""
    cfg = editable_copy(cfg)
    cfg.SEED = precise_bn_seed(cfg.SEED)
    return cfg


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
        trainer = getattr(self.hook, "trainer", None)
        build = getattr(trainer, "build_train_loader", None)
        is_stock = getattr(build, "__func__", None) is DefaultTrainer.build_train_loader.__func__
        if build is None or is_stock:
            build = build_train_loader
        return build_seeded(partial(build, self._cfg), self._cfg.SEED)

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
        self._data_loader = data_loader
        self._running: Iterator[Any] | None = None
        self._places: list[Any] = []  # each rank's, in loaders other than ours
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
        self._note_places()

    def _check_set_up(self) -> None:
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
        self._prepare_loader()

    def after_step(self) -> None:
        if not is_due(self.trainer.iter, self._period, self.trainer.max_iter):
            return
        place = self.state_dict()
        self.update_stats()
        log_audit(self._model, getattr(self.trainer, "storage", None))
        # A run that is later given more iterations must go on as if it had never ended.
        if place and not is_due(self.trainer.iter, self._period):
            self.load_state_dict(place)

    def update_stats(self) -> PreciseBNReport:
        """Run one pass now. Every rank must call this."""
        if not has_layers_to_update(self._model):
            return PreciseBNReport()
        self._prepare_loader()
        loader = self._data_loader
        step = getattr(self.trainer, "_step", None)
        try:
            with step.as_own_rank() if isinstance(step, Step) else nullcontext():
                report = recalibrate(self._model, self._batches(), self._num_iter)
        finally:
            if isinstance(loader, TrainLoader):
                loader.close()  # its workers would idle until the next pass
        self._note_places()
        return report

    def _batches(self) -> Iterable[Any]:
        loader = self._data_loader
        if self._num_iter is None and isinstance(loader, TrainLoader):
            return loader.every_image_once()
        if self._num_iter is None:
            return loader
        if length_of(loader) is not None:
            if self._places and hasattr(loader, "load_state_dict"):  # as it is after a resume
                loader.load_state_dict(copy.deepcopy(self._own_place()))
            return loader
        if self._running is None:
            with preserved_rng():  # a DataLoader draws its workers' seed here
                self._running = iter(loader)
        return self._running

    def _own_place(self) -> Any:
        """This rank's place in its loader. A resumed run may have more ranks than places."""
        return self._places[get_rank() % len(self._places)]

    def _note_places(self) -> None:
        """Gather the places of users' loaders now, since one rank alone may call `state_dict`."""
        loader = self._data_loader
        if hasattr(loader, "state_dict") and not isinstance(loader, TrainLoader):
            self._places = all_gather_objects(copy.deepcopy(loader.state_dict()))

    def state_dict(self) -> dict[str, Any]:
        if isinstance(self._data_loader, TrainLoader):
            return {"data_loader": self._data_loader.state_dict()}
        return {"data_loaders": self._places} if self._places else {}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._prepare_loader()
        if isinstance(self._data_loader, TrainLoader):
            if "data_loader" in state_dict:
                self._data_loader.load_state_dict(state_dict["data_loader"])
        elif state_dict.get("data_loaders") and hasattr(self._data_loader, "load_state_dict"):
            self._places = state_dict["data_loaders"]
            self._running = None
            self._data_loader.load_state_dict(self._own_place())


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
    options = {} if data_loader is None else {"data_loader": data_loader}
    return YAMLRecipe(cfg).build_precise_bn_hook(model, **options)
