"""Running only as much of a detector as PreciseBN needs to reach all its BN layers."""

from typing import Any

from detectron2 import modeling
from torch import nn

from ..core.batch_norm.kinds import is_sharded, live_bn_layers, own_type, unwrap
from ..core.precise_bn.estimator import Forward
from .cpu_kernels import fast_cpu_kernels
from .invariant.parts import RankInvariantRCNN

# Each of these runs its backbone once, on ``preprocess_image(batch).tensor``. Types are compared
# exactly, since a subclass may do otherwise.
_KNOWN_ARCHITECTURES = (
    modeling.GeneralizedRCNN,
    modeling.PanopticFPN,
    modeling.RetinaNet,
    RankInvariantRCNN,
)


def choose_forward(model: nn.Module) -> Forward | None:
    """A ``forward`` for `update_bn_stats`, chosen from the model's structure alone.

    It stops after the ResNet or the backbone if no BN layer comes later.
    """
    detector: Any = unwrap(model)
    if own_type(detector) not in _KNOWN_ARCHITECTURES:
        return None
    layers = set(live_bn_layers(detector).values())
    backbone = detector.backbone
    trunk = backbone.bottom_up if type(backbone) is modeling.FPN else backbone
    last = next((part for part in (trunk, backbone) if layers <= set(part.modules())), None)
    if is_sharded(model):
        last = None  # FSDP gathers its parameters only in the model's own forward

    def forward(_: nn.Module, batch: Any) -> None:
        with fast_cpu_kernels(detector, trunk, stops_early=last is not None):
            if last is None:
                detector(batch)
            else:
                last(detector.preprocess_image(batch).tensor)

    return forward
