"""RoIs as `[R, 5]` rows of image index and box, and their levels in a pyramid."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastheads.core.precision import HALF_DTYPES

# mmdetection's level rule is floor(log2(sqrt(area) / FINEST_SCALE + LEVEL_EPSILON)).
FINEST_SCALE, LEVEL_EPSILON = 56, 1e-6


def levels_by_size(rois: Tensor, level_count: int, finest_scale: float = FINEST_SCALE) -> Tensor:
    """Each RoI's level by mmdetection's rule, clamped to the pyramid."""
    width, height = (rois[:, 3:] - rois[:, 1:3]).clamp(min=0).unbind(1)
    size = (width * height).sqrt() / finest_scale + LEVEL_EPSILON
    return (size[:, None] >= 2 ** torch.arange(1, level_count, device=rois.device)).sum(1)


def scales_of(strides: Sequence[float]) -> list[float]:
    if any(not stride > 0 for stride in strides):
        raise RuntimeError(f"strides must be positive, got {list(strides)}")
    return [1.0 / stride for stride in strides]


def rois_of(boxes: Tensor | Sequence[Tensor]) -> Tensor:
    """`[R, 5]` rows of image index and box, from those or from an `[L, 4]` tensor per image."""
    if isinstance(boxes, Tensor):
        return boxes
    if len(boxes) == 0:
        raise RuntimeError("boxes must hold a tensor for each image, got an empty list")
    for image, corners in enumerate(boxes):
        if corners.dim() != 2 or corners.shape[1] != 4 or not corners.is_floating_point():
            raise RuntimeError(
                f"boxes[{image}] must be a floating tensor of shape [L, 4], "
                f"got {corners.dtype} {list(corners.shape)}"
            )
    joined = boxes[0] if len(boxes) == 1 else torch.cat(list(boxes))
    if joined.dtype in HALF_DTYPES:  # which cannot count images past 256
        joined = joined.float()
    if len(boxes) == 1:
        return torch.constant_pad_nd(joined, (1, 0))
    images = [joined.new_full((corners.shape[0], 1), image) for image, corners in enumerate(boxes)]
    return torch.cat([torch.cat(images), joined], 1)


def rescale_rois(rois: Tensor, factor: float) -> Tensor:
    """`[R, 5]` RoIs, grown about their centres."""
    centres, halves = (rois[:, 1:3] + rois[:, 3:]) / 2, (rois[:, 3:] - rois[:, 1:3]) * factor / 2
    return torch.cat([rois[:, :1], centres - halves, centres + halves], 1)
