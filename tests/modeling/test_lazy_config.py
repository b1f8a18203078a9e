import copy
import sys
from importlib.resources import files

from coco_sets import clean, write
from detectors import load_config
from ranks import error_of, run_ranks

from d2_syncbn.data.mappers import TrainMapper
from d2_syncbn.evaluation.coco import CountOnceCOCOEvaluator
from d2_syncbn.recipe import recipe_of
from d2_syncbn.recipe.files import load_recipe
from d2_syncbn.recipe.scoring import _Builders, check_scoring


def _load_without_pkg_resources(rank):
    for name in [name for name in sys.modules if name.startswith("detectron2.model_zoo")]:
        del sys.modules[name]
    sys.modules["pkg_resources"] = None  # importing it now raises, as under a new setuptools
    cfg = load_config("pascal_voc_R_50_C4_24k.py", [])
    return cfg.model.backbone.stages.depth, cfg.train.checkpointer.period


def test_the_shipped_lazy_config_needs_no_pkg_resources():
    assert run_ranks(1, _load_without_pkg_resources) == [(50, 5000)]


def _zoo_recipe(file, folder, *overrides):
    zoo = files("detectron2") / "model_zoo/configs/COCO-Detection/retinanet_R_50_FPN_1x.py"
    names = [f"dataloader.{use}.dataset.names={file}" for use in ("train", "test")]
    options = [*names, "train.device=cpu", f"train.output_dir={folder}", *overrides]
    return load_recipe(str(zoo), options).for_training()


def test_a_zoo_configs_evaluator_scores_a_file_by_its_path(tmp_path):
    file = write(tmp_path, clean())
    evaluator = _zoo_recipe(file, tmp_path).build_evaluator(file)
    assert (type(evaluator), evaluator.output_dir) == (
        CountOnceCOCOEvaluator,
        f"{tmp_path}/inference",
    )


def test_an_evaluator_that_cannot_be_built_is_refused_before_training(tmp_path):
    recipe = _zoo_recipe(write(tmp_path, clean()), tmp_path, "dataloader.evaluator.tasks=[bbox]")
    recipe.datasets().register(recipe.datasets().test[0], "test")
    assert "cannot be built" in error_of(check_scoring, recipe, None, _Builders(recipe))


def test_a_copy_of_the_loader_for_precise_bn_gets_the_training_mapper_too():
    cfg = load_config("pascal_voc_R_50_C4_24k.py")
    cfg.model.sem_seg_head = {"ignore_value": 255}
    cfg.train.precise_bn.data_loader = copy.deepcopy(cfg.dataloader.train)
    complete = recipe_of(cfg).for_training().cfg
    assert complete.train.precise_bn.data_loader.mapper._target_ is TrainMapper
    assert complete.train.precise_bn.data_loader == complete.dataloader.train
