"""RoIAlign in CUDA, with SR's convolution left to cuDNN a chunk of RoIs at a time."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastheads.arguments import compute_dtype
from fastheads.backends import gpu, sums
from fastheads.backends.cuda.module import kernels
from fastheads.backends.sums import Sums
from fastheads.calls import RoiCall

CHUNK_ROIS = 512
HEADER_SIZE = 6


class Plan(NamedTuple):
    """Each RoI's place in the pyramid and its separable weights: RoiPlan in csrc/cuda/kernels.h."""

    headers: Tensor
    starts: Tensor
    cells: Tensor
    weights: Tensor


class Backward(NamedTuple):
    """What every chunk of a backward pass works on."""

    call: RoiCall
    plan: Plan
    target: Sums
    gate_rows: Tensor | None
    stream: gpu.Stream

    @property
    def needs_pooled_grads(self) -> bool:
        return self.target.values is not None or self.gate_rows is not None

    def chunk_rois(self, first: int) -> int:
        return min(len(self.call.rois) - first, CHUNK_ROIS)


# Takes the first RoI of a chunk, its output gradient, and where to put its pooled values, if wanted.
ChunkBackward = Callable[[Backward, int, Tensor, Tensor | None], None]


def prepare(call: RoiCall, reads_maps: bool = True) -> RoiCall:
    dtype = call.lead.dtype
    return call._replace(
        features=[gpu.channels_last(maps) if reads_maps else maps for maps in call.features],
        rois=call.rois.to(torch.promote_types(call.rois.dtype, compute_dtype(dtype))),
        levels=None if call.levels is None else call.levels.long(),
        weight=None if call.weight is None else call.weight.to(dtype),
    )


def make_plan(call: RoiCall, stream: gpu.Stream, targets: Any = ()) -> Plan:
    count, bins = len(call.rois), sum(call.output_size)
    capacity = sum(max(maps.shape[dim] for maps in call.features) for dim in (2, 3)) + 2 * bins
    empty = call.lead.new_empty
    plan = Plan(
        empty(count, HEADER_SIZE, dtype=torch.int64),
        empty(count, bins + 2, dtype=torch.int32),
        empty(count, capacity, dtype=torch.int32),
        empty(count, capacity, dtype=compute_dtype(call.lead.dtype)),
    )
    kernels().roi_plan(call, call._replace(features=targets), plan, stream)
    return plan


def forward(call: RoiCall, outputs: Sequence[Tensor], stream: gpu.Stream) -> None:
    call = prepare(call)
    plan = make_plan(call, stream)
    if call.weight is None:
        kernels().roi_pool(call, plan, 0, outputs[0].flatten(2), stream)
        return
    weight = _conv2d_weight(call)
    bias = None if call.bias is None else call.bias.to(weight.dtype)
    for first, output in _chunks(outputs[0]):
        pooled = _pooled_scratch(call, len(output))
        kernels().roi_pool(call, plan, first, pooled[: len(output), :, 0], stream)
        reduced = torch.conv2d(pooled, weight, bias, (1, call.stride), (0, call.padding))
        output.copy_(reduced[: len(output), :, 0])


def backward(
    call: RoiCall,
    grad_outputs: Sequence[Tensor],
    grads: RoiCall,
    stream: gpu.Stream,
    chunk_backward: ChunkBackward | None = None,
) -> None:
    (grad_output,) = grad_outputs
    call = prepare(call, reads_maps=grads.gate is not None or grads.weight is not None)
    dtype = compute_dtype(call.lead.dtype)
    scale = sums.fixed_point_scale(lambda: _bound(call, grad_output), dtype)
    buffers = [None if grad is None else sums.start(grad, scale) for grad in grads.features]
    state = Backward(
        call,
        make_plan(call, stream, buffers),
        Sums(next((buffer for buffer in buffers if buffer is not None), None), scale),
        None
        if grads.gate is None
        else grad_output.new_empty(len(call.rois), call.lead.shape[1], dtype=dtype),
        stream,
    )
    if call.weight is None:
        _scatter(state, 0, grad_output.flatten(2), None)
    else:
        _sr_backward(state, grad_output, grads, chunk_backward or _chunk_backward)
    if grads.gate is not None and len(grads.gate) > 0:
        kernels().roi_sum_gate_rows(state.plan, state.gate_rows, grads.gate, stream)
    for grad, buffer in zip(grads.features, buffers, strict=True):
        if buffer is not None:
            sums.finish(grad, buffer, scale)


