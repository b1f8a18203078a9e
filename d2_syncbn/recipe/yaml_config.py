"""The recipe of a YAML config."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import yaml
from detectron2 import modeling, solver
from detectron2.engine import DefaultTrainer, HookBase
from detectron2.evaluation import DatasetEvaluator, verify_results
from torch import nn

from ..compat import get_logger
from ..config import editable_copy
from ..core.batch_norm.kinds import unwrap
from ..core.comm.collectives import get_world_size
from ..core.errors import Check, InputError
from ..data.catalog import Datasets
from ..data.eval_loader import build_test_loader, test_dicts
from ..data.mappers import build_test_mapper, build_train_mapper
from ..data.needs import Needs
from ..data.train_loader import build_train_loader, training_dicts
from ..evaluation.build import build_evaluator
from ..extensions import extended_defaults, extensions_of, provided
from ..modeling.build import apply_sync_bn_config, build_model
from ..modeling.export import stock_yaml_config
from ..precise_bn_hook import build_hook_if_enabled
from .base import Mapper, Recipe
from .scoring import evaluate
from .yaml_checks import (
    HAVE_ROI_HEADS,
    check_effects,
    check_test_augmentation,
    input_checks,
    yaml_checks,
)

logger = get_logger(__name__)


class YAMLRecipe(Recipe):
    _kind = "yaml"
    _keys = {  # noqa: RUF012
        "train_sets": "DATASETS.TRAIN",
        "test_sets": "DATASETS.TEST",
        "evaluation": "DATASETS.TEST",
        "batch_size": "SOLVER.IMS_PER_BATCH",
        "num_workers": "DATALOADER.NUM_WORKERS",
        "masks": "MODEL.MASK_ON",
        "mask_format": "INPUT.MASK_FORMAT",
        "crop": "INPUT.CROP.ENABLED",
        "keypoints": "MODEL.KEYPOINT_ON",
        "keypoint_count": "MODEL.ROI_KEYPOINT_HEAD.NUM_KEYPOINTS",
        "keypoint_sigmas": "TEST.KEYPOINT_OKS_SIGMAS",
        "flip_pairs": "INPUT.KEYPOINT_FLIP_PAIRS",
        "filter_empty": "DATALOADER.FILTER_EMPTY_ANNOTATIONS",
        "detections": "TEST.DETECTIONS_PER_IMAGE",
        "image_format": "INPUT.FORMAT",
        "pixel_mean": "MODEL.PIXEL_MEAN",
        "pixel_std": "MODEL.PIXEL_STD",
        "reference_world_size": "SOLVER.REFERENCE_WORLD_SIZE",
        "test_augmentation": "TEST.AUG.ENABLED",
    }

    def get(self, key: str) -> Any:
        if not key:
            return None
        node = self.cfg
        for name in key.split("."):
            if not isinstance(node, Mapping):
                return None
            node = node.get(name)
        return node

    def with_values(self, values: Mapping[str, Any]) -> Recipe:
        changed = YAMLRecipe(editable_copy(self.cfg))
        for key, value in values.items():
            parent, _, leaf = key.rpartition(".")
            node = changed.get(parent) if parent else changed.cfg
            node[leaf] = value
        changed.cfg.freeze()
        return YAMLRecipe(changed.cfg)

    def _as_dict(self) -> Any:
        return self.cfg

    def _dump(self) -> tuple[bytes, bytes | None]:
        return self.cfg.dump().encode(), None

    def datasets(self) -> Datasets:
        return Datasets.of(self.cfg)

    def needs(self) -> Needs:
        needs = dict(super().needs())
        kind = self.cfg.MODEL.META_ARCHITECTURE
        keys = {}
        if kind in HAVE_ROI_HEADS:
            keys["classes"] = "MODEL.ROI_HEADS.NUM_CLASSES"
        if kind == "RetinaNet":
            keys["classes"] = "MODEL.RETINANET.NUM_CLASSES"
        if kind in ("SemanticSegmentor", "PanopticFPN"):
            keys["pixel_classes"] = "MODEL.SEM_SEG_HEAD.NUM_CLASSES"
            if not provided(self.cfg, "build_train_mapper"):
                keys["learned_pixels"] = "MODEL.SEM_SEG_HEAD.IGNORE_VALUE"
            if not provided(self.cfg, "build_evaluator"):
                keys["scored_pixels"] = self.key("evaluation")
        if provided(self.cfg, "build_evaluator"):
            del needs["keypoint_sigmas"]
        if self.cfg.INPUT.RANDOM_FLIP == "horizontal":
            keys["flip"] = self.key("flip_pairs")
        return needs | {need: (key, self.get(key)) for need, key in keys.items()}

    def _divided(self) -> Recipe:
        """Name the parts of held-out sets in the config, so that users' loaders get them too."""
        datasets = self.datasets()
        return self.changed(train_sets=datasets.names("train"), test_sets=datasets.names("test"))

    def for_training(self) -> Recipe:
        cfg = self._divided().cfg
        ranks = get_world_size()
        if cfg.SOLVER.REFERENCE_WORLD_SIZE not in (0, ranks):
            cfg = DefaultTrainer.auto_scale_workers(cfg, ranks)
            logger.warning(
                f"SOLVER.REFERENCE_WORLD_SIZE changed the batch to {cfg.SOLVER.IMS_PER_BATCH} "
                "images, and with it the rate, the schedule and the images that PreciseBN sees."
            )
        return YAMLRecipe(cfg)

    def for_inference(self) -> Recipe:
        world = {"MODEL.SYNC_BN.GROUP": "World", "MODEL.SYNC_BN.GROUP_SIZE": 0}
        return self._divided().with_class_counts().with_values(world).changed(parallel="DDP")

    def checks(self, training: bool) -> list[Check]:
        return yaml_checks(self.cfg, self.get, training)

    def input_checks(self, training: bool) -> list[Check]:
        return input_checks(self.cfg, self.get, training)

    def check_new_run(self, loader: Any) -> None:
        check_effects(self.cfg, type(getattr(loader, "sampler", None)).__name__)

    def build_model(self) -> nn.Module:
        return build_model(self.with_class_counts().cfg)

    def _convert(self, model: nn.Module) -> nn.Module:
        return apply_sync_bn_config(self.cfg, model)

    def build_optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        build = provided(self.cfg, "build_optimizer") or solver.build_optimizer
        return build(self.cfg, model)

    def build_lr_scheduler(self, optimizer: torch.optim.Optimizer) -> Any:
        """The schedule of a module given to --import, such as DeepLab's, or else detectron2's."""
        build = provided(self.cfg, "build_lr_scheduler") or solver.build_lr_scheduler
        return build(self.cfg, optimizer)

    def build_train_loader(self) -> Any:
        loader = build_train_loader(self.cfg)
        loader.is_of_config = True
        return loader

    def build_precise_bn_hook(self, model: nn.Module, build_loader: Any = None) -> HookBase | None:
        """The hook itself finds the ``build_train_loader`` of the trainer that it is given to."""
        return build_hook_if_enabled(self.cfg, model)

    def build_test_loader(self, name: str) -> Any:
        return build_test_loader(self.cfg, name)

    def build_evaluator(self, name: str) -> DatasetEvaluator:
        build = provided(self.cfg, "build_evaluator") or build_evaluator
        return build(self.cfg, name)

    def evaluations(self, builders: Any) -> dict[str, Sequence[str]]:
        return {name: [name] for name in self.datasets().names("test")}

    def given_evaluators(self, evaluators: Any) -> list[Any] | None:
        names = self.datasets().names("test")
        evaluators = [evaluators] if isinstance(evaluators, DatasetEvaluator) else evaluators
        if evaluators is not None and len(evaluators) != len(names):
            raise InputError(f"Got {len(evaluators)} evaluators for {names}. Give one for each.")
        return evaluators

    def test_with_augmentation(self, model: nn.Module, builders: Any = None) -> dict[str, Any]:
        if not self.cfg.TEST.AUG.ENABLED:
            return {}
        check_test_augmentation(self.cfg)
        logger.info("Evaluating with test-time augmentation.")
        apart = self.changed(output_dir=os.path.join(self.cfg.OUTPUT_DIR, "inference_TTA"))
        augmented = modeling.GeneralizedRCNNWithTTA(self.cfg, unwrap(model))
        results = evaluate(apart, augmented, None, builders)
        return {f"{key}_TTA": value for key, value in results.items()}

    def verify_results(self, results: Mapping[str, Any]) -> None:
        verify_results(self.cfg, results)

    def test_mapper(self) -> Mapper:
        if self.cfg.MODEL.LOAD_PROPOSALS:
            raise InputError("The run's model needs precomputed proposals. Train one with an RPN.")
        return build_test_mapper(self.cfg)

    def labelled_test_sets(self) -> tuple[dict[str, Any], Mapper]:
        cfg = editable_copy(self.cfg)
        names = self.datasets().names("test")
        sets = {name: test_dicts(self.cfg, name) for name in names}
        sizes = cfg.INPUT
        cfg.DATASETS.TRAIN = names
        sizes.MIN_SIZE_TRAIN = (sizes.MIN_SIZE_TEST,)
        sizes.MAX_SIZE_TRAIN = sizes.MAX_SIZE_TEST
        sizes.update(MIN_SIZE_TRAIN_SAMPLING="choice", RANDOM_FLIP="none", COLOR_AUG_SSD=False)
        sizes.CROP.ENABLED = False
        return sets, build_train_mapper(cfg)

    def calibration_data(self) -> tuple[Any, Mapper, bool, int]:
        cfg = self.with_values({"DATALOADER.FILTER_EMPTY_ANNOTATIONS": False}).cfg
        grouped = cfg.DATALOADER.ASPECT_RATIO_GROUPING
        batches = cfg.TEST.PRECISE_BN.NUM_ITER
        return training_dicts(cfg), build_train_mapper(cfg), grouped, batches

    def export(
        self, model: nn.Module, mask_width: int | None, path: Path, weights: str
    ) -> nn.Module:
        settings = stock_yaml_config(self.cfg, model, mask_width)
        settings.setdefault("MODEL", {}).update(WEIGHTS=weights, DEVICE="cpu")
        path.write_text(yaml.safe_dump(settings, default_flow_style=None))
        cfg = extended_defaults(extensions_of(self.cfg))
        cfg.merge_from_file(str(path))
        return modeling.build_model(cfg)
