"""Modules that own the fused ops' parameters."""

from fastheads.nn.codh import CODHHead
from fastheads.nn.deform import DeformConv2d, TaConv
from fastheads.nn.egca import EGCA
from fastheads.nn.ffad import FFAD, MF3M
from fastheads.nn.gated_pointwise import AFE, CCR
from fastheads.nn.roi import PyramidRoIAlign, RoIAlign, RoIAlignSR

__all__ = [
    "AFE",
    "CCR",
    "EGCA",
    "FFAD",
    "MF3M",
    "CODHHead",
    "DeformConv2d",
    "PyramidRoIAlign",
    "RoIAlign",
    "RoIAlignSR",
    "TaConv",
]
