"""RoIAlign on one map or a pyramid, with EGCA's gate and SR's convolution."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastheads.core.precision import compute_dtype, follow_autocast
from fastheads.core.rois import levels_by_size, rois_of, scales_of
from fastheads.core.sizes import IntPair, pair
from fastheads.families.roi import RoiCall
from fastheads.reference.precision import nan_where, without_autocast

ROIS_AT_ONCE = 32  # bounds the [R, C, h, W] intermediate


def roi_align(
    input: Tensor,
    boxes: Tensor | Sequence[Tensor],
    output_size: IntPair,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> Tensor:
    """The mean of a grid of bilinear samples in each bin of each box."""
    size = pair(output_size, "output_size")
    return _pool_and_reduce(
        RoiCall([input], rois_of(boxes), [spatial_scale], size, sampling_ratio, aligned)
    )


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
    """`roi_align` of each RoI on its level, times its image's row of `gate`."""
    size = pair(output_size, "output_size")
    return _pool_and_reduce(
        RoiCall(
            list(features), rois, scales_of(strides), size, sampling_ratio, aligned, levels, gate
        )
    )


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
    """`conv1d(pyramid_roi_align(...).flatten(2), weight, bias, stride, padding)`."""
    size = pair(output_size, "output_size")
    pooling = RoiCall(
        list(features), rois, scales_of(strides), size, sampling_ratio, aligned, levels, gate
    )
    return _pool_and_reduce(
        pooling._replace(weight=weight, bias=bias, stride=stride, padding=padding)
    )


def evaluate(call: RoiCall) -> list[Tensor]:
    return [_pool_and_reduce(call)]


def _pool_and_reduce(call: RoiCall) -> Tensor:
    features = [follow_autocast(maps) for maps in call.features]
    dtype = compute_dtype(features[0].dtype)
    rois = call.rois.detach().to(torch.promote_types(call.rois.dtype, dtype))
    levels = levels_by_size(rois, len(features)) if call.levels is None else call.levels
    valid = _valid_rois(rois, levels, len(features[0]), len(features))
    images = torch.where(valid, rois[:, 0], -1).long()

    with without_autocast(rois):
        # Touching every operand gives an unused one a zero gradient rather than none.
        operands = features if call.gate is None else [*features, call.gate]
        zero = torch.stack([operand[:0].sum(dtype=dtype) for operand in operands]).sum()
        pooled = zero.repeat(len(rois), features[0].shape[1], *call.output_size)
        for level, (maps, scale) in enumerate(zip(features, call.scales, strict=True)):
            for image, image_map in enumerate(maps.to(dtype)):
                chosen = ((images == image) & (levels == level)).nonzero()[:, 0]
                if len(chosen) == 0:
                    continue
                parts = rois[chosen, 1:].split(ROIS_AT_ONCE)
                values = torch.cat([_pool(image_map, boxes, scale, call) for boxes in parts])
                if call.gate is not None:
                    values = values * call.gate[image, :, None, None].to(dtype)
                pooled[chosen] = values
        if call.weight is not None:
            bias = None if call.bias is None else call.bias.to(dtype)
            pooled = torch.conv1d(
                pooled.flatten(2), call.weight.to(dtype), bias, call.stride, call.padding
            )
    invalid = ~valid.reshape(-1, *[1] * (pooled.dim() - 1))
    return nan_where(invalid, pooled).to(features[0].dtype)


def _valid_rois(rois: Tensor, levels: Tensor, batch: int, level_count: int) -> Tensor:
    finite = rois.isfinite().all(1)
    bad_image = finite & ((rois[:, 0] < 0) | (rois[:, 0] >= batch))
    bad_level = finite & ((levels < 0) | (levels >= level_count))
    if rois.is_cpu and bad_image.any():
        index = bad_image.nonzero()[0, 0]
        raise RuntimeError(f"rois[{index}] has an image index outside the batch of {batch}")
    if rois.is_cpu and bad_level.any():
        index = bad_level.nonzero()[0, 0]
        raise RuntimeError(f"levels[{index}] is outside the pyramid of {level_count} levels")
    return finite & ~bad_image & ~bad_level


def _pool(image_map: Tensor, boxes: Tensor, scale: float, call: RoiCall) -> Tensor:
    """Bilinear weights factor into rows and columns, so pooling is two matrix products."""
    corners = boxes * scale - (0.5 if call.aligned else 0.0)
    rows, columns = (
        _axis_weights(corners[:, 1 - axis], corners[:, 3 - axis], axis, image_map, call)
        for axis in (0, 1)
    )
    return torch.einsum("rcix,rjx->rcij", torch.einsum("riy,cyx->rcix", rows, image_map), columns)


def _axis_weights(low: Tensor, high: Tensor, axis: int, image_map: Tensor, call: RoiCall) -> Tensor:
    """`[R, bins, size]`: how much each cell along one axis counts towards each bin."""
    bins, size = call.output_size[axis], image_map.shape[1 + axis]
    side = high - low if call.aligned else (high - low).clamp(min=1)
    bin_size = (side / bins)[:, None, None]
    starts = low[:, None, None] + torch.arange(bins, device=low.device)[:, None] * bin_size
    if call.sampling_ratio > 0:
        grid = torch.full_like(bin_size, call.sampling_ratio)
        samples = torch.arange(call.sampling_ratio, device=low.device)
    else:
        # Samples are over half a cell apart, so however large the box, few can land on the map.
        grid = bin_size.ceil().clamp(min=0)
        first = ((-1 - starts) * grid / bin_size - 1).floor().clamp(min=0)
        samples = first + torch.arange(int(grid.max().clamp(max=2 * size + 6)), device=low.device)
    positions = starts + (samples + 0.5) * bin_size / grid
    counted = (samples < grid) & (positions >= -1) & (positions <= size)
    positions = torch.where(counted, positions, 0).clamp(0, size - 1)
    share = torch.where(counted, 1 / grid, 0)
    below = positions.long()
    weights = positions.new_zeros(len(low), bins, size + 1)
    weights.scatter_add_(2, below, share * (below + 1 - positions))
    weights.scatter_add_(2, below + 1, share * (positions - below))
    return weights[..., :size].to(image_map.dtype)
