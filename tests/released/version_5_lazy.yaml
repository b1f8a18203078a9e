group: {_target_: d2_syncbn.modeling.sync_groups.Contiguous, group_size: 1}
ours: {_target_: d2_syncbn.DistributedPreciseBN, period: 0}
sampler: {_target_: d2_syncbn.PaddedTrainingSampler, sampler: 7, seed: 3, total_batch_size: 2}
stock: {_target_: d2_syncbn.engine.hooks.precise_bn.PreciseBN, period: 0}
