"""The PreciseBN hook."""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.engine import DefaultTrainer, HookBase, hooks
from detectron2.utils.events import EventStorage
from torch import nn

from ...compat import get_logger, registered_hooks
from ...config import HOOK_REGISTRY, check_num_iter, editable_copy, thread_ranks
from ...core.batch_norm.kinds import unwrap
from ...core.comm.collectives import all_gather_objects, failing_together, get_rank
from ...core.comm.context import USE_PROCESSES
from ...core.errors import InputError
from ...core.precise_bn.estimator import PreciseBNReport, length_of, update_bn_stats
from ...core.sampling.seeds import precise_bn_seed, preserved_rng
from ...core.virtual.ranks import VirtualRanks
from ...data.hosted import RankLoaders, are_processes, own_shares, unused_ranks
from ...data.train_loader import TrainLoader, build_for_ranks, build_train_loader
from ...modeling.bn_forward import choose_forward
from ...modeling.build import has_layers_to_update
from ...progress import Progress
from ...recipe.yaml_config import YAMLRecipe
from ..virtual_step import ThreadStep, VirtualStep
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


def recalibrate(
    model: nn.Module,
    batches: Callable[[], Iterable[Any]],
    num_iter: int | None,
    virtual_ranks: int = 0,
    each: Callable[..., list[Any]] | None = None,
) -> PreciseBNReport:
    """Run `update_bn_stats` on real or virtual ranks, and log it. Every process must call this.

    Args:
        batches: each rank calls it to get its batches.
        each: runs a function as each virtual rank of this process, if the model already has them.
    """

    def update(model: nn.Module) -> PreciseBNReport:
        own = batches()
        totals = [total for total in (length_of(own), num_iter) if total is not None]
        if totals and get_rank() == 0:
            own = Progress(own, "PreciseBN", min(totals))
        return update_bn_stats(model, own, num_iter, forward=choose_forward(model))

    logger.info("Running PreciseBN.")
    if virtual_ranks and each is None:
        each = partial(VirtualRanks(model, virtual_ranks).each, seed=("precise_bn",))
    # Set once around all virtual ranks. They take turns, so each would restore another's value.
    stance = getattr(torch.compiler, "set_stance", lambda _: nullcontext())
    with EventStorage(), stance("force_eager"):  # detectors log as they run; that is thrown away
        report = update(model) if each is None else each(update)[0]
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
        cfg = self._cfg
        with preserved_rng():
            return build_for_ranks(thread_ranks(cfg), cfg.SEED, partial(build, cfg))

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
        self._running: dict[int, Iterator[Any]] = {}  # by rank
        self._places: list[Any] = []  # each rank's, in loaders other than ours
        self._backwards: int | None = None  # `VirtualRanks.backwards_so_far` at the start
        if isinstance(data_loader, _TrainersLoader):
            data_loader.hook = self
        else:
            self._prepare_loader()

    def _prepare_loader(self) -> None:
        if isinstance(self._data_loader, _TrainersLoader):
            self._data_loader = self._data_loader.build()
        has_end = isinstance(self._own, TrainLoader) or length_of(self._own) is not None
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
        self._backwards = VirtualRanks.backwards_so_far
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
        step = self._step()
        if isinstance(step, ThreadStep) and self._virtual_ranks != step.rank_count:
            raise InputError(
                "PreciseBN's loader shares its batches between processes, not virtual ranks. Leave "
                f"out data_loader=, so that the hook builds one for each rank. {USE_PROCESSES}"
            )

    @property
    def _own(self) -> Any:
        """The running rank's loader."""
        return getattr(self._data_loader, "own", self._data_loader)

    @property
    def _virtual_ranks(self) -> int:
        """How many virtual ranks the loader serves as threads."""
        count = getattr(self._data_loader, "virtual_ranks", 0)
        if isinstance(self._step(), ThreadStep) or isinstance(self._data_loader, RankLoaders):
            return count
        return 0 if are_processes(count) else count

    def after_step(self) -> None:
        took_no_virtual_step = self._backwards == VirtualRanks.backwards_so_far and not self._step()
        if self._virtual_ranks and took_no_virtual_step:
            raise unused_ranks(self._virtual_ranks)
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
        step = self._step()
        batches = self._batches
        if self._virtual_ranks and not isinstance(loader, RankLoaders):
            batches = own_shares(itertools.islice(batches(), self._num_iter))
        try:
            each = None if step is None else step.on_each_rank
            report = recalibrate(self._model, batches, self._num_iter, self._virtual_ranks, each)
        finally:
            if isinstance(loader, TrainLoader):
                loader.close()  # its workers would idle until the next pass
        self._note_places()
        return report

    def _step(self) -> Any:
        """The step of our trainer, if that runs this hook's model on virtual ranks."""
        step: Any = getattr(self.trainer, "_step", None)
        is_virtual = isinstance(step, VirtualStep)
        return step if is_virtual and unwrap(step.model) is unwrap(self._model) else None

    def _batches(self) -> Iterable[Any]:
        loader = self._own
        if self._num_iter is None and isinstance(loader, TrainLoader):
            return loader.every_image_once()
        if self._num_iter is None:
            return loader
        if length_of(loader) is not None:
            if self._places and hasattr(loader, "load_state_dict"):  # as it is after a resume
                loader.load_state_dict(copy.deepcopy(self._own_place()))
            return loader
        if get_rank() not in self._running:
            with preserved_rng():  # a DataLoader draws its workers' seed here
                self._running[get_rank()] = iter(loader)
        return self._running[get_rank()]

    def _own_place(self) -> Any:
        """The running rank's place in its loader. A resumed run may have more ranks than places."""
        return self._places[get_rank() % len(self._places)]

    def _on_each_rank(self, work: Callable[[], Any]) -> Any:
        step = self._step()
        return step.on_each_rank(lambda _: work())[0] if step else work()

    def _note_places(self) -> None:
        """Gather the places of users' loaders now, since one rank alone may call `state_dict`."""
        if hasattr(self._own, "state_dict") and not isinstance(self._own, TrainLoader):
            self._places = self._on_each_rank(
                lambda: all_gather_objects(copy.deepcopy(self._own.state_dict()))
            )

    def state_dict(self) -> dict[str, Any]:
        if isinstance(self._data_loader, TrainLoader):
            return {"data_loader": self._data_loader.state_dict()}
        return {"data_loaders": self._places} if self._places else {}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._prepare_loader()
        if isinstance(self._data_loader, TrainLoader):
            if "data_loader" in state_dict:
                self._data_loader.load_state_dict(state_dict["data_loader"])
        elif state_dict.get("data_loaders") and hasattr(self._own, "load_state_dict"):
            self._places = state_dict["data_loaders"]
            self._running = {}
            self._on_each_rank(lambda: self._own.load_state_dict(self._own_place()))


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
    options = {} if data_loader is None else {"data_loader": data_loader}
    return YAMLRecipe(cfg).build_precise_bn_hook(model, **options)
