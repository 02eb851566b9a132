"""torchvision's deformable convolution, RoIAlign and NMS. The modules subclass torchvision's own.

All of it can be scripted and FX-traced, so the code here keeps to what TorchScript accepts.
"""

import torch
import torch.fx
import torchvision
from torch import Tensor
from torch.jit.annotations import BroadcastingList2
from torchvision.ops.boxes import batched_nms as _original_batched_nms
from torchvision.ops.boxes import nms as _original_nms
from torchvision.ops.deform_conv import deform_conv2d as _original_deform_conv2d
from torchvision.ops.poolers import LevelMapper, _multiscale_roi_align
from torchvision.ops.roi_align import roi_align as _original_roi_align

from fastheads.compat import shared
from fastheads.core.sizes import pair
from fastheads.ops import direct

__all__ = [
    "DeformConv2d",
    "MultiScaleRoIAlign",
    "RoIAlign",
    "batched_nms",
    "deform_conv2d",
    "nms",
    "roi_align",
]


def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: tuple[int, int] = (1, 1),
    padding: tuple[int, int] = (0, 0),
    dilation: tuple[int, int] = (1, 1),
    mask: Tensor | None = None,
) -> Tensor:
    """`torchvision.ops.deform_conv2d`. It computes in the dtype of `input`, under autocast too."""
    return _deform_conv2d(input, offset, weight, bias, stride, padding, dilation, mask)


def roi_align(
    input: Tensor,
    boxes: Tensor | list[Tensor],
    output_size: BroadcastingList2[int],
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> Tensor:
    """`torchvision.ops.roi_align`. The output has the dtype of `input`, under autocast too."""
    return _roi_align(input, boxes, output_size, spatial_scale, sampling_ratio, aligned)


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """`torchvision.ops.nms`: the indices of the boxes that stay, by falling score."""
    return _nms(boxes, scores, None, iou_threshold)


def batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    """`torchvision.ops.batched_nms`: a box suppresses only those with its value of `idxs`."""
    return _nms(boxes, scores, idxs, iou_threshold)


class DeformConv2d(torchvision.ops.DeformConv2d):
    def forward(self, input: Tensor, offset: Tensor, mask: Tensor | None = None) -> Tensor:
        return deform_conv2d(
            input, offset, self.weight, self.bias, self.stride, self.padding, self.dilation, mask
        )


class RoIAlign(torchvision.ops.RoIAlign):
    def forward(self, input: Tensor, rois: Tensor | list[Tensor]) -> Tensor:
        return roi_align(
            input, rois, self.output_size, self.spatial_scale, self.sampling_ratio, self.aligned
        )


class MultiScaleRoIAlign(torchvision.ops.MultiScaleRoIAlign):
    scales: list[float] | None
    map_levels: LevelMapper | None

    def forward(
        self, x: dict[str, Tensor], boxes: list[Tensor], image_shapes: list[tuple[int, int]]
    ) -> Tensor:
        features = _named(x, self.featmap_names)
        scales, mapper = self.scales, self.map_levels
        if scales is None or mapper is None:
            scales, mapper = _guess_pyramid(
                features, image_shapes, self.canonical_scale, self.canonical_level
            )
            # The first call's guess is kept, except where keeping it would cause a recompile.
            if torch.jit.is_scripting() or not torch.compiler.is_compiling():
                self.scales, self.map_levels = scales, mapper
        return _pool_pyramid(features, boxes, scales, mapper, self.output_size, self.sampling_ratio)


def _rois(boxes: Tensor | list[Tensor]) -> Tensor:
    if isinstance(boxes, Tensor):
        return boxes
    if not torch.jit.is_scripting() and not isinstance(boxes, (list, tuple)):
        raise AssertionError("boxes must be a tensor, or a list with one for each image")
    return shared.rois_of_images(boxes)


@torch.fx.wrap
def _deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: tuple[int, int],
    padding: tuple[int, int],
    dilation: tuple[int, int],
    mask: Tensor | None,
) -> Tensor:
    if input.dim() != 4 or not direct.is_served(input):
        return _original_deform_conv2d(input, offset, weight, bias, stride, padding, dilation, mask)
    if torch.jit.is_scripting():
        geometry = list(stride), list(padding), list(dilation)
    else:  # where each may be an int
        geometry = pair(stride, "stride"), pair(padding, "padding"), pair(dilation, "dilation")
    return direct.deform_conv2d(input, offset, mask, weight, bias, *geometry)


@torch.fx.wrap
def _roi_align(
    input: Tensor,
    boxes: Tensor | list[Tensor],
    output_size: BroadcastingList2[int],
    spatial_scale: float,
    sampling_ratio: int,
    aligned: bool,
) -> Tensor:
    if input.is_quantized or not direct.is_served(input):
        return _original_roi_align(
            input, boxes, output_size, spatial_scale, sampling_ratio, aligned
        )
    return shared.roi_align(
        input, _rois(boxes), output_size, spatial_scale, sampling_ratio, aligned
    )


@torch.fx.wrap
def _nms(boxes: Tensor, scores: Tensor, labels: Tensor | None, iou_threshold: float) -> Tensor:
    if shared.is_scored_list(boxes, scores) and direct.is_served(boxes):
        return shared.nms(boxes, scores, labels, iou_threshold)
    if labels is None:
        return _original_nms(boxes, scores, iou_threshold)
    return _original_batched_nms(boxes, scores, labels, iou_threshold)


@torch.fx.wrap
def _named(maps: dict[str, Tensor], names: list[str]) -> list[Tensor]:
    features: list[Tensor] = []
    for name, level in maps.items():
        if name in names:
            features.append(level)
    return features


@torch.fx.wrap
def _guess_pyramid(
    features: list[Tensor],
    image_shapes: list[tuple[int, int]],
    canonical_scale: int,
    canonical_level: int,
) -> tuple[list[float], LevelMapper]:
    """Each stride is the power of two nearest to the tallest image's height over the map's."""
    if len(image_shapes) == 0:
        raise ValueError("images list should not be empty")
    tallest = max([shape[0] for shape in image_shapes])
    exponents: list[int] = []
    for maps in features:
        exponent, squared, target = 0, maps.shape[-2] * maps.shape[-2], tallest * tallest
        while 0 < 2 * squared < target:
            exponent, squared = exponent + 1, squared * 4
        while 0 < 2 * target < squared:
            exponent, target = exponent - 1, target * 4
        exponents.append(exponent)
    scales = [0.5**exponent for exponent in exponents]
    return scales, LevelMapper(exponents[0], exponents[-1], canonical_scale, canonical_level)


@torch.fx.wrap
def _pool_pyramid(
    features: list[Tensor],
    boxes: list[Tensor],
    scales: list[float],
    mapper: LevelMapper,
    output_size: list[int],
    sampling_ratio: int,
) -> Tensor:
    if len(features) == 1:
        return _roi_align(features[0], boxes, output_size, scales[0], sampling_ratio, False)
    if not direct.is_served(features[0]):
        return _multiscale_roi_align(features, boxes, output_size, sampling_ratio, scales, mapper)
    rois = shared.rois_of_images(boxes)
    wanted = mapper([torch.cat(boxes)])
    pooled = direct.pyramid_roi_align(
        features, rois, scales, output_size, sampling_ratio, False, wanted
    )
    if mapper.k_max - mapper.k_min >= len(features):
        # With a gap in the strides, torchvision leaves zeros for the RoIs that it sends past the end.
        pooled = pooled * (wanted < len(features)).view(-1, 1, 1, 1)
    return pooled
