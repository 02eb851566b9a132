"""Parts of the deformable backward pass that the CUDA and Triton back ends share."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastheads.arguments import compute_dtype
from fastheads.backends import sums
from fastheads.calls import DeformCall


def fill_bias_grad(grad_outputs: Sequence[Tensor], grad: Tensor | None) -> None:
    if grad is not None:
        dtype = compute_dtype(grad.dtype)
        first, *rest = (output.sum((0, 2, 3), dtype=dtype) for output in grad_outputs)
        grad.copy_(sum(rest, first))


def scatter_scale(
    call: DeformCall, grad_outputs: Sequence[Tensor], weighted: bool
) -> Tensor | None:
    """The scale for scattering output gradients, as they are or after the weight's transpose."""

    def bound() -> Tensor:
        terms = [
            sums.largest_finite(grad) * (1 if mask is None else sums.largest_finite(mask))
            for grad, mask in zip(grad_outputs, call.masks, strict=True)
        ]
        # At worst, every sample of an image lands on one cell.
        total = torch.stack(terms).sum() * grad_outputs[0][0, 0].numel()
        if not weighted:
            return total
        return total * sums.largest_finite(call.weight) * call.weight[:, 0].numel()

    return sums.fixed_point_scale(bound, call.input.dtype)
