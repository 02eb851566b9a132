"""Deformable convolution and TaConv."""

import torch
from torch import Tensor

from fastheads.core.layout import memory_format_of
from fastheads.core.precision import compute_dtype, follow_autocast
from fastheads.core.sizes import IntPair, pair
from fastheads.families.deform import DeformCall
from fastheads.reference.precision import nan_where, without_autocast

FAR = 2.0**30  # an offset beyond every map


def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: IntPair = 1,
    padding: IntPair = 0,
    dilation: IntPair = 1,
    mask: Tensor | None = None,
) -> Tensor:
    """`out[p] = bias + sum over taps k of mask[k, p] * W_k . input[p + tap_k + offset[k, p]]`."""
    geometry = pair(stride, "stride"), pair(padding, "padding"), pair(dilation, "dilation")
    return evaluate(DeformCall(follow_autocast(input), [offset], [mask], weight, bias, *geometry))[
        0
    ]


def evaluate(call: DeformCall) -> list[Tensor]:
    return [
        _convolve(call, offset, mask) for offset, mask in zip(call.offsets, call.masks, strict=True)
    ]


def _convolve(call: DeformCall, offset: Tensor, mask: Tensor | None) -> Tensor:
    input, weight, bias = call.input, call.weight, call.bias
    dtype = compute_dtype(input.dtype)
    channels = input.shape[1]
    out_channels, group_channels, *kernel = weight.shape
    groups = channels // group_channels

    # [N, offset group, tap row, tap column, (dy, dx), output row, output column]
    offset = offset.to(dtype).unflatten(
        1, (offset.shape[1] // (2 * kernel[0] * kernel[1]), *kernel, 2)
    )
    offset_groups, out_size = offset.shape[1], offset.shape[-2:]
    rows, columns = (
        torch.arange(taps, device=input.device)[:, None] * spread
        + (torch.arange(outputs, device=input.device) * step - pad)
        for taps, outputs, step, pad, spread in zip(
            kernel, out_size, call.stride, call.padding, call.dilation, strict=True
        )
    )
    rows, columns = rows[:, None, :, None], columns[None, :, None, :]
    dy, dx = offset.nan_to_num(FAR).clamp(-FAR, FAR).unbind(4)
    if call.flat_at_minus_one:
        dy = torch.where(rows + dy == -1, dy.detach(), dy)
        dx = torch.where(columns + dx == -1, dx.detach(), dx)
    maps = input.to(dtype).unflatten(1, (offset_groups, channels // offset_groups))
    samples = _bilinear(maps, rows, columns, dy, dx)
    if mask is not None:
        samples = samples * mask.to(dtype).unflatten(1, (offset_groups, 1, *kernel))

    with without_autocast(input):
        output = torch.einsum(
            "ngcijhw,gocij->ngohw",
            samples.flatten(1, 2).unflatten(1, (groups, group_channels)),
            weight.to(dtype).unflatten(0, (groups, out_channels // groups)),
        )
    lost = offset.isnan().flatten(2, 4).any(2).repeat_interleave(channels // offset_groups, dim=1)
    output = nan_where(lost.unflatten(1, (groups, group_channels)).any(2, keepdim=True), output)
    output = output.flatten(1, 2)
    if bias is not None:
        output = output + bias.to(dtype)[:, None, None]
    return output.to(input.dtype).contiguous(memory_format=memory_format_of(input))


def taconv2d(
    input: Tensor,
    offset_cls: Tensor,
    mask_cls: Tensor | None,
    offset_reg: Tensor,
    mask_reg: Tensor | None,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: IntPair = 1,
    padding: IntPair = 1,
    dilation: IntPair = 1,
) -> tuple[Tensor, Tensor]:
    """Two deformable convolutions of one input with one weight."""
    return (
        deform_conv2d(input, offset_cls, weight, bias, stride, padding, dilation, mask_cls),
        deform_conv2d(input, offset_reg, weight, bias, stride, padding, dilation, mask_reg),
    )


def _bilinear(maps: Tensor, rows: Tensor, columns: Tensor, dy: Tensor, dx: Tensor) -> Tensor:
    """`[N, G, C, H, W]` maps at `(rows + dy, columns + dx)`, as `[N, G, C, *dy.shape[2:]]`."""
    channels, height, width = maps.shape[2:]
    top, left = dy.floor().detach(), dx.floor().detach()
    down, right = dy - top, dx - left
    corners = []
    for row, row_weight in ((top.long(), 1 - down), (top.long() + 1, down)):
        for column, column_weight in ((left.long(), 1 - right), (left.long() + 1, right)):
            y, x = rows + row, columns + column
            on_map = (y >= 0) & (y < height) & (x >= 0) & (x < width)
            cells = torch.where(on_map, y * width + x, 0).flatten(2)[:, :, None]
            values = maps.flatten(3).gather(3, cells.expand(-1, -1, channels, -1))
            values = torch.where(on_map[:, :, None], values.unflatten(3, dy.shape[2:]), 0)
            corners.append(values * (row_weight * column_weight)[:, :, None])
    return corners[0] + corners[1] + corners[2] + corners[3]
