dataloader:
  evaluator: {_target_: d2_syncbn.VOCEvaluator, dataset_name: train (held out), output_dir: '${train.output_dir}/inference/test'}
  test:
    _target_: d2_syncbn.build_test_loader
    dataset: {_target_: detectron2.data.get_detection_dataset_dicts, filter_empty: false, names: train (held out)}
    mapper:
      _target_: detectron2.data.DatasetMapper
      augmentations:
      - {_target_: detectron2.data.transforms.ResizeShortestEdge, max_size: 1333, short_edge_length: 64}
      image_format: ${...train.mapper.image_format}
      is_train: false
    num_workers: ${..train.num_workers}
  train:
    _target_: d2_syncbn.build_train_loader
    dataset: {_target_: detectron2.data.get_detection_dataset_dicts, names: train (training part)}
    mapper:
      _target_: detectron2.data.DatasetMapper
      augmentations:
      - _target_: detectron2.data.transforms.ResizeShortestEdge
        max_size: 1333
        sample_style: choice
        short_edge_length: [64, 80]
      - {_target_: detectron2.data.transforms.RandomFlip}
      image_format: BGR
      is_train: true
    num_workers: 0
    seed: ${train.seed}
    total_batch_size: 4
lr_multiplier:
  _target_: detectron2.solver.WarmupParamScheduler
  scheduler:
    _target_: fvcore.common.param_scheduler.MultiStepParamScheduler
    milestones: [18000, 22000]
    num_updates: 24000
    values: [1.0, 0.1, 0.01]
  warmup_factor: 0.001
  warmup_length: 0.004166666666666667
model:
  _target_: detectron2.modeling.GeneralizedRCNN
  backbone:
    _target_: detectron2.modeling.ResNet
    freeze_at: 0
    out_features: [res4]
    stages: {_target_: detectron2.modeling.ResNet.make_default_stages, depth: 18, norm: naiveSyncBN}
    stem: {_target_: detectron2.modeling.backbone.BasicStem, in_channels: 3, norm: naiveSyncBN, out_channels: 64}
  input_format: BGR
  pixel_mean: [103.53, 116.28, 123.675]
  pixel_std: [1.0, 1.0, 1.0]
  proposal_generator:
    _target_: detectron2.modeling.proposal_generator.RPN
    anchor_generator:
      _target_: detectron2.modeling.anchor_generator.DefaultAnchorGenerator
      aspect_ratios: [0.5, 1.0, 2.0]
      offset: 0.0
      sizes:
      - [32, 64, 128, 256, 512]
      strides: [16]
    anchor_matcher:
      _target_: detectron2.modeling.matcher.Matcher
      allow_low_quality_matches: true
      labels: [0, -1, 1]
      thresholds: [0.3, 0.7]
    batch_size_per_image: 256
    box2box_transform:
      _target_: detectron2.modeling.box_regression.Box2BoxTransform
      weights: [1.0, 1.0, 1.0, 1.0]
    head: {_target_: detectron2.modeling.proposal_generator.StandardRPNHead, in_channels: 256, num_anchors: 15}
    in_features: [res4]
    nms_thresh: 0.7
    positive_fraction: 0.5
    post_nms_topk: [50, 10]
    pre_nms_topk: [12000, 6000]
  roi_heads:
    _target_: d2_syncbn.modeling.roi_heads.Res5ROIHeadsExtraNorm
    batch_size_per_image: 8
    box_predictor:
      _target_: detectron2.modeling.FastRCNNOutputLayers
      box2box_transform:
        _target_: detectron2.modeling.box_regression.Box2BoxTransform
        weights: [10, 10, 5, 5]
      input_shape: {_target_: detectron2.layers.ShapeSpec, channels: '${...res5.out_channels}', height: 1, width: 1}
      num_classes: ${..num_classes}
      test_score_thresh: 0.05
    in_features: [res4]
    mask_head: null
    norm: naiveSyncBN
    num_classes: 3
    pooler:
      _target_: detectron2.modeling.poolers.ROIPooler
      output_size: 14
      pooler_type: ROIAlignV2
      sampling_ratio: 0
      scales: [0.0625]
    positive_fraction: 0.25
    proposal_matcher:
      _target_: detectron2.modeling.matcher.Matcher
      allow_low_quality_matches: false
      labels: [0, 1]
      thresholds: [0.5]
    res5:
      _target_: detectron2.modeling.ResNet.make_stage
      block_class: &id001 !!python/name:detectron2.modeling.backbone.resnet.BottleneckBlock ''
      bottleneck_channels: 8
      in_channels: 256
      norm: naiveSyncBN
      num_blocks: 3
      out_channels: 32
      stride_in_1x1: true
      stride_per_block: [2, 1, 1]
optimizer:
  _target_: torch.optim.SGD
  lr: 0.02
  momentum: 0.9
  params: {_target_: detectron2.solver.get_default_optimizer_params, weight_decay_norm: 0.0}
  weight_decay: 0.0001
