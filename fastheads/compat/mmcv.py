"""mmcv's deformable convolutions, RoIAlign and NMS. mmcv itself is not needed."""

import importlib
from typing import Any

import torch
from torch import Tensor, nn

import fastheads.nn
from fastheads.compat import shared
from fastheads.compat.deform import Convolution, Deformable, refuse_bias
from fastheads.compat.mmcv_nms import batched_nms, nms
from fastheads.core.precision import HALF_DTYPES
from fastheads.core.sizes import IntPair, pair
from fastheads.nn.deform import offset_and_mask, reset_to_zero

__all__ = [
    "DeformConv2d",
    "DeformConv2dPack",
    "ModulatedDeformConv2d",
    "ModulatedDeformConv2dPack",
    "RoIAlign",
    "batched_nms",
    "deform_conv2d",
    "modulated_deform_conv2d",
    "nms",
    "roi_align",
]

_convolution = Convolution(input_error=ValueError, reads_flat=True)  # DyHead relies on that


def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    stride: IntPair = 1,
    padding: IntPair = 0,
    dilation: IntPair = 1,
    groups: int = 1,
    deform_groups: int = 1,
    bias: bool = False,
    im2col_step: int = 32,
) -> Tensor:
    """A deformable convolution, in the dtype of `offset`. `im2col_step` has no effect."""
    refuse_bias(bias)
    geometry = stride, padding, dilation, groups, deform_groups
    return _in_offset_dtype(input, offset, None, weight, None, *geometry)


def modulated_deform_conv2d(
    input: Tensor,
    offset: Tensor,
    mask: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: IntPair = 1,
    padding: IntPair = 0,
    dilation: IntPair = 1,
    groups: int = 1,
    deform_groups: int = 1,
) -> Tensor:
    """A modulated deformable convolution, in the dtype of `offset`."""
    geometry = stride, padding, dilation, groups, deform_groups
    return _in_offset_dtype(input, offset, mask, weight, bias, *geometry)


def roi_align(
    input: Tensor,
    rois: Tensor,
    output_size: IntPair,
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    pool_mode: str = "avg",
    aligned: bool = True,
) -> Tensor:
    """RoIAlign on `[R, 5]` rows of image index and box. `pool_mode` must be `"avg"`."""
    return RoIAlign(output_size, spatial_scale, sampling_ratio, pool_mode, aligned).forward(
        input, rois
    )


def _in_offset_dtype(
    input: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    *geometry: Any,
) -> Tensor:
    """Following the offsets, which a convolution made, is how mmcv's ops follow autocast."""
    if offset.dtype not in HALF_DTYPES or weight.dtype != torch.float32:
        weight = weight.to(offset.dtype)
    mask = None if mask is None else mask.to(offset.dtype)
    bias = None if bias is None else bias.to(weight.dtype)
    return _convolution(input.to(offset.dtype), offset, mask, weight, bias, *geometry)


def _convolve(module: Any, x: Tensor, offset: Tensor, mask: Tensor | None = None) -> Tensor:
    geometry = module.stride, module.padding, module.dilation, module.groups, module.deform_groups
    bias = None if mask is None else module.bias
    return _in_offset_dtype(x, offset, mask, module.weight, bias, *geometry)


def _original(name: str) -> Any:
    """A base that makes a class one of mmcv's, where mmcv's ops are installed.

    mmengine tells by `isinstance` which parameters get the learning rates of a DCN.
    """
    try:
        base = getattr(importlib.import_module("mmcv.ops"), name)
    except ImportError:
        base = nn.Module
    return type(name, (base,), {"__init__": nn.Module.__init__})


