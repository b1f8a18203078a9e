"""The files in tests/released are those of releases: version_2* were written by commit b27d4a8,
version_3* by 131376b, version_4* by 80884f3, version_5* by 317f81a, and the others by 49beb50.
"""

import json
import pickle
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from detectors import ROOT, QuietTrainer, load_config, losses, saved, train_with
from detectron2.config import LazyConfig, get_cfg
from detectron2.engine import HookBase
from detectron2.utils.registry import locate
from ranks import error_of, run_ranks
from reference import identical
from torch.testing import assert_close

import d2_syncbn
from d2_syncbn.recipe import recipe_of
from d2_syncbn.recipe.files import load_recipe
from d2_syncbn.trust.configs import check_targets

RELEASED = ROOT / "tests/released"


class Counter(HookBase):
    steps = 0

    def after_step(self):
        self.steps += 1

    def load_state_dict(self, state):
        self.steps = state["steps"]

    def state_dict(self):
        return {"steps": self.steps}


def resumed(shapes, folder, *overrides):
    """A RetinaNet run of 2 iterations that was killed before its last PreciseBN pass."""
    for name in ("model_unfinished.pth", "config.yaml"):
        shutil.copy(RELEASED / name, folder)
    options = ["OUTPUT_DIR", str(folder), "DATASETS.VOC.ROOT", str(shapes), *overrides]
    trainer = QuietTrainer(load_config(str(RELEASED / "config.yaml"), options))
    trainer.register_hooks([Counter()])
    trainer.resume_or_load()
    return trainer


def test_a_checkpoint_with_pending_work_finishes_it_and_loses_nothing(shapes, tmp_path, log):
    old = torch.load(RELEASED / "model_unfinished.pth", weights_only=False)
    assert old["trainer"]["d2_syncbn"]["pending"] == "long_pass"
    trainer = resumed(shapes, tmp_path)
    assert "bbox" in trainer.train()
    assert trainer._hooks[-1].steps == 2
    assert "not exact" not in log.text
    assert not (tmp_path / "model_unfinished.pth").exists()

    new, precise = saved(tmp_path), saved(RELEASED, "precise_statistics.pth")
    assert_close({key: new["model"][key] for key in precise}, precise, atol=1e-3, rtol=1e-2)
    assert not any(torch.allclose(old["model"][k], v, 1e-2, 1e-3) for k, v in precise.items())
    for state in (old, new):
        state["model"] = {k: v for k, v in state["model"].items() if "running" not in k}
    assert identical(new["model"], old["model"])
    old, new = old["trainer"], new["trainer"]
    for group in new["_trainer"]["optimizer"]["param_groups"]:
        group["foreach"] = None  # detectron2's main turns it on, and 0.6 does not
    assert identical(new["_trainer"]["optimizer"], old["_trainer"]["optimizer"])
    assert new["hooks"]["LRScheduler"] == old["hooks"]["LRScheduler"]
    assert new["d2_syncbn"]["data_loader"] == old["d2_syncbn"]["data_loader"]
    [normalizer] = old["d2_syncbn"]["loss_normalizers"]
    assert new["d2_syncbn"]["ranks"] == [{"loss_normalizer": normalizer}]


def test_a_released_run_takes_a_new_rate_and_refuses_reordered_classes(shapes, tmp_path, log):
    trainer = resumed(shapes, tmp_path, "SOLVER.BASE_LR", 0.5)
    assert trainer.scheduler.base_lrs == [0.5, 0.5]
    assert "SOLVER.BASE_LR: 0.02 -> 0.5" in log.text
    classes = ("DATASETS.VOC.CLASS_NAMES", ("square", "disc", "triangle"))
    assert "Restore their order" in error_of(resumed, shapes, tmp_path, *classes)


def test_a_released_checkpoint_with_a_numpy_number_loads_as_weights(shapes, tmp_path):
    weights = RELEASED / "model_unfinished.pth"
    trainer = resumed(shapes, tmp_path, "MODEL.WEIGHTS", str(weights))
    trainer.model.head.cls_score.bias.data.zero_()
    trainer.resume_or_load(resume=False)
    expected = torch.load(weights, weights_only=False)["model"]
    assert identical(dict(trainer.model.state_dict()), dict(expected))


def test_a_dumped_yaml_config_keeps_every_value():
    dumped = recipe_of(LazyConfig.load(str(RELEASED / "config.yaml"))).as_text()
    loaded = recipe_of(load_config(str(RELEASED / "config.yaml"))).as_text()
    assert len(dumped) > 150
    assert {key: loaded[key] for key in dumped} == dumped


