"""What the ops must compute, from torchvision and from the papers' own formulas.

Nothing here comes from fastheads. The functions take the arguments of `fastheads.ops`.
"""

import math

import torch
import torch.nn.functional as F
import torchvision

deform_conv2d = torchvision.ops.deform_conv2d
roi_align = torchvision.ops.roi_align


def taconv2d(input, offset_cls, mask_cls, offset_reg, mask_reg, weight, bias=None, **geometry):
    geometry.setdefault("padding", 1)
    return (
        deform_conv2d(input, offset_cls, weight, bias, mask=mask_cls, **geometry),
        deform_conv2d(input, offset_reg, weight, bias, mask=mask_reg, **geometry),
    )


def pyramid_roi_align(
    features, rois, strides, output_size=7, sampling_ratio=0, aligned=True, levels=None, gate=None
):
    if levels is None:
        sides = (rois[:, 3] - rois[:, 1]) * (rois[:, 4] - rois[:, 2])
        levels = torch.log2(sides.sqrt() / 56 + 1e-6).floor().clamp(0, len(features) - 1)
    on_each = [
        roi_align(maps, rois, output_size, 1 / stride, sampling_ratio, aligned)
        * (levels == level).reshape(-1, 1, 1, 1)
        for level, (maps, stride) in enumerate(zip(features, strides, strict=True))
    ]
    return sum(on_each) * (1 if gate is None else gate[rois[:, 0].long(), :, None, None])


def roi_align_sr(features, rois, strides, weight, bias=None, stride=2, padding=2, **pooling):
    pooled = pyramid_roi_align(features, rois, strides, **pooling)
    return F.conv1d(pooled.flatten(2), weight, bias, stride, padding)


def afe(x, w1, b1, eca, w2, b2):
    """CODH's equations 1 to 3: reshape to an image, Conv2d, ReLU, ECA, Conv2d, reshape, add."""
    count, width = x.shape
    side = math.isqrt(width)
    image = x.reshape(count, 1, *((side, side) if side * side == width else (1, width)))
    hidden = F.relu(F.conv2d(image, w1.reshape(-1, 1, 1, 1), b1))
    if eca is not None:
        pooled = F.adaptive_avg_pool2d(hidden, 1).flatten(1)[:, None]
        attention = F.conv1d(pooled, eca.reshape(1, 1, -1), padding=len(eca) // 2).sigmoid()
        hidden = hidden * attention.reshape(count, -1, 1, 1)
    return F.conv2d(hidden, w2.reshape(1, -1, 1, 1), b2).reshape(count, width) + x


def ccr(x, w1, b1, eca, w2, b2, counts=None):
    """CODH's equations 4 and 5, for each image."""
    images = [x] if counts is None else x.split([int(count) for count in counts])
    return torch.cat([afe(rows.T, w1, b1, eca, w2, b2).T for rows in images if len(rows)])
