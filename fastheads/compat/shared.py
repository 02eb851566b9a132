"""What mmcv and detectron2 have in common. Their ops ignore autocast and give contiguous outputs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastheads.arguments import HALF_DTYPES, IntPair, pair
from fastheads.backends import choice


def deform_conv(
    input: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    stride: IntPair,
    padding: IntPair,
    dilation: IntPair,
    groups: int,
    deform_groups: int,
) -> Tensor:
    """Computes in the dtype of `offset`, which is how autocast reaches these libraries' ops."""
    if input.dim() != 4:
        raise ValueError(f"input must have 4 dimensions, got {input.dim()}")
    if input.shape[1] != groups * weight.shape[1]:
        raise RuntimeError(
            f"input has {input.shape[1]} channels, but weight and groups={groups} "
            f"need {groups * weight.shape[1]}"
        )
    geometry = pair(stride, "stride"), pair(padding, "padding"), pair(dilation, "dilation")
    samples = deform_groups * weight.shape[2] * weight.shape[3]
    if mask is not None:
        size = [
            (side + 2 * pad - spread * (taps - 1) - 1) // step + 1
            for side, taps, step, pad, spread in zip(
                input.shape[2:], weight.shape[2:], *geometry, strict=True
            )
        ]
        offset = _read_flat("offset", offset, [2 * samples, *size])
        mask = _read_flat("mask", mask, [samples, *size]).to(offset.dtype)
    elif offset.shape[1] != 2 * samples:
        raise RuntimeError(f"offset must have {2 * samples} channels, got {offset.shape[1]}")
    if offset.requires_grad:
        offset = _flat_at_minus_one(offset, weight.shape[2:], *geometry)
    if offset.dtype not in HALF_DTYPES or weight.dtype != torch.float32:
        weight = weight.to(offset.dtype)
    operands = (
        input.to(offset.dtype),
        offset,
        mask,
        weight,
        None if bias is None else bias.to(weight.dtype),
    )
    return torch.ops.fastheads.deform_conv2d(*operands, *geometry, choice.name).contiguous()


def _read_flat(name: str, maps: Tensor, shape: list[int]) -> Tensor:
    """The modulated op takes each image's first values, whatever their shape. DyHead relies on it."""
    if list(maps.shape[1:]) == shape:
        return maps
    count = shape[0] * shape[1] * shape[2]
    if maps.flatten(1).shape[1] < count:
        raise RuntimeError(
            f"{name} must have at least the size {shape}, got {list(maps.shape[1:])}"
        )
    return maps.flatten(1)[:, :count].unflatten(1, shape)


def _flat_at_minus_one(
    offset: Tensor,
    kernel: Sequence[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
) -> Tensor:
    """Stops the gradient of samples at exactly -1, where zero-initialised offsets put a border."""
    rows, columns = (
        torch.arange(kernel[axis], device=offset.device)[:, None] * dilation[axis]
        + (
            torch.arange(offset.shape[2 + axis], device=offset.device) * stride[axis]
            - padding[axis]
        )
        for axis in (0, 1)
    )
    taps = torch.stack(
        torch.broadcast_tensors(rows[:, None, :, None], columns[None, :, None, :]), 2
    )
    by_group = offset.detach().unflatten(1, (-1, 2 * kernel[0] * kernel[1]))
    at_edge = (by_group + taps.flatten(0, 2).float() == -1).flatten(1, 2)
    return torch.where(at_edge, offset.detach(), offset)


def roi_align(layer: Any, input: Tensor, rois: Tensor) -> Tensor:
    """Runs a RoIAlign module's settings."""
    settings = pair(layer.output_size, "output_size"), layer.sampling_ratio, layer.aligned
    return torch.ops.fastheads.roi_align(input, rois, layer.spatial_scale, *settings, choice.name)


def pool_pyramid(layers: Any, features: Sequence[Tensor], rois: Tensor, levels: Tensor) -> Tensor:
    """Runs a list of RoIAlign modules, which differ only in scale, as one op."""
    first = layers[0]
    return torch.ops.fastheads.pyramid_roi_align(
        [maps.to(features[0].dtype) for maps in features],
        rois,
        [layer.spatial_scale for layer in layers][: len(features)],
        pair(first.output_size, "output_size"),
        first.sampling_ratio,
        first.aligned,
        levels.clamp(0, len(features) - 1),  # an inverted box's level is NaN before it is an int
        None,
        choice.name,
    )