def test_a_dumped_lazy_config_builds():
    cfg = LazyConfig.load(str(RELEASED / "lazy.yaml"))
    assert QuietTrainer.build_model(cfg).roi_heads.res5.norm.weighting == "ranks"
    for node in (*cfg.dataloader.values(), cfg.train.precise_bn, cfg.train.sync_group):
        assert callable(locate(node._target_))


def test_a_pickled_model_opens_in_a_new_interpreter():
    code = f"""
import torch
kept = torch.load({str(RELEASED / "pickled.pth")!r}, weights_only=False)
import d2_syncbn
assert all(value is getattr(d2_syncbn, name) for name, value in kept["names"].items())
layer = kept["model"][1]
output = layer.eval()(torch.full((2, 2), 3.0))
assert type(layer) is d2_syncbn.SyncBatchNorm and "ranks=[0, 1]" in repr(layer)
assert not output.any() and layer.train()(torch.randn(4, 2)).requires_grad
print(list(kept["sampler"]), kept["report"].batches, [cls.__name__ for cls in kept["classes"]])"""
    result = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    expected = "[1, 3, 0] [1] ['GeneralizedRCNN', 'Res5ROIHeadsExtraNorm']\n"
    assert result.stdout == expected, result.stderr


def _resumed_release(rank, name, data, folder):
    options = ["OUTPUT_DIR", str(folder), "DATASETS.VOC.ROOT", str(data)]
    trainer = train_with(
        [counter := Counter()], load_config(str(RELEASED / name / "config.yaml"), options)
    )
    return trainer.start_iter, counter.steps, losses(trainer)


@pytest.mark.parametrize(
    "name, world",
    [
        ("version_2_ddp", 2),
        ("version_2_virtual", 4),
        ("version_3_virtual", 4),
        ("version_4_threads", 4),
    ],
)
def test_a_released_run_goes_on_as_it_did_then(shapes, tmp_path, name, world):
    """The second step's loss depends on the optimizer's state and each rank's normaliser."""
    folder = shutil.copytree(RELEASED / name, tmp_path / "run")
    expected = json.loads((folder / "losses.json").read_text())[2:]
    for result in run_ranks(world, _resumed_release, name, shapes, folder):
        assert result == (2, 4, pytest.approx(expected, rel=1e-4))


class WithoutVirtualRanks(pickle.Unpickler):
    """The file lists every public name of its release, and this class has been removed since."""

    def find_class(self, module, name):
        return None if name == "VirtualRanks" else super().find_class(module, name)


def test_pickles_and_a_lazy_dump_of_version_2_open():
    module = SimpleNamespace(__name__="pickle", Unpickler=WithoutVirtualRanks)
    kept = torch.load(RELEASED / "version_2_pickled.pth", None, module, weights_only=False)
    del kept["names"]["VirtualRanks"]
    assert all(value is getattr(d2_syncbn, name) for name, value in kept["names"].items())
    assert kept["audit"].identical
    assert "differ" in str(kept["audit"])
    assert kept["batch"].sizes
    assert any("Recomputed" in type(module).__name__ for module in kept["model"].modules())
    twin = pickle.loads(b"cd2_syncbn.modeling.invariant.parts\nRankInvariantRCNN\n.")
    assert twin.__name__ == "GeneralizedRCNN"
    recipe = load_recipe(str(RELEASED / "version_2_lazy_holdout.yaml")).for_inference()
    assert type(recipe.build_model().roi_heads.res5.norm) is d2_syncbn.SyncBatchNorm
    assert recipe.datasets().names("test")[0].endswith("(held out)")


def _pickled_on_threads(rank):
    kept = torch.load(RELEASED / "version_4_pickled.pth", weights_only=False)
    d2_syncbn.new_sync_group(2)
    layer = kept["layer"]
    layer.load_state_dict(layer.state_dict())
    layer.momentum = 1.0
    layer(torch.full((2, layer.num_features), float(rank)))
    return layer.running_mean[0].item(), kept["batch"]


def test_a_layer_that_names_the_groups_of_threads_pools_over_its_own():
    batch = [{"width": 1, "height": 2}] * 2
    assert run_ranks(4, _pickled_on_threads) == [(0.5, batch)] * 2 + [(2.5, batch)] * 2


