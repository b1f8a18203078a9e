"""The names that models pickled by format versions 1 to 4 hold. Classes open as their bases."""

from detectron2.layers import ROIAlign
from detectron2.modeling import GeneralizedRCNN, StandardROIHeads
from detectron2.modeling.proposal_generator import RPN
from detectron2.modeling.roi_heads import Res5ROIHeads

from ..modeling.roi_heads import Res5ROIHeadsExtraNorm

RankInvariantRCNN = GeneralizedRCNN
RankInvariantRPN = RPN
RankInvariantRes5ROIHeads = Res5ROIHeads
RankInvariantRes5ROIHeadsExtraNorm = Res5ROIHeadsExtraNorm
RankInvariantStandardROIHeads = StandardROIHeads
DeterministicROIAlign = ROIAlign


def _use_direct_crops(head: object, args: object) -> None:
    """A forward pre-hook, which has nothing to do."""
