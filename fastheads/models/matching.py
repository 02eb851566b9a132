"""Matching anchors, points or proposals to the annotated boxes.

A match is the index of a box, or NEGATIVE, or IGNORED.
"""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torchvision.ops import box_iou

from fastheads.models.anchors import Anchors
from fastheads.models.batch import Batch, Size, Truth, on_device
from fastheads.models.boxes import centres_and_sizes

NEGATIVE, IGNORED = -1, -2
FAR_BOX = (-9e4, -9e4, -8e4, -8e4)
GROUP = 256  # boxes matched at a time. The IoU table of thousands would take gigabytes

# Takes the anchors, an image's boxes, of which there is at least one, and its size.
Matcher = Callable[[Anchors, Tensor, Size], Tensor]


class _Claims(NamedTuple):
    """For each anchor, the box with the best claim to it, and how good that is."""

    strength: Tensor
    box: Tensor

    def or_stronger(self, later: "_Claims") -> "_Claims":
        stronger = later.strength > self.strength
        return _Claims(*(torch.where(stronger, *pair) for pair in zip(later, self, strict=True)))


def _groups(boxes: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Each with the index of its first box."""
    return zip(range(0, boxes.shape[-2], GROUP), boxes.split(GROUP, -2), strict=True)


def _strongest(claim: Callable[[Tensor], tuple[Tensor, Tensor]], boxes: Tensor) -> _Claims:
    """`claim` gives the strengths and indices for a group of the `[..., G, 4]` boxes."""
    results = ((first, *claim(group)) for first, group in _groups(boxes))
    claims = (_Claims(strength, box + first) for first, strength, box in results)
    return functools.reduce(_Claims.or_stronger, claims)


def best_overlaps(proposals: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
    """For `[B, N, 4]` proposals, the highest IoU with `[B, G, 4]` boxes, and that box's index."""
    return _strongest(lambda group: box_iou(proposals, group).nan_to_num(0).max(2), boxes)


def match_batch(matcher: Matcher, anchors: Anchors, truth: Truth, batch: Batch) -> Tensor:
    """`[B, N]`. An image at a time, since its IoU table alone can take hundreds of megabytes."""
    rows = []
    for image, size in enumerate(batch.sizes):
        # With no boxes, one far outside the image makes every usable anchor a negative.
        boxes = truth.of_image(image) if truth.counts[image] else on_device([FAR_BOX], batch.limits)
        rows.append(matcher(anchors, boxes, size))
    return torch.stack(rows)


@dataclass
class MaxIoU:
    """Each box also gets its best anchors, if their IoU is above `rescue`."""

    positive: float
    negative: float
    rescue: float
    inside_only: bool = False  # ignore the anchors that cross the image's border

    def __call__(self, anchors: Anchors, boxes: Tensor, size: Size) -> Tensor:
        usable = anchors.present(size)
        if self.inside_only:
            x1, y1, x2, y2 = anchors.boxes.unbind(1)
            usable &= (x1 >= 0) & (y1 >= 0) & (x2 < size[1]) & (y2 < size[0])
        groups = (self._claims(anchors, usable, *group) for group in _groups(boxes))
        (best, first_best), rescuer = functools.reduce(
            lambda one, later: (one[0].or_stronger(later[0]), one[1].maximum(later[1])), groups
        )
        matches = torch.where(
            best >= self.positive, first_best, torch.where(best < self.negative, NEGATIVE, IGNORED)
        )
        return torch.where(usable, torch.where(rescuer > 0, rescuer - 1, matches), IGNORED).long()

    def _claims(
        self, anchors: Anchors, usable: Tensor, first: int, boxes: Tensor
    ) -> tuple[_Claims, Tensor]:
        """Each anchor's best box, and the number from 1 of the last box that rescues it, or 0."""
        ious = anchors.iou(boxes).mul_(usable)
        best, end = ious.amax(0), first + len(boxes)
        # As floats, since reductions that give indices are many times slower.
        numbers = torch.arange(first + 1, end + 1, dtype=ious.dtype, device=ious.device)[:, None]
        is_best = torch.eq(ious, best, out=torch.empty_like(ious))
        first_best = first + end - is_best.mul_(numbers.flip(0)).amax(0)
        peaks = ious.amax(1, keepdim=True)
        rescuer = ious.eq_(peaks).mul_(numbers * ((peaks >= self.rescue) & (peaks > 0))).amax(0)
        return _Claims(best, first_best), rescuer


def distances_to_sides(points: Tensor, boxes: Tensor) -> Tensor:
    """Left, top, right and bottom; all positive inside the box."""
    return torch.cat([points - boxes[..., :2], boxes[..., 2:] - points], -1)


FCOS_RANGES = (-1, 64, 128, 256, 512, math.inf)
FCOS_CENTRE_RADIUS = 1.5  # strides


def match_fcos(anchors: Anchors, boxes: Tensor, size: Size, centre_sampling: bool) -> Tensor:
    """The smallest box around a point whose furthest side is within its level's range.

    With `centre_sampling`, the point must also be near that box's centre.
    """
    claims = _strongest(lambda group: _fcos_claims(anchors, group, centre_sampling), boxes)
    return torch.where(claims.strength > -math.inf, claims.box, NEGATIVE)


def _fcos_claims(anchors: Anchors, boxes: Tensor, centre_sampling: bool) -> tuple[Tensor, Tensor]:
    smallness = -centres_and_sizes(boxes)[1].prod(1)[:, None, None]
    claims = []
    for index, level in enumerate(anchors.levels):
        (left, right), (top, bottom) = sides = [
            (points[:, 0, 0] - boxes[:, axis, None], boxes[:, axis + 2, None] - points[:, 0, 0])
            for axis, points in enumerate((level.xs, level.ys))
        ]
        radius = FCOS_CENTRE_RADIUS * level.stride if centre_sampling else math.inf
        columns, rows = (
            (low > 0) & (high > 0) & ((low - high).abs() < 2 * radius) for low, high in sides
        )
        inside = rows[:, :, None] & columns[:, None]
        reach = top.maximum(bottom)[:, :, None].maximum(left.maximum(right)[:, None])
        fits = inside & (reach >= FCOS_RANGES[index]) & (reach <= FCOS_RANGES[index + 1])
        claims.append(torch.where(fits, smallness, -math.inf).flatten(1).max(0))
    strengths, which = zip(*claims, strict=True)
    return torch.cat(strengths), torch.cat(which)


ATSS_CANDIDATES = 9


def match_atss(anchors: Anchors, boxes: Tensor, size: Size) -> Tensor:
    """Of each level's nearest anchors, those inside the box with an IoU of at least mean + std."""
    best, which = _strongest(lambda group: _atss_claims(anchors, group, size), boxes)
    return torch.where(anchors.present(size), torch.where(best >= 0, which, NEGATIVE), IGNORED)


def _atss_claims(anchors: Anchors, boxes: Tensor, size: Size) -> tuple[Tensor, Tensor]:
    centres = centres_and_sizes(boxes)[0]
    nearest = []
    for level in anchors.levels:
        rows, columns = level.cells_within(size)
        dy = level.ys[:rows, 0].mean(1) - centres[:, 1, None]
        dx = level.xs[:columns, 0].mean(1) - centres[:, 0, None]
        distances = (dx[:, None].square() + dy[:, :, None].square()).flatten(1)
        cells = distances.topk(min(ATSS_CANDIDATES, rows * columns), largest=False).indices
        nearest.append(level.first + cells // columns * len(level.xs) + cells % columns)
    candidates = torch.cat(nearest, 1)
    ious = anchors.iou(boxes).gather(1, candidates)
    points = centres_and_sizes(anchors.boxes[candidates])[0]
    chosen = ious >= ious.mean(1, keepdim=True) + ious.std(1, keepdim=True)
    chosen &= distances_to_sides(points, boxes[:, None]).amin(2) > 0.01
    claims = ious.new_full((len(boxes), len(anchors.boxes)), -1)
    return claims.scatter_(1, candidates, torch.where(chosen, ious, -1)).max(0)
