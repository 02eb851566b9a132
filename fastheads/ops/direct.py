"""The ops for front ends. They ignore autocast, take scales for strides, and can be scripted."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

from fastheads.backends import AUTOMATIC, choice
from fastheads.ops.library import CALLS, has_kernels

_are_translated = ContextVar("_are_translated", default=False)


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
    """Computes in the dtype of `input`, and gives a contiguous output.

    With `flat_at_minus_one`, a sample at exactly -1 has no offset gradient, as in mmcv.
    """
    if bias is not None:
        bias = _widened(bias, input)
    input = cheapest_for_contiguous_output(input, weight)
    args = input, offset, mask, _widened(weight, input), bias, stride, padding, dilation
    if not torch.jit.is_scripting():
        name = "mmcv_deform_conv2d" if flat_at_minus_one else "deform_conv2d"
        return CALLS[name](*args, choice.name).contiguous()
    if flat_at_minus_one:
        return torch.ops.fastheads.mmcv_deform_conv2d(*args, "auto").contiguous()
    return torch.ops.fastheads.deform_conv2d(*args, "auto").contiguous()


def cheapest_for_contiguous_output(input: Tensor, weight: Tensor) -> Tensor:
    """A convolution's output has the layout of its input, so the smaller of the two is converted."""
    has_larger_output = input.dim() == 4 and weight.dim() == 4 and weight.shape[0] > input.shape[1]
    return input.contiguous() if has_larger_output else input


def _widened(parameter: Tensor, input: Tensor) -> Tensor:
    """Under autocast, a weight that another layer computed is half, whatever the input is."""
    is_other_half = parameter.dtype != input.dtype and parameter.element_size() == 2
    return parameter.float() if is_other_half and parameter.is_floating_point() else parameter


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


def nms(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    labels: Tensor | None = None,
    max_kept: int | None = None,
) -> Tensor:
    """The indices that survive in one list of `[N, 4]` boxes, by falling score.

    No score marks padding here: NaN is the best one and -inf the worst, as `torch.sort` has them.
    """
    wide = scores if scores.element_size() > 2 else scores.float()
    if labels is not None:
        labels = labels.unsqueeze(0)
    ranked = wide.nan_to_num(nan=float("inf"))
    args = boxes.unsqueeze(0), ranked.unsqueeze(0), iou_threshold, labels, max_kept
    if not torch.jit.is_scripting():
        kept = CALLS["nms"](*args, choice.name)
    else:
        kept = torch.ops.fastheads.nms(*args, "auto")
    return kept.masked_select(kept >= 0)


def is_served(features: Tensor) -> bool:
    """Whether a front end should call the ops above, and not the library that it stands in for.

    That library is faster than the reference ops, which run where there are no native kernels and
    no back end is forced. It is also what plain `torch.onnx.export` knows how to write.
    """
    if torch.jit.is_scripting():
        return torch.ops.fastheads.has_kernels(features.device)
    is_traced = torch.jit.is_tracing() or torch.compiler.is_exporting()
    if is_traced and torch.onnx.is_in_onnx_export() and not _are_translated.get():
        return False
    return choice.name != AUTOMATIC or _has_kernels(features.device)


@contextmanager
def translated_to_onnx() -> Iterator[None]:
    """Marks an export that can write the ops, so that the front ends go on using them."""
    token = _are_translated.set(True)
    try:
        yield
    finally:
        _are_translated.reset(token)


_has_kernels = torch.compiler.assume_constant_result(has_kernels)
