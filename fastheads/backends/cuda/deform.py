"""Deformable convolution as sampling kernels around cuBLAS products.

Sampling first builds columns for a chunk of positions and multiplies them by the weight. TaConv in
full precision, where the products dominate, projects first instead: it multiplies the map by each
tap's weight once, and both tasks sample the result.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from fastheads.arguments import HALF_DTYPES, compute_dtype
from fastheads.backends import gpu, sums
from fastheads.backends.cuda.module import kernels
from fastheads.backends.deform_gradients import fill_bias_grad, scatter_scale
from fastheads.backends.sums import Sums
from fastheads.calls import DeformCall

COLUMN_BYTES = 64 << 20  # large enough to hide each chunk's launches
PROJECTION_BYTES = 256 << 20


def forward(call: DeformCall, outputs: Sequence[Tensor], stream: gpu.Stream) -> None:
    with gpu.writing_pixel_rows(outputs) as rows:
        (_project_first if _projecting_pays(call) else _sample_first)(call, rows, stream)


def backward(
    call: DeformCall, grad_outputs: Sequence[Tensor], grads: DeformCall, stream: gpu.Stream
) -> None:
    fill_bias_grad(grad_outputs, grads.bias)
    method = _project_first_backward if _projecting_pays(call) else _sample_first_backward
    method(call, grad_outputs, grads, stream)


def _needs_coordinates(grads: DeformCall, task: int) -> bool:
    return grads.offsets[task] is not None or grads.masks[task] is not None


def _same_for_each_tap(rows: Tensor, call: DeformCall) -> Tensor:
    return rows.unsqueeze(-2).expand(*rows.shape[:-1], call.taps, -1)


def _grouped_weight(call: DeformCall) -> Tensor:
    """`[group, output channel, (tap, channel)]`."""
    weight = call.weight.to(call.input.dtype).permute(0, 2, 3, 1)
    return weight.reshape(call.groups, len(weight) // call.groups, -1)


def _by_group(rows: Tensor, groups: int) -> Tensor:
    return rows.view(len(rows), groups, -1).transpose(0, 1)


def _column_chunks(call: DeformCall, rows: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Each chunk's first position, its rows by group, and scratch for its columns."""
    channels, group_channels = call.input.shape[1], call.weight.shape[1]
    groups = channels // group_channels
    chunk = min(len(rows), max(1, COLUMN_BYTES // (channels * call.taps * rows.element_size())))
    scratch = rows.new_empty(chunk, groups, call.taps, group_channels)
    for first in range(0, len(rows), chunk):
        part = rows[first : first + chunk]
        yield first, _by_group(part, groups), scratch[: len(part)]


def _sample_first(call: DeformCall, outputs: Sequence[Tensor], stream: gpu.Stream) -> None:
    cells = _same_for_each_tap(gpu.pixel_rows(call.input), call)
    weight = _grouped_weight(call).mT
    groups = len(weight)
    bias = None if call.bias is None else call.bias.to(weight.dtype).reshape(groups, 1, -1)
    for task, output in enumerate(outputs):
        for first, rows, columns in _column_chunks(call, output):
            kernels().deform_sample(call, task, first, cells, columns, False, stream)
            if bias is None:
                torch.bmm(_by_group(columns, groups), weight, out=rows)
            else:
                torch.baddbmm(bias, _by_group(columns, groups), weight, out=rows)


def _sample_first_backward(
    call: DeformCall, grad_outputs: Sequence[Tensor], grads: DeformCall, stream: gpu.Stream
) -> None:
    cells = _same_for_each_tap(gpu.pixel_rows(call.input), call)
    weight = _grouped_weight(call)
    groups = len(weight)
    if grads.input is not None:
        scale = scatter_scale(call, grad_outputs, weighted=True)
        buffer = sums.start(grads.input, scale)
        target = Sums(_same_for_each_tap(gpu.pixel_rows(buffer), call), scale)
    if grads.weight is not None:
        grad_weight = torch.zeros_like(weight, dtype=compute_dtype(weight.dtype))
    for task, grad_output in enumerate(grad_outputs):
        for first, rows, columns in _column_chunks(call, gpu.pixel_rows(grad_output)):
            if grads.input is not None or _needs_coordinates(grads, task):
                torch.bmm(rows, weight, out=_by_group(columns, groups))
            if grads.input is not None:
                kernels().deform_scatter(call, task, first, target, columns, stream)
            if _needs_coordinates(grads, task):
                coordinates = grads.offsets[task], grads.masks[task]
                kernels().deform_coordinate_grads(
                    call, task, first, cells, columns, *coordinates, stream
                )
            if grads.weight is not None:
                kernels().deform_sample(call, task, first, cells, columns, True, stream)
                grad_weight += torch.bmm(rows.mT, _by_group(columns, groups))
    if grads.input is not None:
        sums.finish(grads.input, buffer, scale)
    if grads.weight is not None:
        by_tap = grads.weight.permute(0, 2, 3, 1)
        by_tap.copy_(grad_weight.reshape(by_tap.shape))


def _projection_bytes(call: DeformCall) -> int:
    """For one image."""
    return call.input[0, 0].nbytes * call.taps * len(call.weight)


def _projecting_pays(call: DeformCall) -> bool:
    return (
        len(call.offsets) == 2
        and call.input.dtype not in HALF_DTYPES
        and not (call.input.dtype == torch.float32 and gpu.allows_tf32(call))
        and call.groups == call.offset_groups == 1
        and call.input.shape[1] >= 32
        and 2 * call.input[0, 0].numel() <= 3 * call.offsets[0][0, 0].numel()
        and _projection_bytes(call) <= PROJECTION_BYTES
    )


def _image_chunks(call: DeformCall) -> Iterator[slice]:
    images = PROJECTION_BYTES // _projection_bytes(call)
    return (slice(first, first + images) for first in range(0, len(call.input), images))


def _of_images(call: DeformCall, images: slice) -> DeformCall:
    def cut(tensor: Tensor | None) -> Tensor | None:
        return None if tensor is None else tensor[images]

    tensors = cut(call.input), [*map(cut, call.offsets)], [*map(cut, call.masks)]
    return DeformCall._make((*tensors, *call[3:]))


def _summed_rows(rows: Tensor, call: DeformCall, images: slice) -> Tensor:
    """The images' part of `[position, C_out]`, in the form that sums over taps."""
    part = rows.view(len(call.input), -1, rows.shape[1])[images].flatten(0, 1)
    return _same_for_each_tap(part[:, None], call)


def _weight_by_tap(call: DeformCall) -> Tensor:
    """`[(tap, output channel), channel]`."""
    return call.weight.permute(2, 3, 0, 1).reshape(-1, call.weight.shape[1])


def _project_first(call: DeformCall, outputs: Sequence[Tensor], stream: gpu.Stream) -> None:
    weight = _weight_by_tap(call)
    for images in _image_chunks(call):
        part = _of_images(call, images)
        projected = (gpu.pixel_rows(part.input) @ weight.T).unflatten(1, (call.taps, -1))
        for task, output in enumerate(outputs):
            rows = _summed_rows(output, call, images)
            kernels().deform_sample(part, task, 0, projected, rows, False, stream)
    if call.bias is not None:
        for output in outputs:
            output += call.bias


def _project_first_backward(
    call: DeformCall, grad_outputs: Sequence[Tensor], grads: DeformCall, stream: gpu.Stream
) -> None:
    weight = _weight_by_tap(call)
    grad_weight = torch.zeros_like(weight)
    grad_rows = [gpu.pixel_rows(grad) for grad in grad_outputs]
    scale = scatter_scale(call, grad_outputs, weighted=False)
    for images in _image_chunks(call):
        part, part_grads = _of_images(call, images), _of_images(grads, images)
        pixels = gpu.pixel_rows(part.input)
        rows = [_summed_rows(grad, call, images) for grad in grad_rows]
        projected = pixels.new_empty(len(pixels), call.taps, len(call.weight))
        tasks = [task for task in (0, 1) if _needs_coordinates(grads, task)]
        if tasks:
            torch.mm(pixels, weight.T, out=projected.flatten(1))
        for task in tasks:
            coordinates = part_grads.offsets[task], part_grads.masks[task]
            kernels().deform_coordinate_grads(
                part, task, 0, projected, rows[task], *coordinates, stream
            )
        if grads.input is None and grads.weight is None:
            continue
        buffer = sums.start(projected, scale)  # from here on it holds its own gradient
        for task in (0, 1):
            kernels().deform_scatter(part, task, 0, Sums(buffer, scale), rows[task], stream)
        sums.finish(projected, buffer, scale)
        if grads.input is not None:
            with gpu.writing_pixel_rows([part_grads.input]) as (grad_pixels,):
                torch.mm(projected.flatten(1), weight, out=grad_pixels)
        if grads.weight is not None:
            grad_weight.addmm_(projected.flatten(1).T, pixels)
    if grads.weight is not None:
        by_tap = grads.weight.permute(2, 3, 0, 1)
        by_tap.copy_(grad_weight.reshape(by_tap.shape))
