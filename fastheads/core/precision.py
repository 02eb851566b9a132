"""Which dtype the work is done in."""

import torch
from torch import Tensor

from fastheads.core.torch_private import may_autocast

HALF_DTYPES = (torch.float16, torch.bfloat16)


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of coordinates and sums for features of `dtype`."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def follow_autocast(tensor: Tensor) -> Tensor:
    """Casts features as autocast would. Weights are left for the kernels to round, or not."""
    if (
        may_autocast()
        and isinstance(tensor, Tensor)
        and tensor.dtype in (torch.float32, *HALF_DTYPES)
    ):
        device = tensor.device.type
        # Not torch.amp.is_autocast_available, which torch 2.11 cannot compile.
        if device != "meta" and torch.is_autocast_enabled(device):
            return tensor.to(torch.get_autocast_dtype(device))
    return tensor
