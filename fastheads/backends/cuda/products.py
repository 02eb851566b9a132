"""The products and sums that the CUDA passes leave to torch. csrc/cuda/kernels.h describes them."""

from typing import Any

import torch
from torch import Tensor

from fastheads.backends import gpu, triton

# Three TF32 products beat one in float32 only where TF32 is several times as fast, and only if the
# gain outweighs a Triton launch. The smallest product that gained on an H100 had 4.9e9 terms.
FAST_TF32 = ((8, 0), (9, 0), (10, 0))
LEAST_TF32X3_TERMS = 1 << 32


def multiply(a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor) -> None:
    # Autocast leaves alone the ops that are given their output.
    if a.dim() == 3:
        torch.bmm(a, b, out=out) if bias is None else torch.baddbmm(bias, a, b, out=out)
    elif a.dtype == torch.float32 and _suits_tf32x3(a, b):
        triton.part("products").multiply(a, b, bias, out)
    else:
        torch.mm(a, b, out=out) if bias is None else torch.addmm(bias, a, b, out=out)


def _suits_tf32x3(a: Tensor, b: Tensor) -> bool:
    return (
        a.numel() * b.shape[1] >= LEAST_TF32X3_TERMS
        and a.stride(1) == b.stride(0) == 1
        and torch.backends.cuda.matmul.fp32_precision != "tf32"
        and gpu.capability(a.device) in FAST_TF32
        and triton.why_not(a.device) is None
    )


def convolve(
    input: Tensor, weight: Tensor, bias: Tensor | None, stride: int, padding: int
) -> Tensor:
    reduced = torch.conv2d(input, weight, bias, (1, stride), (0, padding))
    return _as_pixels(reduced, input.dtype)


def convolution_grad(
    of_weight: bool, grad_output: Tensor, input: Tensor, weight: Tensor, stride: int, padding: int
) -> Tensor:
    geometry: Any = (1, stride), (0, padding), (1, 1), False, (0, 0), 1
    grads = torch.ops.aten.convolution_backward.default(
        grad_output, input, weight, None, *geometry, (not of_weight, of_weight, False)
    )
    return _as_pixels(grads[1] if of_weight else grads[0], input.dtype)


def _as_pixels(maps: Tensor, dtype: torch.dtype) -> Tensor:
    """cuDNN's results already are. Autocast, or a convolution without cuDNN, may give others."""
    if maps.dtype == dtype and maps.is_contiguous(memory_format=torch.channels_last):
        return maps
    return torch.empty_like(maps, dtype=dtype, memory_format=torch.channels_last).copy_(maps)


def sum_bias_grad(grad_output: Tensor, grad: Tensor, accumulate: bool) -> None:
    if accumulate:
        grad += grad_output.sum((0, 2, 3), dtype=torch.promote_types(grad.dtype, torch.float32))
    else:
        torch.sum(grad_output, (0, 2, 3), dtype=grad.dtype, out=grad)
