"""The memory formats of feature maps."""

import torch
from torch import Tensor


def memory_format_of(maps: Tensor) -> torch.memory_format:
    """Whether `[N, C, H, W]` maps, dense or sliced, have their channels innermost."""
    strides = maps.stride()
    channels_last = maps.shape[1] > 1 and 0 < strides[1] < strides[3]
    return torch.channels_last if channels_last else torch.contiguous_format
