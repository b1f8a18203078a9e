"""The config keys that d2_syncbn adds to detectron2's."""

from typing import Any

from detectron2.config import CfgNode
from detectron2.utils.registry import Registry

from .core.errors import InputError
from .migration.configs import add_removed_keys
from .modeling.roi_heads import register_roi_heads

NORMS = ("BN", "SyncBN", "FrozenBN", "GN", "LN", "nnSyncBN", "naiveSyncBN", "naiveSyncBN_N")

DEFAULTS: dict[str, Any] = {
    # The entry of HOOK_REGISTRY that runs when TEST.PRECISE_BN.ENABLED is set. "PreciseBN" is
    # detectron2's own hook, which leaves each rank with different statistics.
    "TEST.PRECISE_BN.NAME": "DistributedPreciseBN",
    # A metric such as "bbox/AP". The checkpoint with its best value is kept as model_best.pth.
    "TEST.BEST_METRIC": "",
    # Whether its "max" or its "min" is best. "auto" knows losses and our evaluators' scores.
    "TEST.BEST_MODE": "auto",
    # Log the losses on DATASETS.TEST at each evaluation, as val/total_loss and so on.
    "TEST.VAL_LOSS": False,
    # End the run after this many evaluations without a better TEST.BEST_METRIC. 0 is off.
    "TEST.PATIENCE": 0,
    # Replace the layers that a NORM key asks to be synced with our SyncBatchNorm, keeping their
    # mathematics. "BN" layers stay local.
    "MODEL.SYNC_BN.ENABLED": True,
    # The entry of SYNC_GROUP_REGISTRY that says which ranks pool their statistics.
    "MODEL.SYNC_BN.GROUP": "World",
    # The number of ranks in a "Contiguous" group.
    "MODEL.SYNC_BN.GROUP_SIZE": 0,
    # Check before each collective that all ranks are in the same layer. It is slow.
    "MODEL.SYNC_BN.DEBUG": False,
    # What the layers run on a GPU: "triton", "torch" operators, or "auto" for Triton if it works.
    "MODEL.SYNC_BN.KERNELS": "auto",
    # What PaddedTrainingSampler draws an epoch from: "shuffle", "repeat_factor" (see
    # DATALOADER.REPEAT_THRESHOLD) or "weights" (the "sample_weight" of each data set dict).
    "DATALOADER.PADDED_SAMPLER.SOURCE": "shuffle",
    # A VOC-format folder. Names in DATASETS.TRAIN and TEST that are not registered are its splits.
    "DATASETS.VOC.ROOT": "",
    # Its classes, in the order of their ids. If empty, they are found in the files and sorted.
    "DATASETS.VOC.CLASS_NAMES": (),
    # 2007 evaluates it with 11-point AP, any other year with all-point AP.
    "DATASETS.VOC.YEAR": 2012,
    # A name in DATASETS.TRAIN or TEST that is the path of a JSON file is a COCO set. This is the
    # folder of its images. If empty, they are looked for beside the file.
    "DATASETS.COCO.IMAGE_ROOT": "",
    # The share of a set named in both DATASETS.TRAIN and TEST that is kept for testing.
    "DATASETS.HOLDOUT": 0.0,
    # The pairs of keypoint names that swap places in a mirrored image. None finds them by name.
    "INPUT.KEYPOINT_FLIP_PAIRS": None,
    # "DDP", or "FSDP" to shard parameters, gradients and optimizer state.
    "SOLVER.PARALLEL": "DDP",
    # The number of ranks that the run is defined on. It then gives the same result on any number of
    # GPUs up to that. 0 is off.
    "SOLVER.VIRTUAL_RANKS": 0,
    # Recompute residual blocks, transformer blocks and convolutional heads in backward, which saves
    # memory and changes no result.
    "SOLVER.RECOMPUTE": False,
    # Use only GPU kernels that give the same bits in every run.
    "SOLVER.DETERMINISTIC": False,
    # The decay of an average of the parameters, which is what is evaluated and saved. 0 is off.
    "SOLVER.EMA_DECAY": 0.0,
    # How many periodic checkpoints to keep. 0 keeps all.
    "SOLVER.MAX_CHECKPOINTS": 0,
    # "float16" or "bfloat16". "auto" is float16 on a GPU and bfloat16 on the CPU.
    "SOLVER.AMP.DTYPE": "auto",
}


def add_syncbn_config(cfg: CfgNode) -> None:
    """Add our keys to ``cfg``, and register the ROI heads of our configs if their name is free.

    Keys that ``cfg`` already has keep their values.
    """
    _add_keys(cfg)
    register_roi_heads()


def _add_keys(cfg: CfgNode) -> None:
    for key, default in DEFAULTS.items():
        *path, leaf = key.split(".")
        node = cfg
        for depth, name in enumerate(path, 1):
            node = node.setdefault(name, CfgNode())
            if not isinstance(node, dict):
                section = ".".join(path[:depth])
                raise InputError(
                    f"{section} is {node!r}, but d2_syncbn keeps keys such as {key} under that "
                    "name. If the key is your project's own, rename it."
                )
        node.setdefault(leaf, default)
    add_removed_keys(cfg)


def editable_copy(cfg: CfgNode) -> CfgNode:
    """A copy that has our keys, so that each builder also takes a plain detectron2 config."""
    cfg = cfg.clone()
    cfg.defrost()
    _add_keys(cfg)
    return cfg


def look_up(registry: Registry, name: str, key: str, also: tuple[str, ...] = ()) -> Any:
    """The registry's entry for the config key ``key``. ``also`` are other names that it takes."""
    if name not in registry:
        known = ", ".join([*sorted(entry for entry, _ in registry), *also])
        raise InputError(f"{key} is {name!r}, which is not registered. Use one of {known}.")
    return registry.get(name)


def check_norm(value: object, key: str) -> None:
    """For a layer of detectron2's, which also takes a class."""
    if isinstance(value, str) and value:
        check_choice(value, NORMS, key)


def check_choice(value: object, choices: tuple[object, ...], key: str) -> None:
    if value not in choices:
        raise InputError(f"{key} is {value!r}. Use one of {', '.join(map(str, choices))}.")


def check_num_iter(num_iter: int) -> None:
    if num_iter < 1 and num_iter != -1:
        raise InputError(
            f"TEST.PRECISE_BN.NUM_ITER is {num_iter}. Use 1 or more, or -1 for one exact pass."
        )