recipe:
  dataloader:
    evaluator: {_target_: d2_syncbn.VOCEvaluator, dataset_name: '${..test.dataset.names}', output_dir: '${train.output_dir}/inference/test'}
    test:
      _target_: d2_syncbn.build_test_loader
      dataset: {_target_: detectron2.data.get_detection_dataset_dicts, filter_empty: false, names: train}
      mapper:
        _target_: detectron2.data.DatasetMapper
        augmentations:
        - {_target_: detectron2.data.transforms.ResizeShortestEdge, max_size: 1333, short_edge_length: 64}
        image_format: ${...train.mapper.image_format}
        is_train: false
      num_workers: ${..train.num_workers}
    train:
      _target_: d2_syncbn.build_train_loader
      dataset: {_target_: detectron2.data.get_detection_dataset_dicts, names: train}
      mapper:
        _target_: detectron2.data.DatasetMapper
        augmentations:
        - _target_: detectron2.data.transforms.ResizeShortestEdge
          max_size: 1333
          sample_style: choice
          short_edge_length: [64, 80]
        - {_target_: detectron2.data.transforms.RandomFlip}
        image_format: BGR
        is_train: true
      num_workers: 0
      seed: ${train.seed}
      total_batch_size: 4
  lr_multiplier:
    _target_: detectron2.solver.WarmupParamScheduler
    scheduler:
      _target_: fvcore.common.param_scheduler.MultiStepParamScheduler
      milestones: [18000, 22000]
      num_updates: 24000
      values: [1.0, 0.1, 0.01]
    warmup_factor: 0.001
    warmup_length: 0.004166666666666667
  model:
    _target_: detectron2.modeling.GeneralizedRCNN
    backbone:
      _target_: detectron2.modeling.ResNet
      freeze_at: 0
      out_features: [res4]
      stages: {_target_: detectron2.modeling.ResNet.make_default_stages, depth: 18, norm: naiveSyncBN}
      stem: {_target_: detectron2.modeling.backbone.BasicStem, in_channels: 3, norm: naiveSyncBN, out_channels: 64}
    input_format: BGR
    pixel_mean: [103.53, 116.28, 123.675]
    pixel_std: [1.0, 1.0, 1.0]
    proposal_generator:
      _target_: detectron2.modeling.proposal_generator.RPN
      anchor_generator:
        _target_: detectron2.modeling.anchor_generator.DefaultAnchorGenerator
        aspect_ratios: [0.5, 1.0, 2.0]
        offset: 0.0
        sizes:
        - [32, 64, 128, 256, 512]
        strides: [16]
      anchor_matcher:
        _target_: detectron2.modeling.matcher.Matcher
        allow_low_quality_matches: true
        labels: [0, -1, 1]
        thresholds: [0.3, 0.7]
      batch_size_per_image: 256
      box2box_transform:
        _target_: detectron2.modeling.box_regression.Box2BoxTransform
        weights: [1.0, 1.0, 1.0, 1.0]
      head: {_target_: detectron2.modeling.proposal_generator.StandardRPNHead, in_channels: 256, num_anchors: 15}
      in_features: [res4]
      nms_thresh: 0.7
      positive_fraction: 0.5
      post_nms_topk: [50, 10]
      pre_nms_topk: [12000, 6000]
    roi_heads:
      _target_: d2_syncbn.modeling.roi_heads.Res5ROIHeadsExtraNorm
      batch_size_per_image: 8
      box_predictor:
        _target_: detectron2.modeling.FastRCNNOutputLayers
        box2box_transform:
          _target_: detectron2.modeling.box_regression.Box2BoxTransform
          weights: [10, 10, 5, 5]
        input_shape: {_target_: detectron2.layers.ShapeSpec, channels: '${...res5.out_channels}', height: 1, width: 1}
        num_classes: ${..num_classes}
        test_score_thresh: 0.05
      in_features: [res4]
      mask_head: null
      norm: naiveSyncBN
      num_classes: 3
      pooler:
        _target_: detectron2.modeling.poolers.ROIPooler
        output_size: 14
        pooler_type: ROIAlignV2
        sampling_ratio: 0
        scales: [0.0625]
      positive_fraction: 0.25
      proposal_matcher:
        _target_: detectron2.modeling.matcher.Matcher
        allow_low_quality_matches: false
        labels: [0, 1]
        thresholds: [0.5]
      res5:
        _target_: detectron2.modeling.ResNet.make_stage
        block_class: *id001
        bottleneck_channels: 8
        in_channels: 256
        norm: naiveSyncBN
        num_blocks: 3
        out_channels: 32
        stride_in_1x1: true
        stride_per_block: [2, 1, 1]
  optimizer:
    _target_: torch.optim.SGD
    lr: 0.02
    momentum: 0.9
    params: {_target_: detectron2.solver.get_default_optimizer_params, weight_decay_norm: 0.0}
    weight_decay: 0.0001
  train:
    amp: {enabled: false}
    checkpointer: {max_to_keep: 2, period: 1}
    ddp: {broadcast_buffers: false, find_unused_parameters: false, fp16_compression: false}
    device: cpu
    eval_period: 0
    holdout: 0.3
    init_checkpoint: ''
    log_period: 20
    max_iter: 1
    output_dir: ./output
    parallel: DDP
    precise_bn: {_target_: d2_syncbn.DistributedPreciseBN, data_loader: '${dataloader.train}', num_iter: 2, period: '${train.eval_period}'}
    rank_invariant: true
    seed: 0
    sync_group: {_target_: d2_syncbn.new_sync_group, group_size: null}
train:
  amp: {enabled: false}
  checkpointer: {max_to_keep: 2, period: 1}
  ddp: {broadcast_buffers: false, find_unused_parameters: false, fp16_compression: false}
  device: cpu
  eval_period: 0
  holdout: 0.3
  init_checkpoint: ''
  log_period: 20
  max_iter: 1
  output_dir: lazy
  parallel: DDP
  precise_bn: {_target_: d2_syncbn.DistributedPreciseBN, data_loader: '${dataloader.train}', num_iter: 2, period: '${train.eval_period}'}
  rank_invariant: true
  seed: 0
  sync_group: {_target_: d2_syncbn.new_sync_group, group_size: null}
