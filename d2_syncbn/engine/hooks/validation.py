"""TEST.VAL_LOSS: the model's training losses on the test sets."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from detectron2.engine import hooks
from detectron2.utils.events import CommonMetricPrinter, EventStorage, get_event_storage
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...compat import get_logger, local_group_of
from ...core.batch_norm.kinds import unwrap
from ...core.comm.collectives import broadcast_object, failing_together, get_rank
from ...core.comm.gather import gather_samples
from ...core.comm.groups import alone
from ...core.errors import InputError, describe
from ...core.sampling.seeds import derive_seed, on_device_of, seed_rng, seeded_rng
from ...core.state.snapshot import Snapshot
from ...data.eval_loader import build_test_loader
from ...data.spec import image_key, without_part
from ...progress import Progress
from ...recipe import Recipe, recipe_of
from ..parallel import unshard
from ..virtual_step import repeatably
from .schedule import hooks_of, move_before

logger = get_logger(__name__)


class ValidationLoss(hooks.EvalHook):
    """Logs the losses on the test sets at each evaluation, as ``val/total_loss`` and so on.

    A second model, from the trainer's ``build_model``, gets rank 0's weights and runs each image
    alone, as a world of one rank, with stored BN statistics and without dropout. So training is
    not affected, and the figures depend on the weights only. Register it on every rank; it finds
    its own place.

    Args:
        mapper: gives a record its labels at the test size. The default is the config's.
    """

    def __init__(self, cfg: Any, *, mapper: Callable[[Any], Any] | None = None) -> None:
        self._recipe = recipe_of(cfg).for_inference()
        super().__init__(self._recipe.settings.eval_period, self._evaluate)
        with failing_together():
            sets, default_mapper = self._recipe.labelled_test_sets()
            self._mapper = mapper or default_mapper
            _check_labels(sets, self._recipe)

    def before_train(self) -> None:
        move_before(self, hooks_of(self.trainer, hooks.PeriodicWriter, hooks.BestCheckpointer))

    def _evaluate(self) -> dict[str, Any]:
        return self.measure(self.trainer.model, self.trainer.build_model)

    def measure(
        self, model: nn.Module, build: Callable[[Any], nn.Module] | None = None
    ) -> dict[str, Any]:
        """The means over all images, and with several sets over each. Every rank must call this."""
        weights = _weights_of_rank_0(model)
        sets, _ = self._recipe.labelled_test_sets()  # a resume may have divided them otherwise
        loader = self._build_loader(sets)
        with (
            failing_together(),
            alone() as group,
            local_group_of(group),
            self._recipe.repeatable_threads(),
            on_device_of(model),
            EventStorage(1),
            repeatably(),
        ):
            twin = self._recipe.complete_model(build)
            own = _losses(_filled(twin, weights), loader)
        losses = gather_samples(own)
        results: dict[str, Any] = {"val": _means(losses.values())}
        if len(sets) > 1:
            for name in sets:
                of_set = (value for key, value in losses.items() if key[0] == name)
                results[without_part(name)] = {"val": _means(of_set)}
        listed = ", ".join(f"val/{name}: {value:.4f}" for name, value in results["val"].items())
        logger.info(f"Losses on {len(losses)} test images: {listed}")
        return results

    def _build_loader(self, sets: dict[str, Any]) -> Iterable[Any]:
        items = [
            (name, number, record)
            for name, records in sets.items()
            for number, record in enumerate(records)
        ]
        workers = self._recipe.num_workers or 0
        return build_test_loader(items, mapper=partial(_map, self._mapper), num_workers=workers)


class ProgressPrinter(CommonMetricPrinter):
    """Leaves out the validation losses, for which it would print the median of past evaluations."""

    def write(self) -> None:
        histories = get_event_storage().histories()
        names = [name for name in histories if "/val/" in f"/{name}"]
        hidden = {name: histories.pop(name) for name in names}
        try:
            super().write()
        finally:
            histories.update(hidden)


def _weights_of_rank_0(model: nn.Module) -> dict[str, Any]:
    """Rank 0's state dict, on the CPU. Every rank must call this."""
    state = unshard(unwrap(model).state_dict())
    on_cpu = {}
    if get_rank() == 0:
        for name, value in state.items():
            on_cpu[name] = value.cpu() if isinstance(value, Tensor) else value
    return broadcast_object(on_cpu)


def _check_labels(sets: dict[str, Any], recipe: Recipe) -> None:
    for name, records in (sets or {recipe.key("test_sets"): []}).items():
        if not any(r.get("annotations") or "sem_seg_file_name" in r for r in records):
            raise InputError(
                f"{recipe.key('val_loss')} needs test images with labels, and {name!r} has none. "
                "Name a test set that has them, or turn the key off."
            )


def _map(mapper: Callable[[Any], Any], item: tuple[str, int, dict[str, Any]]) -> Any:
    name, number, record = item
    seed = derive_seed("validation", image_key(record))
    with seeded_rng(seed):
        return (name, number), seed, mapper(record)


def _filled(model: nn.Module, state: dict[str, Any]) -> nn.Module:
    """``model`` with these weights, in training mode only where that selects the losses."""
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        raise InputError(
            "The validation loss runs a second model from build_model, and the trained one does "
            f"not fit it. Make all changes to the model in build_model. {describe(error)}"
        ) from None
    for name, module in model.train().named_modules():
        is_dropout = re.search("Drop(out|Path|Block)|StochasticDepth", type(module).__name__)
        has_stored_state = hasattr(module, "running_mean") or name == "backbone"
        if is_dropout or has_stored_state or isinstance(module, nn.MultiheadAttention):
            module.eval()
    return model


class _NoDropout(TorchFunctionMode):
    """For modules that must be in training mode, and call a dropout function themselves."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "dropout" in getattr(func, "__name__", ""):
            return args[0]
        kwargs = dict(kwargs or {})
        if "dropout_p" in kwargs:  # attention functions have this option
            kwargs["dropout_p"] = 0.0
        return func(*args, **kwargs)


@torch.no_grad()
def _losses(model: nn.Module, loader: Iterable[Any]) -> dict[Any, dict[str, float]]:
    before = Snapshot(model)
    results = {}
    for [(key, seed, sample)] in Progress(loader, "Measuring the validation loss"):
        if sample is not None:  # a mapper returns None to skip an image
            seed_rng(seed, device=True)
            with _NoDropout():
                losses = model([sample])
            losses = {"total_loss": losses} if isinstance(losses, Tensor) else losses
            results[key] = {name: float(loss) for name, loss in losses.items()}
            before.restore()  # so that RetinaNet's moving normaliser cannot make order matter
    return results


def _means(images: Iterable[dict[str, float]]) -> dict[str, float]:
    listed = list(images)
    sums: dict[str, float] = defaultdict(float)
    for losses in listed:
        for name, value in losses.items():
            sums[name] += value
    sums["total_loss"] = sum(sums.values())
    return {name: total / len(listed) for name, total in sums.items()}
