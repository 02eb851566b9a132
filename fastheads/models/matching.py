"""Matching anchors, points or proposals to the annotated boxes, for a whole batch at once.

A match is the index of a box, or NEGATIVE, or IGNORED. A box of zeros is padding: nothing overlaps
it or lies within it, so no rule needs a mask.

A table of every box against every anchor could take gigabytes, so the boxes go through in groups.
Each such loop is inside an op of its own. A compiled graph calls that op without looking into it,
and so serves any number of boxes.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torchvision.ops import box_iou

from fastheads.models.anchors import Anchors
from fastheads.models.boxes import areas, centres_and_sizes, distances_to_sides
from fastheads.models.padding import is_free_to_read

NEGATIVE, IGNORED = -1, -2
# The entries in a group's table. A CPU is fastest within its cache, and a GPU with few launches.
CPU_TABLE, GPU_TABLE = 1 << 22, 1 << 26
LEAST_GROUP = 8

# Takes the anchors, `[B, G, 4]` boxes and `[B, 2]` image sizes, and gives `[B, N]` matches.
Matcher = Callable[[Anchors, Tensor, Tensor], Tensor]
Images = Tensor | slice  # an index into the batch


def _groups(boxes: Tensor, anchor_count: int) -> Iterator[tuple[Images, int, Tensor]]:
    """The images that may have boxes in a group, the index of its first box, and its boxes."""
    entries = CPU_TABLE if boxes.is_cpu else GPU_TABLE
    size = max(LEAST_GROUP, entries // (len(boxes) * anchor_count))
    for first in range(0, boxes.shape[1], size):
        group = boxes[:, first : first + size]
        if not is_free_to_read(group) or (occupied := group.flatten(1).any(1)).all():
            yield slice(None), first, group
        elif occupied.any():
            yield occupied.nonzero()[:, 0], first, group[occupied]


class _Claims:
    """For each anchor, the first box with the best claim to it so far, and how good that is."""

    def __init__(self, boxes: Tensor, anchor_count: int, least: float = -math.inf) -> None:
        self.strength = boxes.new_full((len(boxes), anchor_count), least)
        self.box = torch.zeros_like(self.strength)  # floats, which a CPU selects faster

    def offer(self, images: Images, strength: Tensor, box: Tensor) -> None:
        held = self.strength[images]
        self.box[images] = torch.where(strength > held, box, self.box[images])
        self.strength[images] = held.maximum(strength)

    def matches(self, usable: Tensor) -> Tensor:
        claimed = torch.where(self.strength > -math.inf, self.box, NEGATIVE)
        return torch.where(usable, claimed, IGNORED).long()


def _rule_as_op(rule: Callable[..., Tensor]) -> Any:
    """For a rule that takes the boxes and a `[B, N]` mask of the usable anchors first."""
    op = torch.library.custom_op(f"fastheads_models::{rule.__name__}", rule, mutates_args=())
    op.register_fake(lambda boxes, usable, *rest: usable.new_empty(usable.shape, dtype=torch.int64))
    return op


def _spans(anchors: Anchors) -> tuple[list[Tensor], list[Tensor]]:
    return [level.xs for level in anchors.levels], [level.ys for level in anchors.levels]


def highest_ious(proposals: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
    """For `[B, N, 4]` proposals, the highest IoU with `[B, G, 4]` boxes, and that box's index."""
    claims = _Claims(boxes, proposals.shape[1], least=0)
    for images, first, group in _groups(boxes, 8 * proposals.shape[1]):  # box_iou's eight tables
        ious, box = box_iou(proposals[images], group).nan_to_num(0).max(2)
        claims.offer(images, ious, first + box)
    return claims.strength, claims.box.long()


best_overlaps = torch.library.custom_op(
    "fastheads_models::highest_ious", highest_ious, mutates_args=()
)


