"""A user's mistake gets one line, and wrong weights never give a result."""

import pickle
import shutil

import pytest
import torch
import torchvision
from commands import train_command
from detectors import QuietTrainer, tiny_config
from detectron2.config import get_cfg
from detectron2.data import DatasetCatalog, MetadataCatalog, get_detection_dataset_dicts
from detectron2.evaluation import PascalVOCDetectionEvaluator
from detectron2.modeling import BACKBONE_REGISTRY, META_ARCH_REGISTRY, GeneralizedRCNN
from ranks import error_of, run_ranks
from torch import nn

from d2_syncbn import SyncBatchNorm, add_syncbn_config, build_train_loader

RESNET = ("MODEL.BACKBONE.NAME", "build_resnet_backbone")


@pytest.mark.parametrize(
    "words, cause",
    [
        (("MODEL.RESNETS.NORM", "syncbn"), "Write 'SyncBN'"),
        ((*RESNET, "MODEL.RESNETS.NORM", "Batch"), "NORM is 'Batch'"),
        ((*RESNET, "MODEL.RESNETS.DEPTH", 51), "DEPTH is 51"),
        ((*RESNET, "MODEL.RESNETS.RES5_DILATION", 3), "RES5_DILATION is 3"),
        (("MODEL.ROI_BOX_HEAD.POOLER_TYPE", "Align"), "POOLER_TYPE is 'Align'"),
        (("MODEL.DEVICE", "gpu"), "The device is 'gpu'"),
        (("SOLVER.MAX_ITER", 0), "SOLVER.MAX_ITER is 0"),
        (("SOLVER.BASE_LR", -0.5), "BASE_LR is -0.5"),
        (("DATALOADER.NUM_WORKERS", -1), "DATALOADER.NUM_WORKERS is -1"),
        (("MODEL.RPN.BBOX_REG_LOSS_TYPE", "l1"), "smooth_l1"),
        (("INPUT.MIN_SIZE_TRAIN", ()), "INPUT.MIN_SIZE_TRAIN"),
        (
            (
                "INPUT.CROP.ENABLED",
                True,
                "INPUT.CROP.TYPE",
                "relative",
                "INPUT.CROP.SIZE",
                [2.0, 2.0],
            ),
            "INPUT.CROP",
        ),
        (("INPUT.FORMAT", "RGBA"), "4 channels"),
        (("MODEL.PROPOSAL_GENERATOR.NAME", "PrecomputedProposals"), "MODEL.LOAD_PROPOSALS"),
        (("DATASETS.VOC.CLASS_NAMES", (1, 2, 3)), "in quotes"),
    ],
)
def test_a_bad_value_is_named(shapes, tmp_path, words, cause):
    error = error_of(QuietTrainer, tiny_config(shapes, tmp_path, *words))
    assert error.startswith("InputError")
    assert cause in error
    assert len(error.splitlines()) <= 2


@pytest.mark.parametrize("value", [False, True, "local"])
def test_a_projects_own_key_in_the_place_of_our_section_is_named(value):
    cfg = get_cfg()
    cfg.MODEL.SYNC_BN = value
    assert QuietTrainer.build_optimizer(cfg, nn.Linear(1, 1)).defaults["lr"] == cfg.SOLVER.BASE_LR
    for error in (error_of(add_syncbn_config, cfg), error_of(QuietTrainer, cfg)):
        assert error.startswith(f"InputError: MODEL.SYNC_BN is {value!r}")


def test_a_folder_that_cannot_be_written_and_a_set_without_boxes(shapes, tmp_path):
    """Nobody can write in /proc, not even root."""
    images = shutil.copytree(shapes / "JPEGImages", tmp_path / "images")
    cfg = tiny_config(images, "/proc/run", "DATASETS.TRAIN", ("all",), "DATASETS.TEST", ())
    error = error_of(QuietTrainer, cfg)
    assert "nothing can be written in /proc" in error
    assert "has no boxes" in error


@BACKBONE_REGISTRY.register()
def buggy_backbone(cfg, shape):
    return {}["res4"]


class _CallsSuper(QuietTrainer):
    @classmethod
    def build_train_loader(cls, cfg):
        return super().build_train_loader(cfg)


class _HasOwnData(QuietTrainer):
    @classmethod
    def build_train_loader(cls, cfg):
        return build_train_loader(cfg, mapper=lambda record: record)


def test_what_a_builder_returns_decides_whether_the_configs_data_must_fit(shapes, tmp_path):
    cfg = tiny_config(shapes, tmp_path, "MODEL.MASK_ON", True)
    assert 'have no "segmentation"' in error_of(_CallsSuper, cfg)
    assert _HasOwnData(cfg).model.roi_heads.mask_on


def test_a_bug_in_the_users_code_keeps_its_own_error(shapes, tmp_path):
    with pytest.raises(KeyError, match="res4"):
        QuietTrainer(tiny_config(shapes, tmp_path, "MODEL.BACKBONE.NAME", "buggy_backbone"))


