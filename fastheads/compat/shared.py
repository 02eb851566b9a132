"""What mmcv and detectron2 have in common. Their ops ignore autocast and give contiguous outputs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastheads.core.precision import HALF_DTYPES
from fastheads.core.sizes import IntPair, convolved_size, pair
from fastheads.ops import direct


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
        size = list(map(convolved_size, input.shape[2:], weight.shape[2:], *geometry))
        offset = _read_flat("offset", offset, [2 * samples, *size])
        mask = _read_flat("mask", mask, [samples, *size]).to(offset.dtype)
    elif offset.shape[1] != 2 * samples:
        raise RuntimeError(f"offset must have {2 * samples} channels, got {offset.shape[1]}")
    if offset.dtype not in HALF_DTYPES or weight.dtype != torch.float32:
        weight = weight.to(offset.dtype)
    operands = (
        input.to(offset.dtype),
        offset,
        mask,
        weight,
        None if bias is None else bias.to(weight.dtype),
    )
    return direct.deform_conv2d(*operands, *geometry, flat_at_minus_one=True).contiguous()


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


def roi_align(layer: Any, input: Tensor, rois: Tensor) -> Tensor:
    """Runs a RoIAlign module's settings."""
    settings = pair(layer.output_size, "output_size"), layer.sampling_ratio, layer.aligned
    return direct.roi_align(input, rois, layer.spatial_scale, *settings)


def pool_pyramid(layers: Any, features: Sequence[Tensor], rois: Tensor, levels: Tensor) -> Tensor:
    """Runs a list of RoIAlign modules, which differ only in scale, as one op."""
    first = layers[0]
    scales = [layer.spatial_scale for layer in layers][: len(features)]
    settings = pair(first.output_size, "output_size"), first.sampling_ratio, first.aligned
    return direct.pyramid_roi_align(list(features), rois, scales, *settings, levels)
