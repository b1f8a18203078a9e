"""A script in the shape of MoCo's, with DefaultTrainer and launch swapped for ours."""

import os
import re
import subprocess
import sys

import pytest
from commands import free_port
from detectors import ROOT, metrics

SCRIPT = """
from detectron2.config import get_cfg
from detectron2.data.datasets import register_pascal_voc
from detectron2.engine import default_argument_parser, default_setup
from detectron2.evaluation import PascalVOCDetectionEvaluator
from detectron2.layers import get_norm
from detectron2.modeling.roi_heads import ROI_HEADS_REGISTRY, Res5ROIHeads
{swap}

for split in ("trainval", "test"):
    register_pascal_voc(split, {data!r}, split, 2012, ("disc", "square", "triangle"))


@ROI_HEADS_REGISTRY.register()
class Res5ROIHeadsExtraNorm(Res5ROIHeads):
    @classmethod
    def _build_res5_block(cls, cfg):
        stage, width = super()._build_res5_block(cfg)
        stage.add_module("norm", get_norm(cfg.MODEL.RESNETS.NORM, width))
        return stage, width

    def __init__(self, cfg, shapes):
        super().__init__(cfg, shapes)


class Trainer(DefaultTrainer):
    @classmethod
    def build_evaluator(cls, cfg, name):
        return PascalVOCDetectionEvaluator(name)


def main(args):
    cfg = get_cfg()
    cfg.merge_from_list(args.opts)
    cfg.freeze()
    default_setup(cfg, args)
    trainer = Trainer(cfg)
    trainer.resume_or_load(resume=args.resume)
    return trainer.train()


if __name__ == "__main__":
    args = default_argument_parser().parse_args()
    launch(main, args.num_gpus, args.num_machines, args.machine_rank, args.dist_url, args=(args,))
"""

OPTIONS = """MODEL.DEVICE cpu DATASETS.TRAIN ("trainval",) DATASETS.TEST ("test",) SEED 0
MODEL.ROI_HEADS.NAME Res5ROIHeadsExtraNorm MODEL.ROI_HEADS.NUM_CLASSES 3 MODEL.RESNETS.NORM SyncBN
MODEL.BACKBONE.FREEZE_AT 0 MODEL.RESNETS.RES2_OUT_CHANNELS 16 MODEL.RESNETS.WIDTH_PER_GROUP 2
MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE 8 MODEL.RPN.POST_NMS_TOPK_TEST 10 SOLVER.IMS_PER_BATCH 4
INPUT.MIN_SIZE_TRAIN (64,96) INPUT.MIN_SIZE_TEST 64 SOLVER.MAX_ITER 1 DATALOADER.NUM_WORKERS 0
TEST.PRECISE_BN.ENABLED True TEST.PRECISE_BN.NUM_ITER 2"""


@pytest.mark.slow
def test_the_manuals_two_lines_train_such_a_script_on_cpu_ranks(shapes, tmp_path):
    swap = "\n".join(
        re.findall(r"^\+(from .*)", (ROOT / "docs/your-trainer.md").read_text(), re.MULTILINE)
    )
    (tmp_path / "train.py").write_text(SCRIPT.format(swap=swap, data=str(shapes)))
    command = [sys.executable, tmp_path / "train.py", "--num-gpus", "2"]
    command += ["--dist-url", f"tcp://127.0.0.1:{free_port()}", "OUTPUT_DIR", tmp_path]
    env = {**os.environ, "PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([*command, *OPTIONS.split()], env=env, check=True, timeout=240)
    logged = metrics(tmp_path)
    assert logged["bn_audit/differing_layers"] == 0
    assert 0 <= logged["bbox/AP50"] <= 100
    assert (tmp_path / "config.yaml").exists()
    assert not (tmp_path / "earlier_run_1").exists()