@best_overlaps.register_fake
def _(proposals: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
    return boxes.new_empty(proposals.shape[:2]), boxes.new_empty(proposals.shape[:2]).long()


@dataclass
class MaxIoU:
    """Each box also gets its best anchors, if their IoU is above `rescue`."""

    positive: float
    negative: float
    rescue: float
    inside_only: bool = False  # ignore the anchors that cross the image's border

    def __call__(self, anchors: Anchors, boxes: Tensor, sizes: Tensor) -> Tensor:
        usable = anchors.present(sizes)
        if self.inside_only:
            x1, y1, x2, y2 = anchors.boxes.unbind(1)
            usable = usable & (x1 >= 0) & (y1 >= 0) & (x2 < sizes[:, 1:]) & (y2 < sizes[:, :1])
        thresholds = self.positive, self.negative, self.rescue
        return _max_iou_op(boxes, usable, areas(anchors.boxes), *_spans(anchors), *thresholds)


def max_iou_rule(
    boxes: Tensor,
    usable: Tensor,
    anchor_areas: Tensor,
    xs: list[Tensor],
    ys: list[Tensor],
    positive: float,
    negative: float,
    rescue: float,
) -> Tensor:
    """Boxes are numbered from 1 in floats, since reductions that give indices are far slower."""
    claims = _Claims(boxes, len(anchor_areas))
    rescuer = torch.zeros_like(claims.box)  # the number of the last box that rescues an anchor
    weights = usable[:, None].to(boxes.dtype)
    for images, first, group in _groups(boxes, len(anchor_areas)):
        overlaps = _overlaps_with_grid(group, xs, ys, len(anchor_areas))
        unions = (areas(group)[..., None] + anchor_areas).sub_(overlaps)
        ious = overlaps.div_(unions).mul_(weights[images])
        best, end = ious.amax(1), first + group.shape[1]
        numbers = torch.arange(first + 1, end + 1, dtype=ious.dtype, device=ious.device)[:, None]
        is_best = torch.eq(ious, best[:, None], out=unions)
        claims.offer(images, best, first + end - is_best.mul_(numbers.flip(0)).amax(1))
        peaks = ious.amax(2, keepdim=True)
        rescuing = torch.where((peaks >= rescue) & (peaks > 0), numbers, 0)
        rescuer[images] = rescuer[images].maximum(ious.eq_(peaks).mul_(rescuing).amax(1))
    unmatched = torch.where(claims.strength < negative, NEGATIVE, IGNORED)
    matches = torch.where(claims.strength >= positive, claims.box, unmatched)
    return torch.where(usable, torch.where(rescuer > 0, rescuer - 1, matches), IGNORED).long()


def _overlaps_with_grid(boxes: Tensor, xs: list[Tensor], ys: list[Tensor], count: int) -> Tensor:
    """`[B, G, N]` areas. Overlaps along x and y are found apart, which saves most of the work."""
    overlaps, first = boxes.new_empty(*boxes.shape[:2], count), 0
    x_spans, y_spans = boxes[:, :, None, None, 0::2], boxes[:, :, None, None, 1::2]
    widths = _overlap(x_spans, torch.cat(xs)).split([len(columns) for columns in xs], 2)
    heights = _overlap(y_spans, torch.cat(ys)).split([len(rows) for rows in ys], 2)
    for wide, tall in zip(widths, heights, strict=True):
        shape = tall.shape[2], *wide.shape[2:]
        part = overlaps.narrow(2, first, math.prod(shape))
        torch.mul(wide[:, :, None], tall[:, :, :, None], out=part.unflatten(2, shape))
        first += part.shape[2]
    return overlaps


def _overlap(spans: Tensor, others: Tensor) -> Tensor:
    """The length that `[..., 2]` intervals share."""
    low, high = spans[..., 0].maximum(others[..., 0]), spans[..., 1].minimum(others[..., 1])
    return (high - low).clamp(min=0)


FCOS_RANGES = (-1, 64, 128, 256, 512, math.inf)
FCOS_CENTRE_RADIUS = 1.5  # strides


def match_fcos(anchors: Anchors, boxes: Tensor, sizes: Tensor, centre_sampling: bool) -> Tensor:
    """The smallest box around a point whose furthest side is within its level's range.

    With `centre_sampling`, the point must also be near that box's centre. As in mmdetection, points
    count wherever the least canvas of the whole batch reaches.
    """
    usable = anchors.present(sizes.amax(0, keepdim=True).expand_as(sizes))
    radius = FCOS_CENTRE_RADIUS if centre_sampling else math.inf
    strides = [level.stride for level in anchors.levels]
    return _fcos_op(boxes, usable, *_spans(anchors), strides, radius)


def fcos_rule(
    boxes: Tensor,
    usable: Tensor,
    xs: list[Tensor],
    ys: list[Tensor],
    strides: list[int],
    radius: float,
) -> Tensor:
    claims = _Claims(boxes, usable.shape[1])
    for images, first, group in _groups(boxes, usable.shape[1]):
        smallness, levels = -areas(group)[..., None, None], []
        for index, stride in enumerate(strides):
            columns, reach_x = _fcos_axis(group[..., 0::2], xs[index][:, 0, 0], radius * stride)
            rows, reach_y = _fcos_axis(group[..., 1::2], ys[index][:, 0, 0], radius * stride)
            reach = reach_y[..., None].maximum(reach_x[:, :, None])
            fits = rows[..., None] & columns[:, :, None]
            fits &= (reach >= FCOS_RANGES[index]) & (reach <= FCOS_RANGES[index + 1])
            levels.append(torch.where(fits, smallness, -math.inf).flatten(2))
        strength, box = torch.cat(levels, 2).max(1)
        claims.offer(images, strength, first + box)
    return claims.matches(usable)


def _fcos_axis(spans: Tensor, points: Tensor, radius: float) -> tuple[Tensor, Tensor]:
    """Whether each point is inside each span and near its middle, and how far the further end is."""
    low, high = points - spans[..., :1], spans[..., 1:] - points
    return (low > 0) & (high > 0) & ((low - high).abs() < 2 * radius), low.maximum(high)


ATSS_CANDIDATES = 9


def match_atss(anchors: Anchors, boxes: Tensor, sizes: Tensor) -> Tensor:
    """Of each level's nearest anchors, those inside the box with an IoU of at least mean + std."""
    return _atss_op(boxes, anchors.present(sizes), anchors.boxes, *_spans(anchors))


def atss_rule(
    boxes: Tensor, usable: Tensor, anchors: Tensor, xs: list[Tensor], ys: list[Tensor]
) -> Tensor:
    claims = _Claims(boxes, len(anchors))
    for images, first, group in _groups(boxes, len(anchors)):
        candidates, is_real = _nearest_anchors(group, usable[images], xs, ys)
        near, box = anchors[candidates], group[:, :, None]
        width, height = (_overlap(box[..., axis::2], near[..., axis::2]) for axis in (0, 1))
        ious = width * height / (areas(box) + areas(near) - width * height)
        ious = torch.where(is_real, ious, torch.nan)
        mean, count = ious.nanmean(2, keepdim=True), is_real.sum(2, keepdim=True)
        deviation = ((ious - mean).square().nansum(2, keepdim=True) / (count - 1)).sqrt()
        inside = distances_to_sides(centres_and_sizes(near)[0], box).amin(3) > 0.01
        chosen = torch.where(inside & (ious >= mean + deviation), ious, -math.inf)
        table = ious.new_full((*group.shape[:2], len(anchors)), -math.inf)
        strength, which = table.scatter_(2, candidates, chosen).max(1)
        claims.offer(images, strength, first + which)
    return claims.matches(usable)


def _nearest_anchors(
    boxes: Tensor, usable: Tensor, xs: list[Tensor], ys: list[Tensor]
) -> tuple[Tensor, Tensor]:
    """`[B, G, K]` indices, and which of them count: a small image has few on its coarse levels."""
    centres = centres_and_sizes(boxes)[0]
    indices, is_real, first = [], [], 0
    for columns, rows in zip(xs, ys, strict=True):
        dx, dy = columns[:, 0].mean(1) - centres[..., :1], rows[:, 0].mean(1) - centres[..., 1:]
        distances = (dx[:, :, None].square() + dy[..., None].square()).flatten(2)
        cells = distances.shape[2]
        distances.masked_fill_(~usable[:, None, first : first + cells], math.inf)
        nearest = distances.topk(min(ATSS_CANDIDATES, cells), largest=False)
        indices.append(first + nearest.indices)
        is_real.append(nearest.values < math.inf)
        first += cells
    return torch.cat(indices, 2), torch.cat(is_real, 2)


_max_iou_op = _rule_as_op(max_iou_rule)
_fcos_op = _rule_as_op(fcos_rule)
_atss_op = _rule_as_op(atss_rule)
