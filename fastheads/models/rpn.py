"""The region proposal network."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torchvision.ops import batched_nms

from fastheads.models.anchors import AnchorGrid, Anchors
from fastheads.models.batch import Batch, Truth
from fastheads.models.boxes import DeltaCoder, has_area, rows_of, take
from fastheads.models.losses import Losses, l1_loss, widen
from fastheads.models.matching import MaxIoU, match_batch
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
        self, features: Sequence[Tensor], batch: Batch, truth: Truth | None
    ) -> tuple[Proposals, Losses]:
        anchors = self.grid(features)
        # The losses come first: autocast keeps a weight's first cast, even one made under no_grad.
        losses = {} if truth is None else self._losses(features, anchors, batch, truth)
        with torch.no_grad():
            rows = torch.cat(
                [self._predict(rows_of(self.conv(maps), maps.shape[1])) for maps in features], 1
            )
            rows = rows.flatten(1, 2)
            proposals = self._propose(rows[..., 0], rows[..., 1:], anchors, batch)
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
        images = torch.arange(len(indices), device=indices.device)[:, None, None]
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

    def _propose(self, logits: Tensor, deltas: Tensor, anchors: Anchors, batch: Batch) -> Proposals:
        budget = self.train_budget if self.training else self.test_budget
        tops = [
            part.topk(min(budget.candidates, part.shape[1])).indices + level.first
            for level, part in zip(anchors.levels, logits.split(anchors.counts, 1), strict=True)
        ]
        chosen = torch.cat(tops, 1)
        levels = torch.cat([torch.full_like(top, level) for level, top in enumerate(tops)], 1)
        boxes = batch.clip(self.coder.decode(anchors.boxes[chosen], take(deltas, chosen)))
        # Boxes of no area sort last and suppress nothing. Dropping them would wait for the device.
        usable = has_area(boxes)
        boxes = torch.where(usable[..., None], boxes, 0)
        scores = torch.where(usable, logits.gather(1, chosen), -torch.inf)
        kept = [
            corners[batched_nms(corners, *ranking, NMS_THRESHOLD)[: budget.proposals]]
            for corners, *ranking in zip(boxes, scores, levels, strict=True)
        ]
        padded = pad_sequence(kept, batch_first=True)
        return Proposals(padded, has_area(padded))

    def _losses(
        self, features: Sequence[Tensor], anchors: Anchors, batch: Batch, truth: Truth
    ) -> Losses:
        matches = match_batch(self.matcher, anchors, truth, batch)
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
