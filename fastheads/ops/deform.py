"""Deformable convolution and TaConv."""

from collections.abc import Iterator

import torch
from torch import Tensor

from fastheads.backends import choice
from fastheads.core.layout import memory_format_of
from fastheads.core.precision import follow_autocast
from fastheads.core.sizes import IntPair, convolved_size, pair
from fastheads.families.deform import FAMILY, DeformCall
from fastheads.ops import checks
from fastheads.ops.checks import check_dtype, check_pair, check_tensor
from fastheads.ops.library import define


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
    """Deformable convolution, v1 or with `mask` v2, with torchvision's arguments.

    Args:
        input: `[N, C, H, W]`.
        offset: `[N, 2 * G * K, H_out, W_out]` for K taps and G offset groups. Channel
            `2 * (g * K + k)` moves tap k of group g down, and the next one moves it right.
        weight: `[C_out, C / groups, kernel_height, kernel_width]`.
        bias: `[C_out]`.
        mask: `[N, G * K, H_out, W_out]`, multiplied in as it is.

    Returns:
        `[N, C_out, H_out, W_out]`, in the memory format of `input`.
    """
    geometry = pair(stride, "stride"), pair(padding, "padding"), pair(dilation, "dilation")
    return _deform_conv2d(
        follow_autocast(input), offset, mask, weight, bias, *geometry, choice.name
    )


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
    """`deform_conv2d` for two tasks that share the input and the weight. Returns `(cls, reg)`."""
    geometry = pair(stride, "stride"), pair(padding, "padding"), pair(dilation, "dilation")
    tasks = offset_cls, mask_cls, offset_reg, mask_reg
    return _taconv2d(follow_autocast(input), *tasks, weight, bias, *geometry, choice.name)


def _allocate(call: DeformCall) -> list[Tensor]:
    input, weight = call.input, call.weight
    device = input.device
    check_tensor("input", input, "NCHW", checks.FLOATS)
    check_tensor("weight", weight, ("C_out", "C / groups", "kh", "kw"), None, device)
    batch, channels, *size = input.shape
    out_channels, group_channels, *kernel = weight.shape
    check_tensor("bias", call.bias, (out_channels,), None, device)
    check_pair("the height and width of input", size, 1)
    check_pair("the kernel size of weight", kernel, 1, 1 << 12)
    check_pair("stride", call.stride, 1)
    check_pair("padding", call.padding, 0)
    check_pair("dilation", call.dilation, 1)
    if channels == 0 or group_channels == 0 or channels % group_channels != 0:
        raise RuntimeError(
            f"weight.shape[1] is {group_channels}, which does not divide the {channels} channels "
            "of input into groups"
        )
    if out_channels % (channels // group_channels) != 0:
        raise RuntimeError(
            f"weight.shape[0] is {out_channels}, which does not divide into "
            f"{channels // group_channels} groups"
        )
    out_size = list(map(convolved_size, size, kernel, call.stride, call.padding, call.dilation))
    if out_size[0] < 1 or out_size[1] < 1:
        raise RuntimeError(f"input of size {size} is too small for the kernel of weight, {kernel}")
    _check_tasks(call, kernel[0] * kernel[1], out_size)
    _check_dtypes(call)  # last, as in torchvision: a wrong shape is the more telling fault
    shape, layout = (batch, out_channels, *out_size), memory_format_of(input)
    return [
        torch.empty(shape, dtype=input.dtype, device=device, memory_format=layout)
        for _ in call.offsets
    ]


def _tasks(call: DeformCall) -> Iterator[tuple[str, Tensor, Tensor | None]]:
    """Each task's offset and mask, after the suffix of their names."""
    suffixes = [""] if len(call.offsets) == 1 else ["_cls", "_reg"]
    return zip(suffixes, call.offsets, call.masks, strict=True)


def _check_dtypes(call: DeformCall) -> None:
    for_parameters = checks.parameter_dtypes(call.input)
    check_dtype("weight", call.weight, for_parameters)
    check_dtype("bias", call.bias, for_parameters)
    for_modulation = checks.modulation_dtypes(call.input)
    for suffix, offset, mask in _tasks(call):
        check_dtype("offset" + suffix, offset, for_modulation)
        check_dtype("mask" + suffix, mask, for_modulation)


def _check_tasks(call: DeformCall, taps: int, out_size: list[int]) -> None:
    batch, channels = call.input.shape[:2]
    device = call.input.device
    offset_channels: int | str = "2 * G * K"
    for suffix, offset, mask in _tasks(call):
        check_tensor("offset" + suffix, offset, (batch, offset_channels, *out_size), None, device)
        check_tensor("mask" + suffix, mask, (batch, "G * K", *out_size), None, device)
        offset_channels = offset.shape[1]
        groups = offset_channels // (2 * taps)
        # Callers of torchvision match on the wording of these two.
        if groups == 0 or offset_channels % (2 * taps) != 0 or channels % groups != 0:
            raise RuntimeError(
                f"the shape of the offset{suffix} tensor is not valid: its {offset_channels} "
                f"channels must be 2 * {taps} taps * a divisor of the {channels} channels of input"
            )
        if mask is not None and mask.shape[1] != groups * taps:
            raise RuntimeError(
                f"mask{suffix}.shape[1] is not valid: got {mask.shape[1]}, expected {groups * taps}"
            )


_SHARED = "Tensor weight, Tensor? bias, int[] stride, int[] padding, int[] dilation"
_deform_conv2d = define(
    "deform_conv2d",
    FAMILY,
    f"Tensor input, Tensor offset, Tensor? mask, {_SHARED}",
    lambda input, offset, mask, *shared: DeformCall(input, [offset], [mask], *shared),
    _allocate,
)
define(
    "mmcv_deform_conv2d",
    FAMILY,
    f"Tensor input, Tensor offset, Tensor? mask, {_SHARED}",
    lambda input, offset, mask, *shared: DeformCall._make((input, [offset], [mask], *shared, True)),
    _allocate,
    public_name="deform_conv2d",
)
_taconv2d = define(
    "taconv2d",
    FAMILY,
    "Tensor input, Tensor offset_cls, Tensor? mask_cls, Tensor offset_reg, Tensor? mask_reg, "
    + _SHARED,
    lambda input, offset_cls, mask_cls, offset_reg, mask_reg, *shared: DeformCall(
        input, [offset_cls, offset_reg], [mask_cls, mask_reg], *shared
    ),
    _allocate,
    returns="(Tensor, Tensor)",
)
