"""The heads of RetinaNet, FCOS and ATSS."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastheads.models import matching
from fastheads.models.anchors import AnchorGrid, Anchors
from fastheads.models.batch import Truth
from fastheads.models.boxes import (
    DeltaCoder,
    PaddedDetections,
    Selection,
    centres_and_sizes,
    clip,
    distances_to_sides,
    has_area,
    rows_of,
)
from fastheads.models.losses import (
    Losses,
    focal_loss,
    giou_loss,
    l1_loss,
    log_iou_loss,
    mean_over_ranks,
    widen,
)
from fastheads.models.padding import at_most, is_free_to_read, take, top
from fastheads.nn.parameters import reset_normal

STRIDES = (8, 16, 32, 64, 128)
PRIOR = 0.01


class Positives(NamedTuple):
    """Rows that include every positive anchor of the batch.

    The others have a box and predictions that keep each loss finite, for `is_real` to drop.
    """

    anchors: Tensor
    boxes: Tensor
    regression: Tensor
    centerness: Tensor  # logits, `[N, 0]` for a head that has none
    is_real: Tensor

    @staticmethod
    def of(
        anchors: Tensor, matches: Tensor, boxes: Tensor, regression: Tensor, centerness: Tensor
    ) -> "Positives":
        positive = matches >= 0
        if is_free_to_read(matches):  # most anchors need no row then
            rows = top(positive.float(), int(positive.sum(1).max()))[1]
            anchors, matches, positive = anchors[rows], take(matches, rows), take(positive, rows)
            regression, centerness = take(regression, rows), take(centerness, rows)
        around = torch.cat([anchors[..., :2] - 1, anchors[..., 2:] + 1], -1)
        boxes = take(boxes, matches.clamp(min=0)).where(positive[..., None], around)
        regression = regression.where(positive[..., None], 0)
        columns = anchors.expand_as(boxes), boxes, regression, centerness, positive
        return Positives(*(column.flatten(0, 1) for column in columns))


def group_count(channels: int) -> int:
    return math.gcd(32, channels, max(channels // 8, 1))


def _tower(channels: int, norm: bool) -> nn.Sequential:
    layers = []
    for _ in range(4):
        conv = nn.Conv2d(channels, channels, 3, padding=1, bias=not norm)
        reset_normal(0.01, conv)
        norms = [nn.GroupNorm(group_count(channels), channels)] if norm else []
        layers.append(nn.Sequential(conv, *norms, nn.ReLU(inplace=True)))
    return nn.Sequential(*layers)


class DenseHead(nn.Module):
    """A classification tower and a regression tower, shared by all levels.

    `centerness` names the tower that predicts it, if any. Such a head also has group norms, and a
    learned scale on each level's regression.
    """

    matcher: matching.Matcher
    centerness: str | None

    def __init__(
        self,
        channels: int,
        classes: int,
        selection: Selection,
        candidates: int,
        *,
        grid: AnchorGrid,
    ) -> None:
        super().__init__()
        self.grid = grid
        self.classes, self.selection, self.candidates = classes, selection, candidates
        self.cls_tower, self.reg_tower = (_tower(channels, bool(self.centerness)) for _ in range(2))
        self.cls = nn.Conv2d(channels, self.grid.per_cell * classes, 3, padding=1)
        self.reg = nn.Conv2d(channels, self.grid.per_cell * 4, 3, padding=1)
        reset_normal(0.01, self.cls, self.reg)
        nn.init.constant_(self.cls.get_parameter("bias"), math.log(PRIOR / (1 - PRIOR)))
        if self.centerness:
            self.centre = nn.Conv2d(channels, 1, 3, padding=1)
            reset_normal(0.01, self.centre)
            self.scales = nn.Parameter(torch.ones(len(STRIDES)))

    def decode(self, anchors: Tensor, regression: Tensor) -> Tensor:
        raise NotImplementedError

    def losses(self, focal: Tensor, positives: Positives, per_image: Tensor) -> Losses:
        """From the summed focal loss, the positives, and each image's number of them."""
        raise NotImplementedError

    def forward(
        self,
        for_cls: Sequence[Tensor],
        for_reg: Sequence[Tensor],
        sizes: Tensor,
        truth: Truth | None,
    ) -> Losses | PaddedDetections:
        levels = [
            self._predict(i, *maps) for i, maps in enumerate(zip(for_cls, for_reg, strict=True))
        ]
        logits, regression, centerness = zip(*levels, strict=True)
        rest = torch.cat(regression, 1), torch.cat(centerness, 1), self.grid(for_cls), sizes
        return self._detect(logits, *rest) if truth is None else self._train(logits, *rest, truth)

    def _predict(
        self, level: int, for_cls: Tensor, for_reg: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        towers = {"cls": self.cls_tower(for_cls), "reg": self.reg_tower(for_reg)}
        logits = rows_of(widen(self.cls(towers["cls"])), self.classes)
        regression = rows_of(widen(self.reg(towers["reg"])), 4)
        if not self.centerness:
            return logits, regression, regression[..., :0].detach()
        centerness = rows_of(widen(self.centre(towers[self.centerness])), 1)
        return logits, regression * self.scales[level], centerness

    def _train(
        self,
        levels: Sequence[Tensor],
        regression: Tensor,
        centerness: Tensor,
        anchors: Anchors,
        sizes: Tensor,
        truth: Truth,
    ) -> Losses:
        matches = self.matcher(anchors, truth.boxes, sizes)
        labels = take(truth.labels, matches.clamp(min=0)).where(matches >= 0, -1)
        focal = focal_loss(torch.cat(list(levels), 1), matches != matching.IGNORED, labels)
        positives = Positives.of(anchors.boxes, matches, truth.boxes, regression, centerness)
        return self.losses(focal, positives, (matches >= 0).sum(1).to(focal))

    def _detect(
        self,
        levels: Sequence[Tensor],
        regression: Tensor,
        centerness: Tensor,
        anchors: Anchors,
        sizes: Tensor,
    ) -> PaddedDetections:
        tops = [
            self._best(logits, level.first)
            for logits, level in zip(levels, anchors.levels, strict=True)
        ]
        scores, rows, labels = (torch.cat(part, 1) for part in zip(*tops, strict=True))
        boxes = clip(self.decode(anchors.boxes[rows], take(regression, rows)), sizes)
        eligible = (scores > self.selection.score_threshold) & has_area(boxes)
        if self.centerness:
            scores = scores * take(centerness[..., 0], rows).sigmoid()
        return self.selection(boxes, scores, labels, eligible)

    def _best(self, logits: Tensor, first: int) -> tuple[Tensor, Tensor, Tensor]:
        """A level's top scores, with their anchors and labels. They all lie in its top anchors."""
        peaks, rows = top(logits.amax(2), at_most(self.candidates, logits.shape[1]))
        shortlist = take(logits, rows)
        if torch.compiler.is_compiling():  # only a symbolic size makes `top` pad
            shortlist = shortlist.where(peaks[..., None] > -torch.inf, -torch.inf)
        shortlist = shortlist.flatten(1)
        best, places = shortlist.topk(min(self.candidates, shortlist.shape[1]))
        return best.sigmoid(), first + take(rows, places // self.classes), places % self.classes


def _centerness_losses(
    focal: Tensor, positives: Positives, count: Tensor, box_losses: Tensor, least_weight: float
) -> Losses:
    sides = distances_to_sides(centres_and_sizes(positives.anchors)[0], positives.boxes)
    near, far = sides[:, :2].minimum(sides[:, 2:]), sides[:, :2].maximum(sides[:, 2:])
    across, down = (near / far).unbind(1)
    targets = (across * down).sqrt().where(positives.is_real, 0)
    count, weight = mean_over_ranks(torch.stack([count, targets.sum()]))
    centerness = F.binary_cross_entropy_with_logits(
        positives.centerness[:, 0], targets, positives.is_real.to(targets), reduction="sum"
    )
    return {
        "loss_cls": focal / count.clamp(min=1),
        "loss_bbox": (box_losses * targets).sum() / weight.clamp(min=least_weight),
        "loss_centerness": centerness / count.clamp(min=1),
    }


class RetinaHead(DenseHead):
    matcher = matching.MaxIoU(0.5, 0.4, 0.0)
    centerness = None

    def __init__(self, *common: Any, anchor_scale: float) -> None:
        scales = [anchor_scale * 2 ** (i / 3) for i in range(3)]
        super().__init__(*common, grid=AnchorGrid(STRIDES, scales, (0.5, 1, 2)))

    def decode(self, anchors: Tensor, regression: Tensor) -> Tensor:
        return DeltaCoder().decode(anchors, regression)

    def losses(self, focal: Tensor, positives: Positives, per_image: Tensor) -> Losses:
        errors = positives.regression - DeltaCoder().encode(positives.anchors, positives.boxes)
        errors = errors.where(positives.is_real[:, None], 0)
        count = per_image.clamp(min=1).sum()
        return {"loss_cls": focal / count, "loss_bbox": l1_loss(errors) / count}


class FCOSHead(DenseHead):
    centerness = "cls"
    # In pixels. From one pixel, a short run would spend an epoch growing its boxes.
    FIRST_DISTANCE = 20

    def __init__(self, *common: Any, centre_sampling: bool) -> None:
        points = AnchorGrid(STRIDES, (0,), centre=0.5)  # anchors of no size
        super().__init__(*common, grid=points)
        self.matcher = functools.partial(matching.match_fcos, centre_sampling=centre_sampling)
        nn.init.constant_(self.reg.get_parameter("bias"), math.log(self.FIRST_DISTANCE))

    def decode(self, anchors: Tensor, regression: Tensor) -> Tensor:
        distances = regression.exp()
        return anchors + torch.cat([-distances[..., :2], distances[..., 2:]], -1)

    def losses(self, focal: Tensor, positives: Positives, per_image: Tensor) -> Losses:
        targets = distances_to_sides(positives.anchors[:, :2], positives.boxes)
        box_losses = log_iou_loss(positives.regression.exp(), targets)
        return _centerness_losses(focal, positives, per_image.sum(), box_losses, 1e-6)


class ATSSHead(DenseHead):
    matcher = staticmethod(matching.match_atss)
    centerness = "reg"

    def __init__(self, *common: Any, anchor_scale: float) -> None:
        super().__init__(*common, grid=AnchorGrid(STRIDES, (anchor_scale,)))

    def decode(self, anchors: Tensor, regression: Tensor) -> Tensor:
        return DeltaCoder(0.1, 0.2).decode(anchors, regression)

    def losses(self, focal: Tensor, positives: Positives, per_image: Tensor) -> Losses:
        boxes = self.decode(positives.anchors, positives.regression)
        box_losses = 2 * giou_loss(boxes, positives.boxes)
        return _centerness_losses(focal, positives, per_image.clamp(min=1).sum(), box_losses, 1)
