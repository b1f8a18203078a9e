# Learns the BCCD blood-cell set in minutes on 2 CPU ranks. First run
#   d2-syncbn convert-weights timm/resnet18.a1_in1k resnet18.pth
# and set DATASETS.VOC.ROOT to the set's folder.
DATALOADER: {SAMPLER_TRAIN: PaddedTrainingSampler, NUM_WORKERS: 0}
DATASETS:
  VOC: {ROOT: datasets/bccd}
  TRAIN: [trainval]
  TEST: [test]
INPUT: {FORMAT: RGB, MIN_SIZE_TRAIN: [192, 224, 256, 288], MIN_SIZE_TEST: 240}
MODEL:
  ANCHOR_GENERATOR: {SIZES: [[16], [32], [64], [128], [256]]}
  BACKBONE: {NAME: build_resnet_fpn_backbone, FREEZE_AT: 0}
  DEVICE: cpu
  FPN: {IN_FEATURES: [res2, res3, res4, res5], OUT_CHANNELS: 64, NORM: naiveSyncBN}
  PIXEL_MEAN: [123.675, 116.28, 103.53]
  PIXEL_STD: [58.395, 57.12, 57.375]
  RESNETS:
    DEPTH: 18
    NORM: naiveSyncBN
    OUT_FEATURES: [res2, res3, res4, res5]
    RES2_OUT_CHANNELS: 64
    STRIDE_IN_1X1: False
  ROI_BOX_HEAD: {NAME: FastRCNNConvFCHead, NUM_FC: 2, FC_DIM: 256, POOLER_RESOLUTION: 7}
  ROI_HEADS:
    NAME: StandardROIHeads
    BATCH_SIZE_PER_IMAGE: 64
    IN_FEATURES: [p2, p3, p4, p5]
    NUM_CLASSES: -1  # the training set's
  RPN:
    IN_FEATURES: [p2, p3, p4, p5, p6]
    PRE_NMS_TOPK_TRAIN: 500
    POST_NMS_TOPK_TRAIN: 300
    PRE_NMS_TOPK_TEST: 500
    POST_NMS_TOPK_TEST: 200
  WEIGHTS: resnet18.pth
SOLVER: {IMS_PER_BATCH: 4, BASE_LR: 0.02, MAX_ITER: 300, STEPS: [250], WARMUP_ITERS: 50}
TEST:
  PRECISE_BN: {ENABLED: True, NUM_ITER: 50}
VERSION: 2