@pytest.fixture(scope="module")
def files(shapes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("weights")
    state = QuietTrainer.build_model(tiny_config(shapes, "")).state_dict()
    ours = {"d2_syncbn": {"class_names": ["disc", "square", "triangle"]}}
    torch.save({"model": state, "trainer": ours}, folder / "good.pth")
    torch.save({k: v for k, v in state.items() if "backbone" in k}, folder / "backbone.pth")
    torch.save({k: v for k, v in state.items() if "backbone" not in k}, folder / "heads.pth")
    resnet = {k: v for k, v in torchvision.models.resnet18().state_dict().items() if v.dim() < 2}
    resnet["layer1.0.conv1.weight"] = torch.zeros(1)
    torch.save(resnet, folder / "torchvision.pth")
    torch.save({"epoch": 200, "state_dict": resnet}, folder / "moco.pth.tar")
    data = (folder / "good.pth").read_bytes()
    middle = data.index(state["proposal_generator.rpn_head.conv.weight"].numpy().tobytes()[:64])
    damaged = {
        "empty.pth": b"",
        "cut.pth": data[: len(data) // 2],
        "flipped.pth": data[:middle] + bytes(64) + data[middle + 64 :],
        "page.pkl": b"<!DOCTYPE html>\n<title>Access denied</title>",
        "cut.pkl": pickle.dumps({"model": {"a": b"a" * 99}})[:60],
    }
    for name, content in damaged.items():
        (folder / name).write_bytes(content)
    return folder


@pytest.mark.parametrize(
    "name, cause",
    [
        *((n, "cannot be read") for n in ("empty.pth", "cut.pth", "page.pkl", "cut.pkl")),
        ("flipped.pth", "checksum"),
        ("heads.pth", "fills none of the backbone"),
        ("torchvision.pth", "convert-weights"),
        ("moco.pth.tar", "convert-weights"),
    ],
)
def test_unusable_weights_get_one_line_with_their_path(shapes, tmp_path, files, name, cause):
    trainer = QuietTrainer(tiny_config(shapes, tmp_path, "MODEL.WEIGHTS", str(files / name)))
    [line] = error_of(trainer.resume_or_load).splitlines()
    assert line.startswith(f"InputError: {files / name}")
    assert cause in line


@pytest.mark.parametrize(
    "name, words, cause",
    [
        ("backbone.pth", (), "has no usable value for proposal_generator"),
        ("good.pth", ("DATASETS.TEST", ()), "DATASETS.TEST is empty"),
        ("good.pth", ("DATASETS.VOC.CLASS_NAMES", ("triangle", "square", "disc")), "their order"),
        ("good.pth", (*RESNET, "MODEL.RESNETS.DEPTH", 51), "DEPTH is 51"),
    ],
)
def test_eval_only_refuses_without_a_traceback(shapes, tmp_path, files, name, words, cause):
    options = ("MODEL.WEIGHTS", files / name, *words)
    command = train_command(shapes, tmp_path, *options, flags=["--eval-only"]).finish(1)
    assert cause in command.last_line
    assert "Traceback" not in command.output
    assert not list(tmp_path.iterdir())


@META_ARCH_REGISTRY.register()
class BranchingRCNN(GeneralizedRCNN):
    """Each rank calls another one of two synced layers of one width."""

    def __init__(self, cfg):
        super().__init__(cfg)
        self.branches = nn.ModuleDict({name: SyncBatchNorm(2, affine=False) for name in "ab"})

    def forward(self, batch):
        rank = torch.distributed.get_rank()
        self.branches["ab"[rank]](torch.randn(4, 2) + 10 * rank)
        return super().forward(batch)


def _branching(rank, data, output):
    trainer = QuietTrainer(tiny_config(data, output, "MODEL.META_ARCHITECTURE", "BranchingRCNN"))
    return error_of(trainer.train), len(trainer.optimizer.state)


def test_ranks_in_different_layers_are_named_before_the_optimizer_steps(shapes, tmp_path):
    for rank, (error, stepped) in enumerate(run_ranks(2, _branching, shapes, tmp_path)):
        assert f"rank {rank} is in the forward of 'branches.{'ab'[rank]}'" in error
        assert not stepped


def test_a_subclasss_own_loader_and_evaluator_get_the_parts_of_a_held_out_set(shapes, tmp_path):
    class Trainer(QuietTrainer):
        @classmethod
        def build_train_loader(cls, cfg):
            return get_detection_dataset_dicts(cfg.DATASETS.TRAIN)

        @classmethod
        def build_evaluator(cls, cfg, name):
            return PascalVOCDetectionEvaluator(name)

    cfg = tiny_config(shapes, tmp_path, "DATASETS.TEST", ("trainval",), "DATASETS.HOLDOUT", 0.4)
    trainer = Trainer(cfg)
    held_out = [batch[0]["image_id"] for batch in trainer.build_test_loader(cfg, "trainval")]
    trained = [record["image_id"] for record in trainer.data_loader]
    assert held_out
    assert sorted(trained + held_out) == [f"trainval_{n:04d}" for n in range(10)]
    assert "against the entire split" in error_of(trainer.test, cfg, trainer.model)


def test_a_set_without_an_evaluator_is_refused_before_the_first_step(shapes, tmp_path):
    DatasetCatalog.register("depth_maps", lambda: [])
    MetadataCatalog.get("depth_maps").set(evaluator_type="depth")
    cfg = tiny_config(shapes, tmp_path, "DATASETS.TEST", ("depth_maps",))
    assert "evaluator_type 'depth'" in error_of(lambda: QuietTrainer(cfg).train())
    assert not list(tmp_path.glob("*.pth"))
