"""mmcv's deformable convolutions and RoIAlign. mmcv itself is not needed."""

from typing import Any

import torch
from torch import Tensor, nn

import fastheads.nn
from fastheads.compat import shared
from fastheads.core.sizes import IntPair, pair
from fastheads.nn.deform import DeformWeights

__all__ = [
    "DeformConv2d",
    "DeformConv2dPack",
    "ModulatedDeformConv2d",
    "ModulatedDeformConv2dPack",
    "RoIAlign",
    "deform_conv2d",
    "modulated_deform_conv2d",
    "roi_align",
]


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
    """`im2col_step` has no effect."""
    _refuse_bias(bias)
    geometry = stride, padding, dilation, groups, deform_groups
    return shared.deform_conv(input, offset, None, weight, None, *geometry)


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
    geometry = stride, padding, dilation, groups, deform_groups
    return shared.deform_conv(input, offset, mask, weight, bias, *geometry)


def roi_align(
    input: Tensor,
    rois: Tensor,
    output_size: IntPair,
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    pool_mode: str = "avg",
    aligned: bool = True,
) -> Tensor:
    return RoIAlign(output_size, spatial_scale, sampling_ratio, pool_mode, aligned).forward(
        input, rois
    )


def _refuse_bias(bias: bool) -> None:
    if bias:
        raise ValueError("bias must be False: mmcv's unmodulated convolution has none")


def _convolve(module: Any, x: Tensor, offset: Tensor, mask: Tensor | None = None) -> Tensor:
    geometry = module.stride, module.padding, module.dilation, module.groups, module.deform_groups
    bias = None if mask is None else module.bias
    return shared.deform_conv(x, offset, mask, module.weight, bias, *geometry)


class _Deformable(DeformWeights):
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


class DeformConv2d(_Deformable):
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
        _refuse_bias(bias)
        super().__init__(
            in_channels, out_channels, kernel_size, stride, padding, dilation, groups, False
        )
        self._set_deform_groups(deform_groups, deformable_groups)
        self.im2col_step = im2col_step

    def reset_parameters(self) -> None:
        nn.init.kaiming_uniform_(self.weight, nonlinearity="relu")

    def forward(self, x: Tensor, offset: Tensor) -> Tensor:
        return _convolve(self, x, offset)


class DeformConv2dPack(DeformConv2d):
    _version = 2

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.conv_offset = self.offset_predictor(2 * self.samples)

    def init_offset(self) -> None:
        for parameter in self.conv_offset.parameters():
            nn.init.zeros_(parameter)

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        return _convolve(self, x, self.conv_offset(x))


class ModulatedDeformConv2d(_Deformable):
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

    def reset_parameters(self) -> None:
        for parameter in self.parameters():
            nn.init.zeros_(parameter)
        bound = (self.in_channels * self.kernel_size[0] * self.kernel_size[1]) ** -0.5
        nn.init.uniform_(self.weight, -bound, bound)

    def init_weights(self) -> None:
        self.reset_parameters()

    def forward(self, x: Tensor, offset: Tensor, mask: Tensor) -> Tensor:
        return _convolve(self, x, offset, mask)


class ModulatedDeformConv2dPack(ModulatedDeformConv2d):
    _version = 2

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.conv_offset = self.offset_predictor(3 * self.samples)
        self.init_weights()  # mmcv draws the weight again here, so a seed gives the same one

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        predicted = self.conv_offset(x)
        samples = predicted.shape[1] // 3
        offset, logits = predicted.split([2 * samples, samples], 1)
        return _convolve(self, x, offset, torch.sigmoid(logits))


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
            raise ValueError(f"pool_mode must be 'avg', got {pool_mode!r}: there is no max kernel")
        samples = int(sampling_ratio if sample_num is None else sample_num)
        super().__init__(tuple(pair(size, "output_size")), float(spatial_scale), samples, aligned)
        self.pool_mode, self.use_torchvision = pool_mode, use_torchvision

    def forward(self, input: Tensor, rois: Tensor) -> Tensor:  # type: ignore[override]
        return shared.roi_align(self, input, rois)