def test_a_users_script_reads_a_dump_with_the_removed_key():
    cfg = get_cfg()
    d2_syncbn.add_syncbn_config(cfg)
    cfg.merge_from_file(RELEASED / "version_4_threads/config.yaml")
    assert cfg.SOLVER.VIRTUAL_RANKS == 4
    assert "VIRTUAL_RANKS_AS" not in cfg.SOLVER


def test_a_lazy_dump_with_the_removed_fields_builds_its_loader():
    cfg = LazyConfig.load(str(RELEASED / "version_2_lazy_holdout.yaml"))
    cfg.train.update(virtual_ranks=1, virtual_ranks_as="threads")
    records = [{"width": 1, "height": 2}]
    cfg.dataloader.train.update(virtual_ranks=1, dataset=records, mapper=None)
    assert next(recipe_of(cfg).for_training().build_train_loader()) == records * 4


def test_pickled_samplers_of_version_3_draw_the_same_batches():
    kept = pickle.loads((RELEASED / "version_3_samplers.pkl").read_bytes())
    for sampler in kept["samplers"]:  # a new one, and one that has drawn
        assert [sampler.global_batch(number).tolist() for number in range(5)] == kept["batches"]


def test_a_released_checkpoint_from_among_the_hooks_resumes(shapes, tmp_path):
    folder = shutil.copytree(RELEASED / "version_3_among_hooks", tmp_path / "run")
    expected = json.loads((folder / "losses.json").read_text())[2:]
    start, _, found = run_ranks(4, _resumed_release, "version_3_among_hooks", shapes, folder)[0]
    assert start == 2
    assert found == pytest.approx(expected, rel=1e-4)


class Keeper(HookBase):
    def load_state_dict(self, state):
        self.state = state


def _check_state_of_version_3(rank, shapes, folder):
    options = ["OUTPUT_DIR", str(folder), "DATASETS.VOC.ROOT", str(shapes)]
    trainer = QuietTrainer(load_config(str(folder / "config.yaml"), options))
    trainer.register_hooks([keeper := Keeper()])
    trainer.resume_or_load()
    drawn = np.random.default_rng(0).random((3, 2))
    assert np.array_equal(keeper.state["array"], drawn[0] + drawn[1])
    assert np.array_equal(keeper.state["numpy"].random(2), drawn[2])
    old, new = saved(folder, "model_0000001.pth")["trainer"]["hooks"], trainer.state_dict()["hooks"]
    assert identical(new["AverageWeights"], {**old["AverageWeights"], "updates": 2})


def test_the_average_and_pickled_state_of_version_3_arrive_whole(shapes, tmp_path):
    folder = shutil.copytree(RELEASED / "version_3_virtual", tmp_path / "run")
    assert run_ranks(4, _check_state_of_version_3, shapes, folder) == [None] * 4


def test_pickles_and_a_lazy_dump_of_version_5_open():
    kept = pickle.loads((RELEASED / "version_5_pickled.pkl").read_bytes())
    assert kept["names"] == {name: getattr(d2_syncbn, name) for name in kept["names"]}
    assert kept["groups"][2] is d2_syncbn.SYNC_GROUP_REGISTRY.get("Contiguous")
    assert [kept["endless"].global_batch(n).tolist() for n in range(5)] == kept["batches"]
    assert list(kept["padded"]) == kept["order"]
    assert kept["hook"].update_stats().counts == {"": 2}
    cfg = LazyConfig.load(str(RELEASED / "version_5_lazy.yaml"))
    check_targets(cfg, str(RELEASED / "version_5_lazy.yaml"), [])
    assert locate(cfg.stock._target_) is d2_syncbn.HOOK_REGISTRY.get("PreciseBN")
    assert locate(cfg.group._target_) is d2_syncbn.SYNC_GROUP_REGISTRY.get("Contiguous")


@pytest.mark.parametrize(
    "path",
    [
        "data.hosted.HostedBatch",
        "data.train_loader.HostedBatch",
        "core.virtual.state._note_loading",
        "core.comm.virtual.context.VirtualGroup",
        "modeling.deterministic.DeterministicROIAlign",
        "modeling.deterministic._use_direct_crops",
        "modeling.invariant.RankInvariantRPN",
    ],
)
def test_a_name_that_a_released_pickle_holds_is_found(path):
    module, _, name = path.rpartition(".")
    assert callable(pickle.loads(f"cd2_syncbn.{module}\n{name}\n.".encode()))
