"""The fused ops. `fastheads.reference` has the same functions in plain PyTorch."""

from fastheads.ops.deform import deform_conv2d, taconv2d
from fastheads.ops.gated_pointwise import afe, ccr
from fastheads.ops.roi import pyramid_roi_align, roi_align, roi_align_sr
from fastheads.ops.suppression import nms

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
