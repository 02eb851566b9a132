"""detectron2's RoIAlign, pooler, deformable convolutions and NMS. detectron2 is not needed.

As there, all but the convolutions can be scripted.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.utils import _pair

import fastheads.nn
from fastheads.compat import shared
from fastheads.compat.deform import Convolution, Deformable
from fastheads.core.sizes import IntPair, pair
from fastheads.ops import direct

try:  # a script that calls the pooler must agree with it on this class
    from detectron2.structures import Boxes
except ImportError:

    class Boxes:  # type: ignore[no-redef]
        """One image's boxes, as an `[L, 4]` `tensor`."""

        def __init__(self, tensor: Tensor) -> None:
            self.tensor = tensor


__all__ = ["DeformConv", "ModulatedDeformConv", "ROIAlign", "ROIPooler", "batched_nms", "nms"]

Layer = Callable[[Tensor], Tensor]

_unmodulated = Convolution(input_error=ValueError, reads_flat=False)
_modulated = Convolution(input_error=RuntimeError, reads_flat=False)


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """The indices of the `[N, 4]` boxes that survive non-maximum suppression, by falling score."""
    return shared.nms(boxes, scores, None, iou_threshold)


def batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    """`nms` in float32, in which a box suppresses only those with its value of `idxs`."""
    shared.check_columns("boxes", boxes, 4)
    return shared.nms(boxes.float(), scores, idxs, iou_threshold)


class ROIAlign(fastheads.nn.RoIAlign):
    """RoIAlign on `[R, 5]` rows of image index and box. It is aligned by default."""

    def __init__(
        self, output_size: IntPair, spatial_scale: float, sampling_ratio: int, aligned: bool = True
    ) -> None:
        super().__init__(output_size, spatial_scale, sampling_ratio, aligned)

    def forward(self, input: Tensor, rois: Tensor) -> Tensor:  # type: ignore[override]
        if input.is_quantized:
            input = input.dequantize()
        if not rois.is_floating_point():
            rois = rois.float()
        scale, samples = float(self.spatial_scale), int(self.sampling_ratio)
        return shared.roi_align(input, rois, self.output_size, scale, samples, self.aligned)


class ROIPooler(nn.Module):
    """Pools each box from the level that suits its size.

    `pooler_type` is `ROIAlign` or `ROIAlignV2`, the aligned one.
    """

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
            raise AssertionError(f"scales must be consecutive powers of 1/2, got {list(scales)}")
        if canonical_box_size <= 0:
            raise AssertionError(f"canonical_box_size must be positive, got {canonical_box_size}")
        self.output_size = tuple(pair(output_size, "output_size"))
        self.canonical_box_size, self.canonical_level = canonical_box_size, canonical_level
        self.level_poolers: Any = nn.ModuleList(
            ROIAlign(self.output_size, scale, sampling_ratio, pooler_type == "ROIAlignV2")
            for scale in scales
        )

    def forward(self, x: list[Tensor], box_lists: list[Boxes]) -> Tensor:
        """`box_lists` has a `Boxes` for each image, or anything else with an `[L, 4]` `tensor`."""
        if len(x) != len(self.level_poolers) or len(box_lists) != x[0].shape[0]:
            raise AssertionError(
                f"x must have {len(self.level_poolers)} levels, and box_lists an entry for each "
                f"image; got {len(x)} levels and {len(box_lists)} entries"
            )
        corners = [boxes.tensor for boxes in box_lists]
        rois = shared.rois_of_images(corners) if len(corners) > 0 else x[0].new_zeros(0, 5)
        sizes = (rois[:, 3:] - rois[:, 1:3]).prod(1).sqrt()
        levels = torch.floor(
            self.canonical_level + torch.log2(sizes / self.canonical_box_size + 1e-8)
        )
        levels = levels.clamp(self.min_level, self.max_level).long() - self.min_level
        first = self.level_poolers[0]
        maps = [level.dequantize() if level.is_quantized else level for level in x]
        scales = [float(layer.spatial_scale) for layer in self.level_poolers]
        size, samples = _pair(first.output_size), int(first.sampling_ratio)
        shared.allow_onnx_export()
        return direct.pyramid_roi_align(maps, rois, scales, size, samples, first.aligned, levels)


def _align_or_original(self: Any, input: Tensor, rois: Tensor) -> Tensor:
    if direct.is_served(input):
        return self._fused_forward(input, rois)
    return self._original_forward(input, rois)


def _pool_or_original(self: Any, x: list[Tensor], box_lists: list[Boxes]) -> Tensor:
    if len(x) == 0 or direct.is_served(x[0]):
        return self._fused_forward(x, box_lists)
    return self._original_forward(x, box_lists)


# What `accelerate` uses in place of its `forward(*args)`, which TorchScript cannot compile.
SCRIPTABLE_FORWARDS = {"ROIAlign": _align_or_original, "ROIPooler": _pool_or_original}


def _reset(module: Deformable) -> None:
    nn.init.kaiming_uniform_(module.weight, nonlinearity="relu")
    if module.bias is not None:
        nn.init.zeros_(module.bias)


def _convolve(module: Any, x: Tensor, offset: Tensor, mask: Tensor | None) -> Tensor:
    geometry = (
        module.stride,
        module.padding,
        module.dilation,
        module.groups,
        module.deformable_groups,
    )
    convolution = _unmodulated if mask is None else _modulated
    output = convolution(x, offset, mask, module.weight, module.bias, *geometry)
    for layer in (module.norm, module.activation):
        # detectron2 skips them on an empty batch, which some norms refuse.
        if layer is not None and x.numel() > 0:
            output = layer(output)
    return output


class ModulatedDeformConv(Deformable):
    """A modulated deformable convolution, then `norm` and `activation` if they are given."""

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
        _reset(self)

    def reset_parameters(self) -> None:
        """Draws `weight` and zeroes `bias`."""
        _reset(self)

    def forward(self, x: Tensor, offset: Tensor, mask: Tensor) -> Tensor:
        return _convolve(self, x, offset, mask)


class DeformConv(Deformable):
    """A deformable convolution without a bias, then `norm` and `activation` if they are given."""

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
        super().__init__(
            in_channels, out_channels, kernel_size, stride, padding, dilation, groups, False
        )
        self._check_unmodulated(bias)
        self.deformable_groups, self.norm, self.activation = deformable_groups, norm, activation
        _reset(self)

    def reset_parameters(self) -> None:
        """Draws `weight`."""
        _reset(self)

    def forward(self, x: Tensor, offset: Tensor) -> Tensor:
        return _convolve(self, x, offset, None)
