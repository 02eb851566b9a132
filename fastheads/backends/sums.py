"""Buffers that GPU kernels add gradients into with atomics.

Floating-point atomics give sums that depend on their order. In deterministic mode the buffers are
int64 instead, in fixed point, with a scale worked out on the device from a bound on the sum.
Kernels add even numbers only, and set the lowest bit where a term is not finite.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fastheads.arguments import compute_dtype


class Sums(NamedTuple):
    values: Tensor | None
    scale: Tensor | None


def largest_finite(tensor: Tensor) -> Tensor:
    return tensor.nan_to_num(0, 0, 0).abs_().amax().double()


def fixed_point_scale(bound: Callable[[], Tensor], dtype: torch.dtype) -> Tensor | None:
    """In deterministic mode, the power of two that takes `bound()` to at most 2^60."""
    if not torch.are_deterministic_algorithms_enabled():
        return None
    dtype = compute_dtype(dtype)
    most = 1000 if dtype == torch.float64 else 120
    return (60 - bound().log2().ceil()).clamp(-most, most).exp2().to(dtype)


def start(grad: Tensor, scale: Tensor | None) -> Tensor:
    """A zeroed buffer for `grad`, channels-last if it is a map: `grad` itself, where it can be."""
    dtype = compute_dtype(grad.dtype) if scale is None else torch.int64
    layout = torch.channels_last if grad.dim() == 4 else torch.contiguous_format
    if grad.dtype == dtype and grad.is_contiguous(memory_format=layout):
        return grad.zero_()
    return torch.zeros_like(grad, dtype=dtype, memory_format=layout)


def finish(grad: Tensor, buffer: Tensor, scale: Tensor | None) -> None:
    if scale is not None:
        torch.div(buffer, scale, out=grad)
        grad.masked_fill_(buffer.bitwise_and_(1).bool(), torch.nan)
    elif buffer is not grad:
        grad.copy_(buffer)
