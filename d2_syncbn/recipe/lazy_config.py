"""The recipe of a LazyConfig, which has the fields of detectron2's lazy training script."""

import copy
import pickle
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from detectron2.config import LazyCall, LazyConfig, instantiate
from detectron2.data import DatasetCatalog, DatasetMapper, get_detection_dataset_dicts
from detectron2.data.detection_utils import create_keypoint_hflip_indices
from detectron2.data.transforms import RandomFlip
from detectron2.engine import HookBase
from detectron2.evaluation import COCOEvaluator
from detectron2.solver import LRMultiplier
from detectron2.utils.registry import locate
from omegaconf import DictConfig, ListConfig, OmegaConf
from torch import nn

from ..config import check_norm
from ..core.comm.collectives import get_world_size
from ..core.errors import Check, InputError
from ..core.sampling.seeds import build_seeded, precise_bn_seed
from ..data.catalog import Datasets, ensure_registered, is_coco_path
from ..data.mappers import TrainMapper
from ..data.needs import Needs
from ..data.spec import without_part
from ..data.train_loader import build_train_loader
from ..evaluation.build import build_evaluator
from ..migration.configs import upgrade_loader_config
from ..modeling.build import use_our_sync_bn
from ..modeling.export import stock_lazy_model
from ..precise_bn_hook import has_layers_to_update
from ..samplers import PaddedTrainingSampler, check_batch_size
from .base import Mapper, Recipe
from .settings import check_minimum

_FLIP_INDICES = "dataloader.train.mapper.keypoint_hflip_indices"
_COCO_FLIP_INDICES = create_keypoint_hflip_indices("keypoints_coco_2017_train")
_MAPPER = "dataloader.train.mapper"
_EVALUATOR = "dataloader.evaluator"
_EVALUATOR_KEYS = {"_target_", "dataset_name", "output_dir", "kpt_oks_sigmas", "max_dets_per_image"}
_LOADERS = ("dataloader.train", "train.precise_bn.data_loader")
_MAPPERS = tuple(f"{loader}.mapper" for loader in _LOADERS)


def _target(node: Any) -> Any:
    target = node.get("_target_") if isinstance(node, DictConfig) else None
    return locate(target) if isinstance(target, str) else target


