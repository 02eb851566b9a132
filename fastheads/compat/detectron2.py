"""detectron2's RoIAlign, pooler and deformable convolutions. detectron2 itself is not needed."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

import fastheads.nn
from fastheads.compat import shared
from fastheads.core.rois import rois_of
from fastheads.core.sizes import IntPair, pair
from fastheads.nn.deform import DeformWeights

__all__ = ["DeformConv", "ModulatedDeformConv", "ROIAlign", "ROIPooler"]

Layer = Callable[[Tensor], Tensor]


class ROIAlign(fastheads.nn.RoIAlign):
    def __init__(
        self, output_size: IntPair, spatial_scale: float, sampling_ratio: int, aligned: bool = True
    ) -> None:
        super().__init__(output_size, spatial_scale, sampling_ratio, aligned)

    def forward(self, input: Tensor, rois: Tensor) -> Tensor:  # type: ignore[override]
        return shared.roi_align(self, input.dequantize() if input.is_quantized else input, rois)


class ROIPooler(nn.Module):
    """`pooler_type` is `ROIAlign` or `ROIAlignV2`, the aligned one."""

    def __init__(
        self,
        output_size: IntPair,
        scales: Sequence[float],
        sampling_ratio: int,
        pooler_type: str,
        canonical_box_size: int = 224,
        canonical_level: int = 4,
    ) -> None:
        super().__init__()
        if pooler_type not in ("ROIAlign", "ROIAlignV2"):
            raise ValueError(f"pooler_type must be ROIAlign or ROIAlignV2, got {pooler_type!r}")
        self.min_level = round(-math.log2(scales[0]))
        self.max_level = self.min_level + len(scales) - 1
        if not all(
            math.isclose(scale, 0.5**level) for level, scale in enumerate(scales, self.min_level)
        ):
            raise ValueError(f"scales must be consecutive powers of 1/2, got {list(scales)}")
        self.output_size = tuple(pair(output_size, "output_size"))
        self.canonical_box_size, self.canonical_level = canonical_box_size, canonical_level
        self.level_poolers = nn.ModuleList(
            ROIAlign(self.output_size, scale, sampling_ratio, pooler_type == "ROIAlignV2")
            for scale in scales
        )

    def forward(self, x: Sequence[Tensor], box_lists: Sequence[Any]) -> Tensor:
        """`box_lists` has a `Boxes` for each image, or anything else with an `[L, 4]` `tensor`."""
        if len(x) != len(self.level_poolers) or len(box_lists) != x[0].shape[0]:
            raise ValueError(
                f"x must have {len(self.level_poolers)} levels, and box_lists an entry for each "
                f"image; got {len(x)} levels and {len(box_lists)} entries"
            )
        rois = rois_of([boxes.tensor for boxes in box_lists]) if box_lists else x[0].new_zeros(0, 5)
        sizes = (rois[:, 3:] - rois[:, 1:3]).prod(1).sqrt()
        levels = torch.floor(
            self.canonical_level + torch.log2(sizes / self.canonical_box_size + 1e-8)
        )
        levels = levels.clamp(self.min_level, self.max_level).long() - self.min_level
        return shared.pool_pyramid(self.level_poolers, x, rois, levels)


def _convolve(module: Any, x: Tensor, offset: Tensor, mask: Tensor | None) -> Tensor:
    geometry = (
        module.stride,
        module.padding,
        module.dilation,
        module.groups,
        module.deformable_groups,
    )
    output = shared.deform_conv(x, offset, mask, module.weight, module.bias, *geometry)
    for layer in (module.norm, module.activation):
        # detectron2 skips them on an empty batch, which some norms refuse.
        if layer is not None and x.numel() > 0:
            output = layer(output)
    return output


class ModulatedDeformConv(DeformWeights):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: IntPair,
        stride: IntPair = 1,
        padding: IntPair = 0,
        dilation: IntPair = 1,
        groups: int = 1,
        deformable_groups: int = 1,
        bias: bool = True,
        norm: Layer | None = None,
        activation: Layer | None = None,
    ) -> None:
        super().__init__(
            in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias
        )
        self.deformable_groups, self.with_bias = deformable_groups, bias
        self.norm, self.activation = norm, activation

    def reset_parameters(self) -> None:
        nn.init.kaiming_uniform_(self.weight, nonlinearity="relu")
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, x: Tensor, offset: Tensor, mask: Tensor) -> Tensor:
        return _convolve(self, x, offset, mask)


class DeformConv(DeformWeights):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: IntPair,
        stride: IntPair = 1,
        padding: IntPair = 0,
        dilation: IntPair = 1,
        groups: int = 1,
        deformable_groups: int = 1,
        bias: bool = False,
        norm: Layer | None = None,
        activation: Layer | None = None,
    ) -> None:
        if bias:
            raise ValueError("bias must be False: detectron2's unmodulated convolution has none")
        super().__init__(
            in_channels, out_channels, kernel_size, stride, padding, dilation, groups, False
        )
        self.deformable_groups, self.norm, self.activation = deformable_groups, norm, activation

    def reset_parameters(self) -> None:
        nn.init.kaiming_uniform_(self.weight, nonlinearity="relu")

    def forward(self, x: Tensor, offset: Tensor) -> Tensor:
        return _convolve(self, x, offset, None)