def _bound(call: RoiCall, grad_output: Tensor) -> Tensor:
    """At worst, every bin of every RoI lands on one cell."""
    bins = len(call.rois) * call.output_size[0] * call.output_size[1]
    bound = sums.largest_finite(grad_output) * bins
    if call.gate is not None and len(call.gate) > 0:
        bound = bound * sums.largest_finite(call.gate)
    if call.weight is not None:
        bound = bound * sums.largest_finite(call.weight) * call.weight[:, 0].numel()
    return bound


def _scatter(
    state: Backward, first: int, pooled_grads: Tensor | None, pooled: Tensor | None
) -> None:
    results = state.target, state.gate_rows, pooled
    kernels().roi_backward(state.call, state.plan, first, pooled_grads, *results, state.stream)


def _chunks(rows: Tensor) -> Iterator[tuple[int, Tensor]]:
    return ((first, rows[first : first + CHUNK_ROIS]) for first in range(0, len(rows), CHUNK_ROIS))


def _conv2d_weight(call: RoiCall) -> Tensor:
    assert call.weight is not None
    return gpu.channels_last(call.weight[:, :, None])


def _padded_batch(like: Tensor, count: int, channels: int, length: int) -> Tensor:
    """Channels-last `[n, channels, 1, length]`, with zeros past `count`.

    cuDNN plans, and may autotune, for each batch size that it meets, so n is one of a few.
    """
    size = max(64, 1 << (count - 1).bit_length())
    batch = like.new_empty(size, 1, length, channels).permute(0, 3, 1, 2)
    batch[count:] = 0
    return batch


def _pooled_scratch(call: RoiCall, count: int) -> Tensor:
    bins = call.output_size[0] * call.output_size[1]
    return _padded_batch(call.lead, count, call.lead.shape[1], bins)


def _conv_backward(call: RoiCall, grad: Tensor, pooled: Tensor, which: int) -> Tensor:
    """The gradient of SR's input (0) or weight (1)."""
    geometry = [1, call.stride], [0, call.padding], [1, 1], False, [0, 0], 1
    wanted = [which == 0, which == 1, False]
    operands = grad, pooled, _conv2d_weight(call), None
    return torch.ops.aten.convolution_backward(*operands, *geometry, wanted)[which]


def _sr_backward(
    state: Backward, grad_output: Tensor, grads: RoiCall, chunk_backward: ChunkBackward
) -> None:
    call, dtype = state.call, compute_dtype(grad_output.dtype)
    if grads.bias is not None:
        grads.bias.copy_(grad_output.sum((0, 2), dtype=dtype))
    if grads.weight is not None:
        grad_weight = torch.zeros_like(grads.weight, dtype=dtype)
    elif not state.needs_pooled_grads:
        return
    for first, rows in _chunks(grad_output):
        grad = _padded_batch(rows, *rows.shape)
        grad[: len(rows), :, 0] = rows
        pooled = None if grads.weight is None else _pooled_scratch(call, len(rows))
        step = chunk_backward if state.needs_pooled_grads else _chunk_backward
        step(state, first, grad, None if pooled is None else pooled[: len(rows), :, 0])
        if pooled is not None:
            grad_weight += _conv_backward(call, grad, pooled, 1)[:, :, 0]
    if grads.weight is not None:
        grads.weight.copy_(grad_weight)


def _chunk_backward(state: Backward, first: int, grad: Tensor, pooled: Tensor | None) -> None:
    pooled_grads = None
    if state.needs_pooled_grads:
        count = state.chunk_rois(first)
        shape_only = _pooled_scratch(state.call, len(grad))
        pooled_grads = _conv_backward(state.call, grad, shape_only, 0)[:count, :, 0]
    _scatter(state, first, pooled_grads, pooled)
