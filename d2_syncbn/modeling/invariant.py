"""The classes that models pickled by version 0.1.0 name. They open as their base classes."""

from detectron2.modeling import GeneralizedRCNN, StandardROIHeads
from detectron2.modeling.proposal_generator import RPN
from detectron2.modeling.roi_heads import Res5ROIHeads

from ..aliases import add_moved_modules
from .roi_heads import Res5ROIHeadsExtraNorm

add_moved_modules(__name__)

RankInvariantRCNN = GeneralizedRCNN
RankInvariantRPN = RPN
RankInvariantRes5ROIHeads = Res5ROIHeads
RankInvariantRes5ROIHeadsExtraNorm = Res5ROIHeadsExtraNorm
RankInvariantStandardROIHeads = StandardROIHeads
