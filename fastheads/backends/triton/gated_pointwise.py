"""Launches the AFE and CCR kernels."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from fastheads.backends.triton import gated_pointwise_kernels as kernels
from fastheads.backends.triton import launch
from fastheads.backends.triton.launch import ceil_div, power_of_two
from fastheads.core.precision import HALF_DTYPES, compute_dtype
from fastheads.families.gated_pointwise import GatedPointwiseCall

MOST_UNROLLED_UNITS = 32


class Layer(NamedTuple):
    """All that a layer fixes, and so all that a kernel is compiled for."""

    width: int
    units: int
    taps: int
    pool_dim: int
    unrolled: bool  # whether the forward pass tries `_unrolled_row` first


def forward(call: GatedPointwiseCall, outputs: Sequence[Tensor]) -> None:
    programs, tile, operands, constants = _arguments(call)
    kernel = kernels.gated_pointwise_forward
    launch.launch(kernel, (programs,), tile, *operands, outputs[0], *constants)


def backward(
    call: GatedPointwiseCall, grad_outputs: Sequence[Tensor], grads: GatedPointwiseCall
) -> None:
    programs, tile, operands, constants = _arguments(call)
    layer = constants[0]
    columns = 3 * layer.units + layer.taps + 1
    partials = call.x.new_empty(programs, columns, dtype=compute_dtype(call.x.dtype))
    results = _dense(grad_outputs[0]), grads.x, partials
    kernel = kernels.gated_pointwise_backward
    launch.launch(kernel, (programs,), tile, *operands, *results, *constants)
    parameters = grads.w1, grads.b1, grads.eca, grads.w2, grads.b2
    if any(grad is not None for grad in parameters):
        kernel = kernels.gated_pointwise_parameter_grads
        launch.launch(kernel, (columns,), tile, partials, programs, *parameters, layer)


def _dense(tensor: Tensor) -> Tensor:
    """Contiguous from a 16-byte boundary, so that one compiled kernel serves every call."""
    tensor = tensor.contiguous()
    return tensor if tensor.data_ptr() % 16 == 0 else tensor.clone()


def _arguments(
    call: GatedPointwiseCall,
) -> tuple[int, launch.Config, tuple[Any, ...], tuple[Any, ...]]:
    x, w1, b1, eca, w2, b2, pool_dim, counts = call
    rows, width = x.shape
    tile = launch.chosen["afe" if pool_dim == 1 else "ccr"]
    taps, images = 0 if eca is None else eca.numel(), 0 if counts is None else counts.numel()
    parameters = [p if p is None else p.contiguous() for p in (w1, b1, eca, w2, b2)]
    programs = ceil_div(rows if pool_dim == 1 else width, tile.columns) * max(images, 1)
    constants = _constants(width, w1.numel(), taps, pool_dim, x.dtype, tile)
    return programs, tile, (_dense(x), *parameters, counts, images, rows), constants


@functools.cache
def _constants(
    width: int, units: int, taps: int, pool_dim: int, dtype: torch.dtype, tile: launch.Config
) -> tuple[Any, ...]:
    """The kernels' L, DTYPE, UNITS, STEPS and POOLS."""
    double = dtype == torch.float64
    steps = tile.rows // 2 if double else tile.rows
    if pool_dim == 1:
        steps = min(steps, power_of_two(width))
    is_one_tile = pool_dim == 1 and width <= steps
    unrolled = is_one_tile and dtype in HALF_DTYPES and units <= MOST_UNROLLED_UNITS and taps <= 9
    layer = Layer(width, units, taps, pool_dim, unrolled)
    return layer, tl.float64 if double else tl.float32, power_of_two(units), steps, tile.columns
