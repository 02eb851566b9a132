"""Launches the fused RoIAlign + gate + SR kernels."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from fastheads.backends import gpu
from fastheads.backends.cuda import module as cuda_module
from fastheads.backends.cuda import roi as cuda_roi
from fastheads.backends.triton import launch
from fastheads.backends.triton import roi_kernels as kernels
from fastheads.backends.triton.launch import ceil_div, fit
from fastheads.calls import RoiCall

MAX_BINS = 64  # of a RoI, before and after SR: they must fit one tile


class Shape(NamedTuple):
    """All that a layer fixes, and so all that a kernel is compiled for."""

    channels: int
    outs: int
    height: int
    width: int
    length: int
    taps: int
    stride: int
    padding: int
    alignment: int  # in elements, of every cell of every map and gradient


def why_not(call: RoiCall) -> str | None:
    if call.weight is None:
        return "RoIAlign without SR has no product; its GPU kernel is in the cuda back end"
    shape = _shape(call)
    if max(shape.height * shape.width, shape.length) > MAX_BINS:
        return f"it holds at most {MAX_BINS} bins of a RoI"
    return cuda_module.why_not(call.lead.device)


def forward(call: RoiCall, outputs: Sequence[Tensor], stream: gpu.Stream) -> None:
    call = cuda_roi.prepare(call)
    plan = cuda_roi.make_plan(call, stream)
    shape, tile = _shape(call), launch.config("roi_sr_forward", call.lead.dtype)
    bins = shape.height * shape.width
    rois = min(tile.rows // bins, MAX_BINS // shape.length)
    outs = fit(tile.columns, shape.outs)
    launch.launch(
        kernels.roi_sr_forward,
        (ceil_div(len(call.rois), rois), ceil_div(shape.outs, outs)),
        tile,
        call.lead,
        _dense(call.gate),
        _weight_by_tap(call),
        _dense(call.bias),
        outputs[0],
        *plan,
        plan.cells.shape[1],
        len(call.rois),
        S=shape,
        PRECISION=launch.precision(call),
        ROIS=rois,
        BINS=fit(tile.rows, rois * bins),
        LENGTH=fit(MAX_BINS, rois * shape.length),
        OUTS=outs,
        DEPTH=fit(tile.depth, shape.channels),
    )


def backward(
    call: RoiCall, grad_outputs: Sequence[Tensor], grads: RoiCall, stream: gpu.Stream
) -> None:
    chunk_backward = functools.partial(_chunk_backward, _weight_by_tap(call), _dense(call.gate))
    cuda_roi.backward(call, grad_outputs, grads, stream, chunk_backward)


def _chunk_backward(
    weight: Tensor,
    gate: Tensor | None,
    state: cuda_roi.Backward,
    first: int,
    grad: Tensor,
    pooled: Tensor | None,
) -> None:
    call = state.call
    shape, tile = _shape(call), launch.config("roi_sr_backward", call.lead.dtype)
    bins, channels = fit(tile.rows, shape.height * shape.width), fit(tile.columns, shape.channels)
    launch.launch(
        kernels.roi_sr_backward,
        (state.chunk_rois(first) * ceil_div(shape.channels, channels),),
        tile.sampling(bins * channels, call.lead.dtype),
        None if pooled is None and state.gate_rows is None else call.lead,
        gate,
        weight,
        grad,
        *state.target,
        state.gate_rows,
        pooled,
        *state.plan,
        state.plan.cells.shape[1],
        first,
        S=shape,
        PRECISION=launch.precision(call),
        BINS=bins,
        CHANNELS=channels,
        DEPTH=fit(tile.depth, shape.outs),
    )


def _shape(call: RoiCall) -> Shape:
    assert call.weight is not None
    (outs, channels, taps), (height, width) = call.weight.shape, call.output_size
    length = (height * width + 2 * call.padding - taps) // call.stride + 1
    alignment = math.gcd(channels, 16 // call.lead.element_size())
    return Shape(channels, outs, height, width, length, taps, call.stride, call.padding, alignment)


def _weight_by_tap(call: RoiCall) -> Tensor:
    assert call.weight is not None
    by_tap = call.weight.permute(2, 0, 1)
    return call.lead.new_empty(by_tap.shape).copy_(by_tap)


def _dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else gpu.aligned(tensor.contiguous())
