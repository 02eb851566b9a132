"""The ops for front ends. They ignore autocast, take scales for strides, and can be scripted."""

import torch
from torch import Tensor

from fastheads.backends import AUTOMATIC, choice
from fastheads.ops.library import CALLS, has_kernels


def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    flat_at_minus_one: bool = False,
) -> Tensor:
    """With `flat_at_minus_one`, a sample at exactly -1 has no offset gradient, as in mmcv."""
    args = input, offset, mask, weight, bias, stride, padding, dilation
    if not torch.jit.is_scripting():
        return CALLS["mmcv_deform_conv2d" if flat_at_minus_one else "deform_conv2d"](
            *args, choice.name
        )
    if flat_at_minus_one:
        return torch.ops.fastheads.mmcv_deform_conv2d(*args, "auto")
    return torch.ops.fastheads.deform_conv2d(*args, "auto")


def roi_align(
    input: Tensor,
    rois: Tensor,
    scale: float,
    output_size: list[int],
    sampling_ratio: int,
    aligned: bool,
) -> Tensor:
    args = input, rois, scale, output_size, sampling_ratio, aligned
    if not torch.jit.is_scripting():
        return CALLS["roi_align"](*args, choice.name)
    return torch.ops.fastheads.roi_align(*args, "auto")


def pyramid_roi_align(
    features: list[Tensor],
    rois: Tensor,
    scales: list[float],
    output_size: list[int],
    sampling_ratio: int,
    aligned: bool,
    levels: Tensor,
) -> Tensor:
    """Maps take the first one's dtype, and levels are clamped to the pyramid."""
    dtype = features[0].dtype
    features = [maps if maps.dtype == dtype else maps.to(dtype) for maps in features]
    args = (
        features,
        rois,
        scales,
        output_size,
        sampling_ratio,
        aligned,
        levels.clamp(0, len(features) - 1),
        None,
    )
    if not torch.jit.is_scripting():
        return CALLS["pyramid_roi_align"](*args, choice.name)
    return torch.ops.fastheads.pyramid_roi_align(*args, "auto")


def is_served(features: Tensor) -> bool:
    """Whether native kernels run the ops above, or a back end is forced.

    If not, the library that a front end stands in for is faster than the reference ops.
    """
    if torch.jit.is_scripting():
        return torch.ops.fastheads.has_kernels(features.device)
    return choice.name != AUTOMATIC or _has_kernels(features.device)


_has_kernels = torch.compiler.assume_constant_result(has_kernels)
