"""The region proposal network."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from fastheads.models.anchors import AnchorGrid, Anchors
from fastheads.models.batch import Batch, Truth
from fastheads.models.boxes import DeltaCoder, Selection, has_area, rows_of, take
from fastheads.models.losses import Losses, l1_loss, widen
from fastheads.models.matching import MaxIoU, match_batch
from fastheads.models.sampling import Sampler
from fastheads.nn.parameters import reset_normal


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
        matcher: MaxIoU,
        sampler: Sampler,
        beta: float,
        train: Budget,
        test: Budget,
    ) -> None:
        super().__init__()
        self.grid, self.coder = AnchorGrid((4, 8, 16, 32, 64), (8,), (0.5, 1, 2)), DeltaCoder()
        self.matcher, self.sampler, self.beta = matcher, sampler, beta
        self.train_budget, self.test_budget = train, test
        self.conv = nn.Conv2d(channels, channels, 3, padding=1)
        self.cls = nn.Conv2d(channels, self.grid.per_cell, 1)
        self.reg = nn.Conv2d(channels, 4 * self.grid.per_cell, 1)
        reset_normal(0.01, self.conv, self.cls, self.reg)

    def forward(
        self, features: Sequence[Tensor], batch: Batch, truth: Truth | None
    ) -> tuple[Proposals, Losses]:
        # As one convolution, the two predictors read the hidden maps once, in backward too.
        weight, bias = map(
            torch.cat, zip(self.cls.parameters(), self.reg.parameters(), strict=True)
        )
        both = [widen(F.conv2d(self.conv(maps).relu_(), weight, bias)) for maps in features]
        split = self.grid.per_cell
        logits = torch.cat([rows_of(maps[:, :split], 1) for maps in both], 1)[..., 0]
        deltas = torch.cat([rows_of(maps[:, split:], 4) for maps in both], 1)
        anchors = self.grid(features)
        proposals = self._propose(logits.detach(), deltas.detach(), anchors, batch)
        return proposals, {} if truth is None else self._losses(
            logits, deltas, anchors, batch, truth
        )

    def _propose(self, logits: Tensor, deltas: Tensor, anchors: Anchors, batch: Batch) -> Proposals:
        budget = self.train_budget if self.training else self.test_budget
        tops = [
            part.topk(min(budget.candidates, part.shape[1])).indices + level.first
            for level, part in zip(anchors.levels, logits.split(anchors.counts, 1), strict=True)
        ]
        chosen = torch.cat(tops, 1)
        levels = torch.cat([torch.full_like(top, level) for level, top in enumerate(tops)], 1)
        boxes = batch.clip(self.coder.decode(anchors.boxes[chosen], take(deltas, chosen)))
        kept = has_area(boxes).nonzero(as_tuple=True)
        select = Selection(nms_threshold=0.7, max_detections=budget.proposals)
        found = select(
            kept[0], len(boxes), boxes[kept], logits.gather(1, chosen)[kept], levels[kept]
        )
        padded = pad_sequence([image["boxes"] for image in found], batch_first=True)
        return Proposals(padded, has_area(padded))

    def _losses(
        self, logits: Tensor, deltas: Tensor, anchors: Anchors, batch: Batch, truth: Truth
    ) -> Losses:
        matches = match_batch(self.matcher, anchors, truth, batch)
        indices, used, positive = self.sampler(matches)
        count = (positive.sum(1).clamp(min=1) + (used & ~positive).sum(1).clamp(min=1)).sum()
        objectness = F.binary_cross_entropy_with_logits(
            logits.gather(1, indices), positive.to(logits), used.to(logits), reduction="sum"
        )
        boxes = take(truth.boxes, matches.gather(1, indices).clamp(min=0))
        errors = take(deltas, indices) - self.coder.encode(anchors.boxes[indices], boxes)
        regression = l1_loss(torch.where(positive[..., None], errors, 0), self.beta)
        return {"loss_rpn_cls": objectness / count, "loss_rpn_bbox": regression / count}
