"""Argument conventions that the fused ops and their reference twins share."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

IntPair = int | Sequence[int]

HALF_DTYPES = (torch.float16, torch.bfloat16)


def pair(value: IntPair, name: str) -> list[int]:
    values: list[Any] = list(value) if isinstance(value, (tuple, list)) else [value, value]
    if len(values) != 2:
        raise RuntimeError(f"{name} must be an int or a pair of ints, got {value}")
    return values


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of coordinates and sums for features of `dtype`."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def memory_format_of(maps: Tensor) -> torch.memory_format:
    """Whether `[N, C, H, W]` maps, dense or sliced, have their channels innermost."""
    channels_last = maps.shape[1] > 1 and 0 < maps.stride(1) < maps.stride(3)
    return torch.channels_last if channels_last else torch.contiguous_format


def follow_autocast(tensor: Tensor) -> Tensor:
    """Casts features as autocast would. Weights are left for the kernels to round, or not."""
    if (
        torch._C._is_any_autocast_enabled()
        and isinstance(tensor, Tensor)
        and tensor.dtype in (torch.float32, *HALF_DTYPES)
    ):
        device = tensor.device.type
        # Not torch.amp.is_autocast_available, which torch 2.11 cannot compile.
        if device != "meta" and torch.is_autocast_enabled(device):
            return tensor.to(torch.get_autocast_dtype(device))
    return tensor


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
