from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor


def without_autocast(tensor: Tensor) -> AbstractContextManager[object]:
    """Keeps autocast from narrowing sampling weights and sums."""
    device = tensor.device.type
    if torch.amp.is_autocast_available(device):
        return torch.autocast(device, enabled=False)
    return nullcontext()


def nan_where(condition: Tensor, values: Tensor) -> Tensor:
    """NaN where `condition` holds. Adding it, as a constant, keeps it out of the gradients."""
    return values + torch.where(condition, torch.nan, 0.0).to(values.dtype)
