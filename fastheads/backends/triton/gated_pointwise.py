"""Launches the AFE and CCR kernels."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from fastheads.arguments import compute_dtype
from fastheads.backends import gpu
from fastheads.backends.triton import gated_pointwise_kernels as kernels
from fastheads.backends.triton import launch
from fastheads.backends.triton.launch import ceil_div, power_of_two
from fastheads.calls import GatedPointwiseCall

MAX_IMAGES = 65535


class Layer(NamedTuple):
    """All that a layer fixes, and so all that a kernel is compiled for."""

    width: int
    units: int
    taps: int
    pool_dim: int


def why_not(call: GatedPointwiseCall) -> str | None:
    too_many = call.counts is not None and len(call.counts) > MAX_IMAGES
    return "counts has over 65,535 images" if too_many else None


def forward(call: GatedPointwiseCall, outputs: Sequence[Tensor], stream: gpu.Stream) -> None:
    grid, tile, operands, constants = _arguments(call)
    launch.launch(kernels.gated_pointwise_forward, grid, tile, *operands, outputs[0], **constants)


def backward(
    call: GatedPointwiseCall,
    grad_outputs: Sequence[Tensor],
    grads: GatedPointwiseCall,
    stream: gpu.Stream,
) -> None:
    grid, tile, operands, constants = _arguments(call)
    layer = constants["L"]
    programs, columns = grid[0] * grid[1], 3 * layer.units + layer.taps + 1
    partials = call.x.new_empty(programs, columns, dtype=compute_dtype(call.x.dtype))
    results = gpu.aligned(grad_outputs[0].contiguous()), grads.x, partials
    launch.launch(kernels.gated_pointwise_backward, grid, tile, *operands, *results, **constants)
    parameters = grads.w1, grads.b1, grads.eca, grads.w2, grads.b2
    if any(grad is not None for grad in parameters):
        kernel = kernels.gated_pointwise_parameter_grads
        launch.launch(kernel, (columns,), tile, partials, programs, *parameters, L=layer)


def _arguments(
    call: GatedPointwiseCall,
) -> tuple[tuple[int, int], launch.Config, tuple[Any, ...], dict[str, Any]]:
    rows, width = call.x.shape
    layer = Layer(width, len(call.w1), 0 if call.eca is None else len(call.eca), call.pool_dim)
    tile = launch.chosen["afe" if call.pool_dim == 1 else "ccr"]
    counts = call.counts
    if counts is not None:
        counts = counts.to(call.x.device, non_blocking=True).contiguous()
    images = 0 if counts is None else len(counts)
    parameters = (None if p is None else p.contiguous() for p in call[1:6])
    operands = gpu.aligned(call.x.contiguous()), *parameters, counts, images, rows
    double = call.x.dtype == torch.float64
    steps = tile.rows // 2 if double else tile.rows
    constants = {
        "L": layer,
        "DTYPE": tl.float64 if double else tl.float32,
        "UNITS": power_of_two(layer.units),
        "STEPS": min(steps, power_of_two(width)) if call.pool_dim == 1 else steps,
        "POOLS": tile.columns,
    }
    grid = ceil_div(call.x.shape[1 - call.pool_dim], tile.columns), max(images, 1)
    return grid, tile, operands, constants
