"""`Recipe`: a run's settings, and how to build its parts."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any, ClassVar

import torch
from detectron2.data import MetadataCatalog
from detectron2.engine import HookBase
from detectron2.utils.file_io import PathManager
from torch import nn

from ..compat import fix_openmp_thread_count
from ..core.batch_norm.convert import name_layers
from ..core.batch_norm.paths import pinned
from ..core.errors import Check, InputError
from ..core.files import write_atomically
from ..core.memory.out_of_memory import detect_caught_out_of_memory
from ..core.repeatable.table import deterministic_kernels
from ..data.catalog import Datasets
from ..data.needs import Needs
from ..modeling.deterministic import check_deterministic_model
from ..samplers import check_batch_size
from ..trust.configs import note_own_dump
from .settings import Settings, check_minimum, is_local
from .text import flat_text

Mapper = Callable[[dict[str, Any]], Any]

_NAMES = [option.name for option in fields(Settings)]

_NEEDS = (
    "masks",
    "mask_format",
    "crop",
    "keypoints",
    "keypoint_count",
    "detections",
    "filter_empty",
)


class _ConfigValue:
    """An attribute of `Recipe` that reads the config key of its name. It is None without one."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, recipe: "Recipe | None", owner: type) -> Any:
        return self if recipe is None else recipe.get(recipe.key(self._name))


