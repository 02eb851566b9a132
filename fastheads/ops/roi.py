"""RoIAlign on one map or a pyramid, with EGCA's gate and SR's convolution."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastheads.backends import choice
from fastheads.core.precision import follow_autocast
from fastheads.core.rois import rois_of, scales_of
from fastheads.core.sizes import IntPair, convolved_size, pair
from fastheads.families.roi import FAMILY, RoiCall
from fastheads.ops import checks
from fastheads.ops.checks import check_pair, check_range, check_tensor
from fastheads.ops.library import define

MAX_LEVELS = 8
MAX_OUTPUT_SIZE = 4096
MAX_SAMPLING_RATIO = 1024


def roi_align(
    input: Tensor,
    boxes: Tensor | Sequence[Tensor],
    output_size: IntPair,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> Tensor:
    """RoIAlign, with torchvision's arguments.

    Args:
        input: `[B, C, H, W]`.
        boxes: `[R, 5]` rows of image index, x1, y1, x2, y2, or an `[L, 4]` tensor for each image.
        spatial_scale: cells of `input` per unit of `boxes`.
        sampling_ratio: samples along each side of a bin; if not positive, `ceil(side / bins)`.
        aligned: put cell i at coordinate i + 0.5, so that the box from 2 to 3 is centred on cell 2.
            Otherwise cell i is at i, and sides shorter than one cell are enlarged to one.

    Returns:
        `[R, C, h, w]`, contiguous.
    """
    pooling = pair(output_size, "output_size"), sampling_ratio, aligned
    return _roi_align(follow_autocast(input), rois_of(boxes), spatial_scale, *pooling, choice.name)


def pyramid_roi_align(
    features: Sequence[Tensor],
    rois: Tensor,
    strides: Sequence[float],
    output_size: IntPair = 7,
    sampling_ratio: int = 0,
    aligned: bool = True,
    *,
    levels: Tensor | None = None,
    gate: Tensor | None = None,
) -> Tensor:
    """`roi_align` over all levels of a pyramid in one call.

    Args:
        features: `[B, C, H, W]` maps, finest first.
        rois: `[R, 5]` rows of image index, x1, y1, x2, y2.
        strides: each map's stride in the units of `rois`.
        levels: `[R]`, each RoI's index into `features`. By default it is mmdetection's
            `floor(log2(sqrt(area) / 56 + 1e-6))`, clamped to the pyramid.
        gate: `[B, C]`. Each RoI is multiplied by its image's row.

    Returns:
        `[R, C, h, w]`, contiguous.
    """
    pooling = pair(output_size, "output_size"), sampling_ratio, aligned, levels, gate
    return _pyramid_roi_align(_maps(features), rois, scales_of(strides), *pooling, choice.name)


def roi_align_sr(
    features: Sequence[Tensor],
    rois: Tensor,
    strides: Sequence[float],
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    stride: int = 2,
    padding: int = 2,
    output_size: IntPair = 7,
    sampling_ratio: int = 0,
    aligned: bool = True,
    levels: Tensor | None = None,
    gate: Tensor | None = None,
) -> Tensor:
    """`conv1d(pyramid_roi_align(...).flatten(2), weight, bias, stride, padding)`, fused.

    `weight` is `[C_out, C, k]`. Returns `[R, C_out, L]`, contiguous.
    """
    pooling = pair(output_size, "output_size"), sampling_ratio, aligned, levels, gate
    reduction = weight, bias, stride, padding
    return _roi_align_sr(
        _maps(features), rois, scales_of(strides), *pooling, *reduction, choice.name
    )


def _maps(features: Sequence[Tensor]) -> list[Tensor]:
    if not isinstance(features, (list, tuple)):
        raise RuntimeError(f"features must be a list of tensors, got {type(features).__name__}")
    return [follow_autocast(maps) for maps in features]


def _check_maps(name: str, maps: Tensor, scale: float, *expected: Any) -> None:
    check_tensor(name, maps, *expected)
    _, _, height, width = maps.shape
    check_pair("the height and width of " + name, (height, width), 1)
    if not 0 < scale < math.inf:
        raise RuntimeError(f"the spatial_scale of {name} must be positive and finite")


def _check_pooling(call: RoiCall, name: str, device: torch.device) -> None:
    check_tensor(name, call.rois, ("R", 5), checks.FLOATS, device)
    check_pair("output_size", call.output_size, 1, MAX_OUTPUT_SIZE)
    check_range("sampling_ratio", call.sampling_ratio, -MAX_SAMPLING_RATIO, MAX_SAMPLING_RATIO)


def _allocate_for_one_map(call: RoiCall) -> list[Tensor]:
    input = call.features[0]
    _check_maps("input", input, call.scales[0], "BCHW", checks.FLOATS)
    _check_pooling(call, "boxes", input.device)
    return [input.new_empty(call.rois.shape[0], input.shape[1], *call.output_size)]


def _allocate(call: RoiCall) -> list[Tensor]:
    check_range("the number of features", len(call.features), 1, MAX_LEVELS)
    if len(call.scales) != len(call.features):
        raise RuntimeError(
            f"strides has {len(call.scales)} entries, but features has {len(call.features)}"
        )
    first = call.primary
    _check_maps("features[0]", first, call.scales[0], "BCHW", checks.FLOATS)
    (batch, channels, _, _), device = first.shape, first.device
    for level in range(1, len(call.features)):
        like_first = (batch, channels, "H", "W"), (first.dtype,), device
        _check_maps(f"features[{level}]", call.features[level], call.scales[level], *like_first)
    _check_pooling(call, "rois", device)
    count = call.rois.shape[0]
    check_tensor("levels", call.levels, (count,), checks.INTEGERS, device)
    check_tensor("gate", call.gate, (batch, channels), checks.modulation_dtypes(first), device)
    if call.weight is None:
        return [first.new_empty(count, channels, *call.output_size)]

    dtypes = checks.parameter_dtypes(first)
    check_tensor("weight", call.weight, ("C_out", channels, "k"), dtypes, device)
    out_channels, _, kernel = call.weight.shape
    check_tensor("bias", call.bias, (out_channels,), dtypes, device)
    check_range("the number of channels in features", channels, 1)
    check_range("stride", call.stride, 1)
    check_range("padding", call.padding, 0, MAX_OUTPUT_SIZE)
    bins = call.output_size[0] * call.output_size[1]
    check_range("the kernel size of weight", kernel, 1, bins + 2 * call.padding)
    length = convolved_size(bins, kernel, call.stride, call.padding)
    return [first.new_empty(count, out_channels, length)]


_POOLING = "int[] output_size, int sampling_ratio, bool aligned"
_PYRAMID = (
    f"Tensor[] features, Tensor rois, float[] scales, {_POOLING}, Tensor? levels, Tensor? gate"
)
_roi_align = define(
    "roi_align",
    FAMILY,
    f"Tensor input, Tensor boxes, float spatial_scale, {_POOLING}",
    lambda input, boxes, scale, *pooling: RoiCall([input], boxes, [scale], *pooling),
    _allocate_for_one_map,
)
_pyramid_roi_align = define("pyramid_roi_align", FAMILY, _PYRAMID, RoiCall, _allocate)
_roi_align_sr = define(
    "roi_align_sr",
    FAMILY,
    f"{_PYRAMID}, Tensor weight, Tensor? bias, int stride, int padding",
    RoiCall,
    _allocate,
)