class _Deformable(Deformable):
    transposed, output_padding = False, (0,)  # mmcv's ConvModule reads them

    def _set_deform_groups(self, deform_groups: int, deformable_groups: int | None) -> None:
        self.deform_groups = deform_groups if deformable_groups is None else deformable_groups
        self.samples = self.deform_groups * self.kernel_size[0] * self.kernel_size[1]

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Early checkpoints keep `<name>.conv_offset` as `<name>_offset`."""
        for parameter in ("weight", "bias") if hasattr(self, "conv_offset") else ():
            old, new = f"{prefix[:-1]}_offset.{parameter}", f"{prefix}conv_offset.{parameter}"
            if old in state_dict and new not in state_dict:
                state_dict[new] = state_dict.pop(old)
        super()._load_from_state_dict(state_dict, prefix, *rest)


class DeformConv2d(_Deformable, _original("DeformConv2d")):  # type: ignore[misc]
    """`deform_conv2d` with its `weight`. `deformable_groups` is the older name of `deform_groups`."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: IntPair,
        stride: IntPair = 1,
        padding: IntPair = 0,
        dilation: IntPair = 1,
        groups: int = 1,
        deform_groups: int = 1,
        bias: bool = False,
        im2col_step: int = 32,
        *,
        deformable_groups: int | None = None,
    ) -> None:
        super().__init__(
            in_channels, out_channels, kernel_size, stride, padding, dilation, groups, False
        )
        self._check_unmodulated(bias)
        del self.bias  # mmcv's has none, so a subclass is free to register one
        self._set_deform_groups(deform_groups, deformable_groups)
        self.im2col_step = im2col_step
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws `weight`."""
        nn.init.kaiming_uniform_(self.weight, nonlinearity="relu")

    def forward(self, x: Tensor, offset: Tensor) -> Tensor:
        return _convolve(self, x, offset)


class DeformConv2dPack(DeformConv2d, _original("DeformConv2dPack")):  # type: ignore[misc]
    """A `DeformConv2d` whose `conv_offset` predicts the offsets, starting from zero."""

    _version = 2

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.conv_offset = self.offset_predictor(2 * self.samples)
        self.init_offset()

    def init_offset(self) -> None:
        """Zeroes `conv_offset`."""
        reset_to_zero(self.conv_offset)

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        return _convolve(self, x, self.conv_offset(x))


class ModulatedDeformConv2d(_Deformable, _original("ModulatedDeformConv2d")):  # type: ignore[misc]
    """`modulated_deform_conv2d` with its `weight` and `bias`."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: IntPair,
        stride: IntPair = 1,
        padding: IntPair = 0,
        dilation: IntPair = 1,
        groups: int = 1,
        deform_groups: int = 1,
        bias: bool | str = True,
        *,
        deformable_groups: int | None = None,
    ) -> None:
        super().__init__(
            in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bool(bias)
        )
        self._set_deform_groups(deform_groups, deformable_groups)
        self.init_weights()

    def init_weights(self) -> None:
        """Draws `weight` and zeroes `bias`. Layers that a subclass adds are left as they are."""
        self._reset_uniform()

    def reset_parameters(self) -> None:
        """torch's name for `init_weights`."""
        self.init_weights()

    def forward(self, x: Tensor, offset: Tensor, mask: Tensor) -> Tensor:
        return _convolve(self, x, offset, mask)


class ModulatedDeformConv2dPack(ModulatedDeformConv2d, _original("ModulatedDeformConv2dPack")):  # type: ignore[misc]
    """A `ModulatedDeformConv2d` whose `conv_offset` predicts the offsets and the mask."""

    _version = 2

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.conv_offset = self.offset_predictor(3 * self.samples)
        self.init_weights()  # mmcv draws the weight again here, so a seed gives the same one

    def init_weights(self) -> None:
        """Draws `weight`, and zeroes `bias` and `conv_offset`."""
        super().init_weights()
        if hasattr(self, "conv_offset"):  # not yet, when the base's constructor calls this
            reset_to_zero(self.conv_offset)

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        return _convolve(self, x, *offset_and_mask(self.conv_offset(x)))


class RoIAlign(fastheads.nn.RoIAlign):
    """`out_size` and `sample_num` are mmcv's older names for two of the arguments."""

    def __init__(
        self,
        output_size: IntPair | None = None,
        spatial_scale: float = 1.0,
        sampling_ratio: int = 0,
        pool_mode: str = "avg",
        aligned: bool = True,
        use_torchvision: bool = False,
        *,
        out_size: IntPair | None = None,
        sample_num: int | None = None,
    ) -> None:
        size = out_size if output_size is None else output_size
        if size is None:
            raise TypeError("RoIAlign needs an output_size")
        if pool_mode != "avg" and not use_torchvision:
            if pool_mode != "max":
                raise AssertionError(f"pool_mode must be 'avg' or 'max', got {pool_mode!r}")
            raise ValueError("pool_mode must be 'avg': there is no max kernel")
        samples = int(sampling_ratio if sample_num is None else sample_num)
        super().__init__(tuple(pair(size, "output_size")), float(spatial_scale), samples, aligned)
        self.pool_mode, self.use_torchvision = pool_mode, use_torchvision

    def forward(self, input: Tensor, rois: Tensor) -> Tensor:  # type: ignore[override]
        settings = self.output_size, self.spatial_scale, self.sampling_ratio, self.aligned
        return shared.roi_align(input, rois, *settings)