class Recipe(ABC):
    """A config of either kind. Its methods never change the config, and return new recipes."""

    _kind: ClassVar[str]
    _keys: ClassVar[dict[str, str]]  # the config keys of the names that are not in `Settings`

    builds_precise_bn_loader: ClassVar[bool] = False  # with the hook, which else does so later

    batch_size = _ConfigValue()
    num_workers = _ConfigValue()
    reference_world_size = _ConfigValue()
    filter_empty = _ConfigValue()
    flip_pairs = _ConfigValue()
    image_format = _ConfigValue()
    pixel_mean = _ConfigValue()
    pixel_std = _ConfigValue()
    test_augmentation = _ConfigValue()

    def __init__(self, cfg: Any) -> None:
        self.cfg = cfg
        values = {name: value for name, (_, value) in self._found(_NAMES).items()}
        self.settings = Settings(**values)

    def key(self, name: str) -> str:
        """The config key behind a field of `Settings` or an entry of ``_keys``, or ""."""
        if name in _NAMES:
            return Settings.__dataclass_fields__[name].metadata[self._kind] or ""
        return self._keys.get(name, "")

    def _found(self, names: Iterable[str]) -> dict[str, tuple[str, Any]]:
        """The key and the value of each of these names that the config has a value for."""
        found = {}
        for name in names:
            key = self.key(name)
            value = self.get(key)
            if value is not None:
                found[name] = key, value
        return found

    def changed(self, **values: Any) -> "Recipe":
        """A recipe with other values for the names that `key` takes."""
        return self.with_values({self.key(name): value for name, value in values.items()})

    def as_text(self) -> dict[str, str]:
        """Every value by its dotted key, spelled so that equal configs give equal text."""
        return flat_text(self._as_dict())

    def save(self, path: str) -> None:
        """Dump the config. A kill or a full disk leaves an earlier dump as it was."""
        text, pickled = self._dump()
        note_own_dump(pickled or text)
        _write(path, text)
        if pickled is not None:
            _write(f"{path}.pkl", pickled)
        elif PathManager.exists(f"{path}.pkl"):
            PathManager.rm(f"{path}.pkl")

    def with_class_counts(self) -> "Recipe":
        """A recipe in which each head's NUM_CLASSES of -1 is the training set's number."""
        keys = [
            key
            for key, text in self.as_text().items()
            if text == "-1" and re.fullmatch(r"model\.(.+\.)?num_classes", key, re.IGNORECASE)
        ]
        return self.with_values({key: self._class_count(key) for key in keys}) if keys else self

    def _class_count(self, key: str) -> int:
        datasets = self.datasets()
        advice = f"{key} is -1, which takes the number of classes from the first training set"
        try:
            things = None if "sem_seg" in key.lower() else datasets.classes()
            classes = things or datasets.classes("stuff")
        except (InputError, OSError, AssertionError) as error:
            raise InputError(f"{advice}. Give the number, or mend that set: {error}") from None
        if not classes:
            raise InputError(f"{advice}, and that names none. Give the number.")
        return len(classes)

    def virtual_ranks(self) -> int:
        """Their number, or 0. A wrong one is refused here, before that many processes start."""
        count = self.settings.virtual_ranks
        check_minimum(count, 0, self.key("virtual_ranks"))
        size = self.batch_size
        if count and size is not None and not self.reference_world_size:
            check_batch_size(size, count, self.key("batch_size"))
        return count

    def needs(self) -> Needs:
        """What the model asks of its data."""
        needs = {}
        for name, (key, value) in self._found(_NEEDS).items():
            if value is not False:
                needs[name] = (key, value)
        key = self.key("keypoint_sigmas")
        needs["keypoint_sigmas"] = (key, self.get(key) or ())
        return needs

    def class_names(self, use: str, kind: str = "thing") -> list[str] | None:
        """Those of the first set for "train" or "test", once that is registered."""
        names = self.datasets().names(use)
        classes = MetadataCatalog.get(names[0]).get(f"{kind}_classes") if names else None
        return None if classes is None else list(classes)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Set torch's process-wide switches as the config asks, and put them back afterwards."""
        settings = self.settings
        cudnn = torch.backends.cudnn
        fix_openmp_thread_count()
        with ExitStack() as stack:
            stack.enter_context(pinned(settings.kernels))
            stack.callback(setattr, cudnn, "benchmark", cudnn.benchmark)
            cudnn.benchmark |= settings.cudnn_benchmark
            if settings.float32_precision and settings.device.startswith("cuda"):
                stack.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
                stack.callback(
                    torch.set_float32_matmul_precision, torch.get_float32_matmul_precision()
                )
                torch.set_float32_matmul_precision(settings.float32_precision)
                cudnn.allow_tf32 = settings.float32_precision != "highest"
            if settings.deterministic:
                stack.enter_context(deterministic_kernels())
                stack.enter_context(detect_caught_out_of_memory())
            if settings.virtual_ranks:
                stack.enter_context(self.repeatable_threads())
            yield

    @contextmanager
    def repeatable_threads(self) -> Iterator[None]:
        """Use one CPU thread, since a convolution's rounding depends on the number of threads."""
        before = torch.get_num_threads()
        if self.settings.device == "cpu" and "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(1)
        try:
            yield
        finally:
            torch.set_num_threads(before)

    def complete_model(self, build: Callable[[Any], nn.Module] | None = None) -> nn.Module:
        """The model with the layers that the config asks for.

        Args:
            build: a trainer's ``build_model``, which may not know of our layers.
        """
        model = self.build_model() if build is None else self._convert(build(self.cfg))
        if self.settings.deterministic:
            check_deterministic_model(model)
        name_layers(model)
        return model

    def test_with_augmentation(self, model: nn.Module, builders: Any = None) -> dict[str, Any]:
        """The results of TEST.AUG, which only a YAML config has."""
        return {}

    def check_new_run(self, loader: Any) -> None:  # noqa: B027
        """Refuse a key that has no effect. A saved run that has one must still resume."""

    def verify_results(self, results: Mapping[str, Any]) -> None:  # noqa: B027
        """Compare with TEST.EXPECTED_RESULTS, which only a YAML config has."""

    @abstractmethod
    def get(self, key: str) -> Any:
        """The value at a dotted key, or None if the config lacks it."""

    @abstractmethod
    def with_values(self, values: Mapping[str, Any]) -> "Recipe":
        """A recipe with other values at dotted keys."""

    @abstractmethod
    def _as_dict(self) -> Any: ...

    @abstractmethod
    def _dump(self) -> tuple[bytes, bytes | None]:
        """The config as YAML, and as a pickle too if YAML cannot hold it."""

    @abstractmethod
    def datasets(self) -> Datasets: ...

    @abstractmethod
    def for_training(self) -> "Recipe":
        """The complete recipe for this job's ranks. Divided sets have their parts' names in it."""

    @abstractmethod
    def for_inference(self) -> "Recipe":
        """As `for_training`, without the settings that tie the recipe to a number of ranks."""

    @abstractmethod
    def checks(self, training: bool) -> list[Check]:
        """The checks that only this kind of config needs."""

    def input_checks(self, training: bool) -> list[Check]:
        """Those of the keys that only the config's own loader reads."""
        return []

    @abstractmethod
    def build_model(self) -> nn.Module: ...

    @abstractmethod
    def _convert(self, model: nn.Module) -> nn.Module:
        """Give a model that the user built our SyncBN layers, as `build_model` does."""

    @abstractmethod
    def build_optimizer(self, model: nn.Module) -> torch.optim.Optimizer: ...

    @abstractmethod
    def build_lr_scheduler(self, optimizer: torch.optim.Optimizer) -> Any: ...

    @abstractmethod
    def build_train_loader(self) -> Any: ...

    @abstractmethod
    def build_precise_bn_hook(
        self, model: nn.Module, build_loader: Callable[[Any], Any] | None = None
    ) -> HookBase | None:
        """``build_loader`` is a trainer's ``build_train_loader``."""

    @abstractmethod
    def build_test_loader(self, name: str) -> Any: ...

    @abstractmethod
    def build_evaluator(self, name: str) -> Any: ...

    @abstractmethod
    def evaluations(self, builders: Any) -> dict[str, Sequence[str]]:
        """The name that each evaluation's builders get, and the sets that it covers."""

    @abstractmethod
    def given_evaluators(self, evaluators: Any) -> list[Any] | None:
        """One for each evaluation, from what a caller has passed to `evaluate`."""

    @abstractmethod
    def test_mapper(self) -> Mapper:
        """Turns ``{"file_name": ...}`` into the model's input, as the evaluation does."""

    @abstractmethod
    def labelled_test_sets(self) -> tuple[dict[str, Any], Mapper]:
        """Each test set's records, and a mapper that gives them their labels at the test size."""

    @abstractmethod
    def calibration_data(self) -> tuple[Any, Mapper, bool, int]:
        """All the training set's records, its mapper, whether batches are grouped by aspect
        ratio, and the number of batches that the config gives PreciseBN, where -1 is all.
        """

    @abstractmethod
    def export(
        self, model: nn.Module, mask_width: int | None, path: Path, weights: str
    ) -> nn.Module:
        """Write the config for stock detectron2, and return the model that it builds from that."""


def _write(path: str, data: bytes) -> None:
    if is_local(path):
        write_atomically(path, lambda file: file.write(data))
    else:
        with PathManager.open(path, "wb") as remote:
            remote.write(data)
