"""RoIAlign on one map or a pyramid, and SR."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fastheads import ops
from fastheads.core.sizes import IntPair, convolved_size, pair
from fastheads.nn.parameters import reset_like_conv


class RoIAlign(nn.Module):
    """`ops.roi_align` with the constructor of torchvision's module."""

    def __init__(
        self,
        output_size: IntPair,
        spatial_scale: float = 1.0,
        sampling_ratio: int = -1,
        aligned: bool = False,
    ) -> None:
        super().__init__()
        self.output_size, self.spatial_scale = output_size, spatial_scale
        self.sampling_ratio, self.aligned = sampling_ratio, aligned

    def forward(self, input: Tensor, rois: Tensor | Sequence[Tensor]) -> Tensor:
        return ops.roi_align(
            input, rois, self.output_size, self.spatial_scale, self.sampling_ratio, self.aligned
        )

    def extra_repr(self) -> str:
        return (
            f"output_size={self.output_size}, spatial_scale={self.spatial_scale}, "
            f"sampling_ratio={self.sampling_ratio}, aligned={self.aligned}"
        )


class PyramidRoIAlign(nn.Module):
    """`ops.pyramid_roi_align`: one map for each stride, to `[R, C, h, w]`."""

    def __init__(
        self,
        strides: Sequence[float] = (4, 8, 16, 32),
        output_size: IntPair = 7,
        sampling_ratio: int = 0,
        aligned: bool = True,
    ) -> None:
        super().__init__()
        self.strides, self.output_size = tuple(strides), pair(output_size, "output_size")
        self.sampling_ratio, self.aligned = sampling_ratio, aligned

    def forward(
        self,
        features: Sequence[Tensor],
        rois: Tensor,
        *,
        levels: Tensor | None = None,
        gate: Tensor | None = None,
    ) -> Tensor:
        pooling = self.strides, self.output_size, self.sampling_ratio, self.aligned
        return ops.pyramid_roi_align(features, rois, *pooling, levels=levels, gate=gate)

    def extra_repr(self) -> str:
        return (
            f"strides={self.strides}, output_size={self.output_size}, "
            f"sampling_ratio={self.sampling_ratio}, aligned={self.aligned}"
        )


class RoIAlignSR(PyramidRoIAlign):
    """`ops.roi_align_sr`: one map for each stride, to `[R, out_channels, out_length]`.

    The defaults are CODH's, which reduce 49 bins to 25.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int | None = None,
        strides: Sequence[float] = (4, 8, 16, 32),
        *,
        kernel_size: int = 5,
        stride: int = 2,
        padding: int = 2,
        bias: bool = False,
        output_size: IntPair = 7,
        sampling_ratio: int = 0,
        aligned: bool = True,
    ) -> None:
        super().__init__(strides, output_size, sampling_ratio, aligned)
        self.in_channels = in_channels
        self.out_channels = in_channels if out_channels is None else out_channels
        self.kernel_size, self.stride, self.padding = kernel_size, stride, padding
        bins = self.output_size[0] * self.output_size[1]
        self.out_length = convolved_size(bins, kernel_size, stride, padding)
        self.weight = nn.Parameter(torch.empty(self.out_channels, in_channels, kernel_size))
        self.bias = nn.Parameter(torch.empty(self.out_channels)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        reset_like_conv(self.in_channels * self.kernel_size, self.weight, self.bias)

    def forward(
        self,
        features: Sequence[Tensor],
        rois: Tensor,
        *,
        levels: Tensor | None = None,
        gate: Tensor | None = None,
    ) -> Tensor:
        return ops.roi_align_sr(
            features,
            rois,
            self.strides,
            self.weight,
            self.bias,
            stride=self.stride,
            padding=self.padding,
            output_size=self.output_size,
            sampling_ratio=self.sampling_ratio,
            aligned=self.aligned,
            levels=levels,
            gate=gate,
        )

    def extra_repr(self) -> str:
        return (
            f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}, "
            f"stride={self.stride}, padding={self.padding}, {super().extra_repr()}"
        )