class LazyRecipe(Recipe):
    _kind = "lazy"
    builds_precise_bn_loader = True
    _keys = {  # noqa: RUF012
        "train_sets": "dataloader.train.dataset.names",
        "test_sets": "dataloader.test.dataset.names",
        "evaluation": "dataloader.evaluator",
        "batch_size": "dataloader.train.total_batch_size",
        "num_workers": "dataloader.train.num_workers",
        "masks": "model.roi_heads.mask_head",
        "mask_format": "dataloader.train.mapper.instance_mask_format",
        "keypoints": "model.roi_heads.keypoint_head",
        "keypoint_count": "model.roi_heads.keypoint_head.num_keypoints",
        "keypoint_sigmas": "dataloader.evaluator.kpt_oks_sigmas",
        "image_format": "dataloader.train.mapper.image_format",
        "pixel_mean": "model.pixel_mean",
        "pixel_std": "model.pixel_std",
        "flip_pairs": "train.keypoint_flip_pairs",
        "filter_empty": "dataloader.train.dataset.filter_empty",
        "detections": "model.roi_heads.box_predictor.test_topk_per_image",
    }

    def get(self, key: str) -> Any:
        return OmegaConf.select(self.cfg, key, throw_on_resolution_failure=False) if key else None

    def with_values(self, values: Mapping[str, Any]) -> Recipe:
        cfg = copy.deepcopy(self.cfg)
        for key, value in values.items():
            parent, _, leaf = key.rpartition(".")
            node = OmegaConf.select(cfg, parent)  # which, unlike update, follows a reference
            if isinstance(node, DictConfig):
                OmegaConf.update(node, leaf, value, merge=False, force_add=True)
            else:
                OmegaConf.update(cfg, key, value, merge=False, force_add=True)
        return LazyRecipe(cfg)

    def _as_dict(self) -> Any:
        return OmegaConf.to_container(self.cfg)

    def _dump(self) -> tuple[bytes, bytes | None]:
        with tempfile.TemporaryDirectory(prefix="d2_syncbn-") as folder:
            text = Path(folder, "config.yaml")
            pickled = Path(folder, "config.yaml.pkl")
            LazyConfig.save(self.cfg, str(text))  # it swallows errors, and then tries a pickle
            if pickled.exists() and not pickled.read_bytes().endswith(pickle.STOP):
                raise OSError(f"Could not dump the config in {folder}. Check its free space.")
            return (
                text.read_bytes() if text.exists() else b"",
                pickled.read_bytes() if pickled.exists() else None,
            )

    def _names(self, key: str) -> list[str]:
        value = self.get(key)
        names = list(value) if isinstance(value, ListConfig) else [value]
        return names if all(isinstance(name, str) for name in names) else []

    def datasets(self) -> Datasets:
        datasets = Datasets(
            train=self._names(self.key("train_sets")),
            test=self._names(self.key("test_sets")),
            holdout=self.get("train.holdout") or 0,
            image_root=self.get("train.coco_image_root") or "",
            flip_pairs=self.flip_pairs,
        )
        if self.get("dataloader.evaluator") is None and not self.settings.val_loss:
            return replace(datasets, train=datasets.names("train"), test=())
        return datasets

    def needs(self) -> Needs:
        needs = dict(super().needs())
        others = [
            ("classes", "model.num_classes"),
            ("classes", "model.roi_heads.num_classes"),
            ("pixel_classes", "model.sem_seg_head.num_classes"),
            ("detections", "model.max_detections_per_image"),
        ]
        if _target(self.get(_MAPPER)) in (DatasetMapper, TrainMapper):
            others.append(("learned_pixels", "model.sem_seg_head.ignore_value"))
        if _target(self.get(_EVALUATOR)) is build_evaluator:
            others.append(("scored_pixels", "model.sem_seg_head.num_classes"))
        needs |= {need: (key, self.get(key)) for need, key in others if self.get(key) is not None}
        if self.get("dataloader.train.mapper.use_instance_mask"):
            needs.setdefault("mask_format", (self.key("mask_format"), "polygon"))
        loads_dicts = _target(self.get("dataloader.train.dataset")) is get_detection_dataset_dicts
        if loads_dicts and self.filter_empty is None:  # which is on by default
            needs["filter_empty"] = self.key("filter_empty"), True
        steps = self.get("dataloader.train.mapper.augmentations") or ()
        if self._chooses_flip_pairs() and any(_target(step) is RandomFlip for step in steps):
            needs["flip"] = self.key("flip_pairs"), self.flip_pairs
        return needs

    def _chooses_flip_pairs(self) -> bool:
        """Whether the mapper's flipped keypoints are ours to fill in."""
        if not self.get("dataloader.train.mapper.use_keypoint"):
            return False
        # detectron2's keypoint configs come with the indices of COCO's people.
        is_file = any(is_coco_path(without_part(n)) for n in self._names(self.key("train_sets")))
        has_own = self.get(_FLIP_INDICES) not in (None, _COCO_FLIP_INDICES)
        return self.flip_pairs is not None or (is_file and not has_own)

    def _complete(self) -> Recipe:
        """Fill in the names of held-out parts, the loaders' seed and the evaluator's values."""
        for name in list(DatasetCatalog):  # any field may load a VOC set, so all get our reader
            ensure_registered(name)
        datasets = self.datasets()
        values: dict[str, Any] = {"train.seed": self.settings.seed}
        values |= self._names_of_parts(datasets)
        values |= self._loader_seeds()
        if self._chooses_flip_pairs():
            indices = LazyCall(create_keypoint_hflip_indices)
            values[_FLIP_INDICES] = indices(dataset_names=list(datasets.names("train")))
        values |= self._evaluator_values()
        if "learned_pixels" in self.needs():  # detectron2's would read a palette's brightness
            stock = [key for key in _MAPPERS if _target(self.get(key)) is DatasetMapper]
            values |= {f"{key}._target_": TrainMapper for key in stock}
        complete = self.with_values(values)
        for node in map(complete.get, _LOADERS):
            if _target(node) is build_train_loader:
                upgrade_loader_config(node)
        return complete

    def _names_of_parts(self, datasets: Datasets) -> dict[str, Any]:
        """New values for the fields that name a set which HOLDOUT divides."""
        values = {}
        uses = {f"{loader}.dataset.names": "train" for loader in _LOADERS}
        uses |= {self.key("test_sets"): "test", "dataloader.evaluator.dataset_name": "test"}
        for key, use in uses.items():
            old = self._names(key)
            parts = dict(zip(self._names(self.key(f"{use}_sets")), datasets.names(use)))
            new = [parts.get(name, name) for name in old]
            if new != old:
                values[key] = new[0] if isinstance(self.get(key), str) else new
        return values

    def _loader_seeds(self) -> dict[str, str]:
        """Our loaders and samplers follow the run's seed, unless they have one of their own."""
        values = {}
        samplers = [f"{loader}.sampler" for loader in _LOADERS]
        for key in (*_LOADERS, *samplers):
            is_ours = _target(self.get(key)) in (build_train_loader, PaddedTrainingSampler)
            if is_ours and self.get(f"{key}.seed") in (None, -1):
                values[f"{key}.seed"] = "${train.seed}"
        return values

    def _evaluator_values(self) -> dict[str, Any]:
        """By default ours counts as many detections as the model gives, and saves its files."""
        evaluator = self.get(_EVALUATOR)
        names = self._names(f"{_EVALUATOR}.dataset_name")
        has_path = any(is_coco_path(without_part(name)) for name in names)
        # detectron2's cannot score a COCO file that is given by its path.
        is_replaced = has_path and _target(evaluator) is COCOEvaluator
        if _target(evaluator) is not build_evaluator and not (
            is_replaced and set(evaluator) <= _EVALUATOR_KEYS
        ):
            return {}
        _, limit = self.needs().get("detections", ("", None))
        folder = "${train.output_dir}/inference" if self.get("train.output_dir") else None
        defaults = {"max_dets_per_image": limit, "output_dir": folder}
        values = {k: v for k, v in defaults.items() if k not in evaluator and v is not None}
        values["_target_"] = build_evaluator
        return {f"{_EVALUATOR}.{key}": value for key, value in values.items()}

    def for_training(self) -> Recipe:
        return self._complete()

    def for_inference(self) -> Recipe:
        return self._complete().with_class_counts().with_values({"train.sync_group": None})

    def _required(self, key: str) -> Any:
        node = self.get(key)
        if node is None:
            raise InputError(
                f"The config has no {key}. See pascal_voc_R_50_C4_24k.py for an example."
            )
        return node

    def checks(self, training: bool) -> list[Check]:
        needed = ["model"]
        if training:
            needed += ["dataloader.train", "optimizer", "lr_multiplier"]
        checks: list[Check] = [partial(self._required, key) for key in needed]
        for key in ("dataloader.train.num_workers", "dataloader.test.num_workers"):
            checks.append(partial(check_minimum, self.get(key) or 0, 0, key))
        key = self.key("batch_size")
        size = self.get(key)
        if training and size is not None:
            checks.append(partial(check_batch_size, size, get_world_size(), key))
        return [*checks, self._check_norms]

    def _check_norms(self) -> None:
        """A project's own layers may know other norms than detectron2's do."""
        for key in self.as_text():
            node, _, name = key.rpartition(".")
            if name == "norm":
                module = getattr(_target(self.get(node)), "__module__", "")
                if module.startswith("detectron2."):
                    check_norm(self.get(key), key)

    def build_model(self) -> nn.Module:
        model = instantiate(copy.deepcopy(self.with_class_counts().cfg).model)
        return self._convert(model.to(self.settings.device))

    def _convert(self, model: nn.Module) -> nn.Module:
        if self.settings.sync_bn:
            model = use_our_sync_bn(model, lambda: instantiate(self.get("train.sync_group")))
        return model

    def build_optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        cfg = copy.deepcopy(self.cfg)
        cfg.optimizer.params.model = model
        return instantiate(cfg.optimizer)

    def build_lr_scheduler(self, optimizer: torch.optim.Optimizer) -> Any:
        return LRMultiplier(optimizer, instantiate(self.cfg.lr_multiplier), self.settings.max_iter)

    def build_train_loader(self) -> Any:
        loader = instantiate(self.cfg.dataloader.train)
        with suppress(AttributeError):  # a generator takes no attribute
            loader.is_of_config = True
        return loader

    def build_precise_bn_hook(
        self, model: nn.Module, build_loader: Callable[[Any], Any] | None = None
    ) -> HookBase | None:
        seed = precise_bn_seed(self.settings.seed)  # a loader that refers to train.seed gets it
        seeded = self.changed(seed=seed)
        node = seeded.get("train.precise_bn")
        if node is None or not has_layers_to_update(model):
            return None
        loader = node.get("data_loader")
        if loader is not None:
            build = partial(instantiate, loader)
            if build_loader is not None and loader == seeded.get("dataloader.train"):
                build = partial(build_loader, seeded.cfg)
            node.data_loader = build_seeded(build, seed)
        node.model = model
        return instantiate(node)

    def build_test_loader(self, name: str) -> Any:
        return instantiate(self.cfg.dataloader.test)

    def build_evaluator(self, name: str) -> Any:
        return instantiate(self.get("dataloader.evaluator"))

    def evaluations(self, builders: Any) -> dict[str, Sequence[str]]:
        """The config has one test loader, whatever its sets are."""
        sets = self.datasets().names("test")
        name = sets[0] if len(sets) == 1 else "test"
        has_node = self.get("dataloader.evaluator") is not None
        return {name: sets} if has_node or builders.build_evaluator(self.cfg, name) else {}

    def given_evaluators(self, evaluators: Any) -> list[Any] | None:
        return [evaluators] if evaluators else None

    def test_mapper(self) -> Mapper:
        return instantiate(self._required("dataloader.test.mapper"))

    def labelled_test_sets(self) -> tuple[dict[str, Any], Mapper]:
        resizing = instantiate(self._required("dataloader.test.mapper.augmentations"))
        mapper = copy.deepcopy(self.cfg).dataloader.train.mapper
        mapper.augmentations = resizing
        records = instantiate(self._required("dataloader.test.dataset"))
        return {"test": records}, instantiate(mapper)

    def calibration_data(self) -> tuple[Any, Mapper, bool, int]:
        node = copy.deepcopy(self.cfg).dataloader.train
        hook = self.get("train.precise_bn")
        for name in self._names(self.key("train_sets")):
            node.dataset.filter_empty = False
            self.datasets().register(name, "train")
        batches = 200 if hook is None else hook.get("num_iter") or -1
        grouped = node.get("aspect_ratio_grouping", True)
        return instantiate(node.dataset), instantiate(node.mapper), grouped, batches

    def export(
        self, model: nn.Module, mask_width: int | None, path: Path, weights: str
    ) -> nn.Module:
        mapper = OmegaConf.to_container(self._required("dataloader.test.mapper"), resolve=True)
        parts = {
            "model": stock_lazy_model(self.cfg, model, mask_width),
            "dataloader": {"test": {"mapper": mapper}},
            "train": {"init_checkpoint": weights, "device": "cpu"},
        }
        LazyConfig.save(OmegaConf.create(parts, flags={"allow_objects": True}), str(path))
        if path.with_suffix(".yaml.pkl").exists() or "d2_syncbn." in path.read_text("utf-8"):
            raise InputError(
                "The run's model holds an object that YAML cannot name, such as a lambda, or a "
                'part of ours that detectron2 lacks. Give its norms as names, such as "SyncBN".'
            )
        return instantiate(LazyConfig.load(str(path)).model)
