"""The ops in plain PyTorch: their definitions, and what runs where no native kernel can."""

from fastheads.reference.deform import deform_conv2d, taconv2d
from fastheads.reference.gated_pointwise import afe, ccr
from fastheads.reference.roi import pyramid_roi_align, roi_align, roi_align_sr
from fastheads.reference.suppression import nms

__all__ = [
    "afe",
    "ccr",
    "deform_conv2d",
    "nms",
    "pyramid_roi_align",
    "roi_align",
    "roi_align_sr",
    "taconv2d",
]
