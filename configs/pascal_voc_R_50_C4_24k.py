"""pascal_voc_R_50_C4_24k.yaml as a LazyConfig."""

from importlib.resources import files

import torch
from detectron2.config import LazyCall as L
from detectron2.config import LazyConfig
from detectron2.data import DatasetMapper, get_detection_dataset_dicts
from detectron2.data import transforms as T
from detectron2.solver import WarmupParamScheduler, get_default_optimizer_params
from fvcore.common.param_scheduler import MultiStepParamScheduler

import d2_syncbn
from d2_syncbn.modeling.roi_heads import Res5ROIHeadsExtraNorm

# detectron2.model_zoo would find these files too, but it needs pkg_resources, which setuptools has
# dropped.
_common = files("detectron2") / "model_zoo/configs/common"

model = LazyConfig.load(str(_common / "models/mask_rcnn_c4.py")).model
model.backbone.freeze_at = 0
model.backbone.stem.norm = model.backbone.stages.norm = "naiveSyncBN"
model.roi_heads.res5.norm = "naiveSyncBN"
model.roi_heads.update(_target_=Res5ROIHeadsExtraNorm, norm="naiveSyncBN", num_classes=20)
model.roi_heads.mask_head = None

dataloader = dict(
    train=L(d2_syncbn.build_train_loader)(
        dataset=L(get_detection_dataset_dicts)(names=["voc_2007_trainval", "voc_2012_trainval"]),
        mapper=L(DatasetMapper)(
            is_train=True,
            augmentations=[
                L(T.ResizeShortestEdge)(
                    short_edge_length=list(range(480, 801, 32)),
                    max_size=1333,
                    sample_style="choice",
                ),
                L(T.RandomFlip)(),
            ],
            image_format="BGR",
        ),
        total_batch_size=16,
        num_workers=4,
        seed="${train.seed}",
    ),
    test=L(d2_syncbn.build_test_loader)(
        dataset=L(get_detection_dataset_dicts)(names="voc_2007_test", filter_empty=False),
        mapper=L(DatasetMapper)(
            is_train=False,
            augmentations=[L(T.ResizeShortestEdge)(short_edge_length=800, max_size=1333)],
            image_format="${...train.mapper.image_format}",
        ),
        num_workers="${..train.num_workers}",
    ),
    evaluator=L(d2_syncbn.VOCEvaluator)(dataset_name="${..test.dataset.names}"),
)

optimizer = L(torch.optim.SGD)(
    params=L(get_default_optimizer_params)(weight_decay_norm=0.0),
    lr=0.02,
    momentum=0.9,
    weight_decay=1e-4,
)

lr_multiplier = L(WarmupParamScheduler)(
    scheduler=L(MultiStepParamScheduler)(
        values=[1.0, 0.1, 0.01], milestones=[18000, 22000], num_updates=24000
    ),
    warmup_length=100 / 24000,
    warmup_factor=0.001,
)

train = LazyConfig.load(str(_common / "train.py")).train
train.update(
    init_checkpoint="detectron2://ImageNetPretrained/MSRA/R-50.pkl",
    max_iter=24000,
    eval_period=0,
    seed=-1,
    parallel="DDP",
    sync_group=L(d2_syncbn.new_sync_group)(group_size=None),
    # The trainer fills in the model, and gives this copy of the loader a seed of its own.
    precise_bn=L(d2_syncbn.DistributedPreciseBN)(
        period="${train.eval_period}", data_loader="${dataloader.train}", num_iter=200
    ),
)
