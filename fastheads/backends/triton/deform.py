"""Launches the deformable kernels."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastheads.backends import gpu, sums
from fastheads.backends.deform_gradients import fill_bias_grad, scatter_scale
from fastheads.backends.triton import deform_kernels as kernels
from fastheads.backends.triton import launch
from fastheads.backends.triton.launch import ceil_div, fit
from fastheads.calls import DeformCall

MAX_COUNT = 1 << 30  # rows and weights are numbered in 32 bits
MAX_GRID_ROWS = 65535


class Geometry(NamedTuple):
    """All that a layer fixes, and so all that a kernel is compiled for."""

    channels: int
    outs: int
    group_channels: int
    group_outs: int
    offset_group_channels: int
    run: int
    taps: int
    kernel_w: int
    stride_h: int
    stride_w: int
    padding_h: int
    padding_w: int
    dilation_h: int
    dilation_w: int


def why_not(call: DeformCall) -> str | None:
    if max(call.offsets[0].numel(), call.weight.numel()) >= MAX_COUNT:
        return "offset or weight has 2^30 elements or more"
    return "weight has over 65,535 output channels" if len(call.weight) > MAX_GRID_ROWS else None


def forward(call: DeformCall, outputs: Sequence[Tensor], stream: gpu.Stream) -> None:
    with gpu.writing_pixel_rows(outputs) as rows:
        _forward(call, rows)


def _forward(call: DeformCall, outputs: Sequence[Tensor]) -> None:
    sampling, constants = _sampling_arguments(call)
    shape, tile = constants["G"], launch.config("deform_forward", call.input.dtype)
    outs, depth = fit(tile.columns, shape.group_outs), fit(tile.depth, shape.run)
    launch.launch(
        kernels.deform_forward,
        (ceil_div(_rows(call), tile.rows), call.groups * ceil_div(shape.group_outs, outs)),
        tile.sampling(tile.rows * depth, call.input.dtype),
        gpu.channels_last(call.input),
        _weight_by_tap(call),
        None if call.bias is None else gpu.aligned(call.bias.contiguous()),
        *_per_task(outputs),
        *sampling,
        **constants,
        ROWS=tile.rows,
        OUTS=outs,
        DEPTH=depth,
    )


def backward(
    call: DeformCall, grad_outputs: Sequence[Tensor], grads: DeformCall, stream: gpu.Stream
) -> None:
    fill_bias_grad(grad_outputs, grads.bias)
    coordinates = any(grad is not None for grad in (*grads.offsets, *grads.masks))
    if coordinates or grads.weight is not None:
        call = call._replace(input=gpu.channels_last(call.input))
    grad_outputs = [gpu.channels_last(grad) for grad in grad_outputs]
    if coordinates or grads.input is not None:
        _data_grads(call, grad_outputs, grads, coordinates)
    if grads.weight is not None:
        _weight_grad(call, grad_outputs, grads.weight)


def _data_grads(
    call: DeformCall, grad_outputs: Sequence[Tensor], grads: DeformCall, coordinates: bool
) -> None:
    buffer = scale = None
    if grads.input is not None:
        scale = scatter_scale(call, grad_outputs, weighted=True)
        buffer = sums.start(grads.input, scale)
    sampling, constants = _sampling_arguments(call)
    shape, tile = constants["G"], launch.config("deform_data_grads", call.input.dtype)
    channels = fit(tile.columns, shape.run)
    launch.launch(
        kernels.deform_data_grads,
        (ceil_div(_rows(call), tile.rows) * call.offset_groups * call.taps,),
        tile.sampling(tile.rows * channels, call.input.dtype),
        call.input if coordinates else None,
        _weight_by_tap(call),
        *_per_task(grad_outputs),
        buffer,
        scale,
        *_per_task(grads.offsets),
        *_per_task(grads.masks),
        *sampling,
        **constants,
        COORDINATES=coordinates,
        ROWS=tile.rows,
        CHANNELS=channels,
        DEPTH=fit(tile.depth, shape.group_outs),
    )
    if buffer is not None:
        sums.finish(grads.input, buffer, scale)


def _weight_grad(call: DeformCall, grad_outputs: Sequence[Tensor], grad: Tensor) -> None:
    sampling, constants = _sampling_arguments(call)
    shape, tile = constants["G"], launch.config("deform_weight_grad", call.input.dtype)
    outs, channels = fit(tile.rows, shape.group_outs), fit(tile.columns, shape.run)
    tiles = shape.taps * ceil_div(shape.group_outs, outs) * ceil_div(shape.run, channels)
    tiles *= shape.channels // shape.run
    # Enough splits for two programs on each multiprocessor, if each still gets several steps.
    wanted = max(1, 2 * gpu.describe(grad.device).multiprocessors // tiles)
    rows_per_split = max(4, ceil_div(_rows(call), wanted * tile.depth)) * tile.depth
    splits = ceil_div(_rows(call), rows_per_split)
    by_tap = grad.permute(2, 3, 0, 1)
    partials = grad.new_empty(splits, *by_tap.shape, dtype=torch.float32)
    launch.launch(
        kernels.deform_weight_grad,
        (tiles, splits),
        tile.sampling(tile.depth * channels, call.input.dtype),
        call.input,
        *_per_task(grad_outputs),
        partials,
        rows_per_split,
        *sampling,
        **constants,
        OUTS=outs,
        CHANNELS=channels,
        DEPTH=tile.depth,
    )
    by_tap.copy_(partials.sum(0))


def _rows(call: DeformCall) -> int:
    batch, _, height, width = call.offsets[0].shape
    return len(call.offsets) * batch * height * width


def _per_task(tensors: Sequence[Tensor | None]) -> tuple[Tensor | None, Tensor | None]:
    return tensors[0], tensors[1] if len(tensors) > 1 else None


def _weight_by_tap(call: DeformCall) -> Tensor:
    by_tap = call.weight.permute(2, 3, 0, 1)
    return call.input.new_empty(by_tap.shape).copy_(by_tap)


def _planes(maps: Sequence[Tensor | None]) -> tuple[Any, ...]:
    """The tasks' offsets or masks, in one dtype and with one set of `[N, channel, cell]` strides."""
    given = [tensor for tensor in maps if tensor is not None]
    if not given:
        return None, None, 0, 0, 0
    dtype = functools.reduce(torch.promote_types, (tensor.dtype for tensor in given))
    planes = [
        (torch.ones_like(given[0]) if tensor is None else tensor).to(dtype).flatten(2)
        for tensor in maps
    ]
    if planes[0].stride() != planes[-1].stride():
        planes = [tensor.clone(memory_format=torch.contiguous_format) for tensor in planes]
    return *_per_task(planes), *planes[0].stride()


def _sampling_arguments(call: DeformCall) -> tuple[tuple[Any, ...], dict[str, Any]]:
    batch, channels, height, width = call.input.shape
    outs, group_channels, _, kernel_width = call.weight.shape
    out_height, out_width = call.offsets[0].shape[2:]
    sizes = batch * out_height * out_width, height, width, out_height, out_width
    geometry = Geometry(
        channels,
        outs,
        group_channels,
        outs // call.groups,
        channels // call.offset_groups,
        call.run_channels,
        call.taps,
        kernel_width,
        *call.stride,
        *call.padding,
        *call.dilation,
    )
    constants = {"G": geometry, "TASKS": len(call.offsets), "PRECISION": launch.precision(call)}
    return (*_planes(call.offsets), *_planes(call.masks), *sizes), constants
