"""The region proposal network."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastheads import ops
from fastheads.models.anchors import AnchorGrid, Anchors
from fastheads.models.batch import Truth
from fastheads.models.boxes import DeltaCoder, clip, has_area, rows_of
from fastheads.models.losses import Losses, l1_loss, widen
from fastheads.models.matching import MaxIoU
from fastheads.models.padding import at_most, take, top
from fastheads.models.sampling import Sampler
from fastheads.nn.parameters import reset_normal

NMS_THRESHOLD = 0.7


class Budget(NamedTuple):
    candidates: int  # of each level, before NMS
    proposals: int  # of each image, after it


class Proposals(NamedTuple):
    boxes: Tensor  # [B, N, 4]
    used: Tensor  # [B, N]


class RPN(nn.Module):
    def __init__(
        self,
        channels: int,
        anchor_scale: float,
        matcher: MaxIoU,
        sampler: Sampler,
        beta: float,
        train: Budget,
        test: Budget,
    ) -> None:
        super().__init__()
        self.grid, self.coder = (
            AnchorGrid((4, 8, 16, 32, 64), (anchor_scale,), (0.5, 1, 2)),
            DeltaCoder(),
        )
        self.matcher, self.sampler, self.beta = matcher, sampler, beta
        self.train_budget, self.test_budget = train, test
        self.conv = nn.Conv2d(channels, channels, 3, padding=1)
        self.cls = nn.Conv2d(channels, self.grid.per_cell, 1)
        self.reg = nn.Conv2d(channels, 4 * self.grid.per_cell, 1)
        reset_normal(0.01, self.conv, self.cls, self.reg)

    def forward(
        self, features: Sequence[Tensor], sizes: Tensor, truth: Truth | None
    ) -> tuple[Proposals, Losses]:
        anchors = self.grid(features)
        # The losses come first: autocast keeps a weight's first cast, even one made under no_grad.
        losses = {} if truth is None else self._losses(features, anchors, sizes, truth)
        with torch.no_grad():
            levels = [
                self._predict(rows_of(self.conv(maps), maps.shape[1])).flatten(1, 2)
                for maps in features
            ]
            budget = self.test_budget if truth is None else self.train_budget
            proposals = self._propose(levels, anchors, sizes, budget)
        return proposals, losses

    def _predict(self, convolved: Tensor) -> Tensor:
        """`[..., C]` to `[..., anchor, 5]`: a logit, then four deltas."""
        hidden = convolved.relu_()
        logits, deltas = (
            F.linear(hidden, layer.weight.flatten(1), layer.bias) for layer in (self.cls, self.reg)
        )
        return widen(torch.cat([logits[..., None], deltas.unflatten(-1, (-1, 4))], -1))

    def _predict_at(self, features: Sequence[Tensor], anchors: Anchors, indices: Tensor) -> Tensor:
        """The predictions for `[B, K]` anchors, from their 3x3 neighbourhoods alone.

        The loss touches a few hundred anchors of an image, so differentiating only these spares the
        dense convolution's backward pass.
        """
        cells, shapes = indices // self.grid.per_cell, indices % self.grid.per_cell
        images = torch.arange(indices.shape[0], device=indices.device)[:, None, None]
        taps = torch.arange(9, device=indices.device)
        patches = torch.zeros((), dtype=features[0].dtype, device=indices.device)
        for maps, level in zip(features, anchors.levels, strict=True):
            height, width = maps.shape[2:]
            cell = (cells - level.first // self.grid.per_cell)[..., None]
            y, x = cell // width + taps // 3 - 1, cell % width + taps % 3 - 1
            here = (
                (cell >= 0)
                & (cell < height * width)
                & (y >= 0)
                & (y < height)
                & (x >= 0)
                & (x < width)
            )
            # Wrapping spreads the unused reads over the map, so that backward has no hot spot.
            places = (images * height + y % height) * width + x % width
            values = rows_of(maps, maps.shape[1]).flatten(0, 1).index_select(0, places.flatten())
            patches = torch.addcmul(
                patches, values.unflatten(0, places.shape), here[..., None].to(values)
            )
        weight = self.conv.weight.permute(0, 2, 3, 1).flatten(1)
        rows = self._predict(F.linear(patches.flatten(2), weight, self.conv.bias))
        return rows.take_along_dim(shapes[..., None, None], 2)[:, :, 0]

    def _propose(
        self, levels: list[Tensor], anchors: Anchors, sizes: Tensor, budget: Budget
    ) -> Proposals:
        """From each level's `[B, N, 5]` predictions. NMS gets a list for each image and level."""
        length = at_most(budget.candidates, levels[0].shape[1])
        logits, deltas, chosen = [], [], []
        for rows, level in zip(levels, anchors.levels, strict=True):
            best, places = top(rows[..., 0], length)
            logits.append(best)
            deltas.append(take(rows[..., 1:], places))
            chosen.append(level.first + places)
        boxes = self.coder.decode(anchors.boxes[torch.cat(chosen, 1)], torch.cat(deltas, 1))
        boxes = clip(boxes, sizes)
        scores = torch.where(has_area(boxes), torch.cat(logits, 1), -torch.inf)

        most = min(budget.proposals, length)
        kept = ops.nms(
            boxes.reshape(-1, length, 4), scores.reshape(-1, length), NMS_THRESHOLD, max_kept=most
        ).view(boxes.shape[0], len(levels), most)
        starts = torch.arange(0, len(levels) * length, length, device=kept.device)[:, None]
        survivors = (starts + kept.clamp(min=0)).flatten(1)
        scores = torch.where(kept.flatten(1) >= 0, take(scores, survivors), -torch.inf)
        best, places = scores.topk(min(budget.proposals, len(levels) * most))
        used = best > -torch.inf
        boxes = take(boxes, take(survivors, places))
        return Proposals(torch.where(used[..., None], boxes, 0), used)

    def _losses(
        self, features: Sequence[Tensor], anchors: Anchors, sizes: Tensor, truth: Truth
    ) -> Losses:
        matches = self.matcher(anchors, truth.boxes, sizes)
        indices, used, positive = self.sampler(matches)
        count = (positive.sum(1).clamp(min=1) + (used & ~positive).sum(1).clamp(min=1)).sum()
        rows = self._predict_at(features, anchors, indices)
        objectness = F.binary_cross_entropy_with_logits(
            rows[..., 0], positive.to(rows), used.to(rows), reduction="sum"
        )
        boxes = take(truth.boxes, matches.gather(1, indices).clamp(min=0))
        errors = rows[..., 1:] - self.coder.encode(anchors.boxes[indices], boxes)
        regression = l1_loss(torch.where(positive[..., None], errors, 0), self.beta)
        return {"loss_rpn_cls": objectness / count, "loss_rpn_bbox": regression / count}
