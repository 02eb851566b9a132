"""The second stage of an R-CNN: one box head, or a cascade of them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.models.resnet import Bottleneck
from torchvision.ops import Conv2dNormActivation

from fastheads.core.rois import levels_by_size, rescale_rois
from fastheads.models.batch import Batch, Truth
from fastheads.models.boxes import DeltaCoder, Detections, Selection, take
from fastheads.models.losses import Losses, widen
from fastheads.models.matching import IGNORED, NEGATIVE, best_overlaps
from fastheads.models.rpn import Proposals
from fastheads.models.sampling import Sampler
from fastheads.nn import EGCA, CODHHead, PyramidRoIAlign
from fastheads.nn.parameters import reset_normal


class ConvBranch(nn.Module):
    """Double-Head's regression features, from RoIs enlarged after their level is picked."""

    ENLARGEMENT = 1.3

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.pool = PyramidRoIAlign()
        self.conv1 = Conv2dNormActivation(channels, channels, 3)
        self.conv2, self.shortcut = (
            Conv2dNormActivation(channels, width, 1, activation_layer=None) for _ in range(2)
        )
        self.blocks = nn.Sequential(*(Bottleneck(width, width // 4) for _ in range(4)))
        for layer in (self.conv1[0], self.conv2[0], self.shortcut[0]):
            nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")

    def forward(self, features: Sequence[Tensor], rois: Tensor, gate: Tensor | None) -> Tensor:
        levels = levels_by_size(rois, len(features))
        x = self.pool(features, rescale_rois(rois, self.ENLARGEMENT), levels=levels, gate=gate)
        x = x.contiguous(memory_format=torch.channels_last)
        return self.blocks((self.conv2(self.conv1(x)) + self.shortcut(x)).relu_()).mean((2, 3))


class StageSettings(NamedTuple):
    iou: float  # from which a RoI is a positive
    coder: DeltaCoder
    box_loss: Callable[[Tensor], Tensor]
    weight: float


class Stage(nn.Module):
    """Gives each RoI logits, the background's last, and `[R, boxes, 4]` deltas."""

    def __init__(
        self,
        head: CODHHead,
        classes: int,
        boxes: int,
        settings: StageSettings,
        branch: ConvBranch | None = None,
    ) -> None:
        super().__init__()
        self.head, self.branch, self.settings = head, branch, settings
        self.cls, self.reg = nn.Linear(head.width, classes + 1), nn.Linear(head.width, 4 * boxes)
        reset_normal(0.01, self.cls)
        reset_normal(0.001, self.reg)

    def forward(
        self, features: Sequence[Tensor], rois: Tensor, counts: Tensor, gate: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        for_cls, for_reg = self.head(features, rois, counts=counts, gate=gate)
        if self.branch is not None:
            for_reg = self.branch(features, rois, gate)
        return widen(self.cls(for_cls)), widen(self.reg(for_reg)).unflatten(1, (-1, 4))


def _rois(boxes: Tensor, images: Tensor) -> Tensor:
    return torch.cat([images[:, None].to(boxes), boxes], 1)


def _of_class(deltas: Tensor, rows: Tensor, labels: Tensor) -> Tensor:
    """A stage with one box for all classes gives it for every label."""
    return deltas[rows, labels.clamp(max=deltas.shape[1] - 1)]


class RoIHeads(nn.Module):
    """The stages of a cascade have one box for all classes, and share the gate."""

    def __init__(
        self, stages: Sequence[Stage], sampler: Sampler, egca: EGCA | None, selection: Selection
    ) -> None:
        super().__init__()
        self.stages = nn.ModuleList(stages)
        self.sampler, self.egca, self.selection = sampler, egca, selection

    def forward(
        self, features: Sequence[Tensor], proposals: Proposals, batch: Batch, truth: Truth | None
    ) -> Losses | list[Detections]:
        gate = None if self.egca is None else self.egca(features, batch.sizes)
        if truth is None:
            return self._detect(features, proposals, batch, gate)
        losses: Losses = {}
        for number, stage in enumerate(self.stages):
            stage_losses, proposals = self._train(stage, features, proposals, batch, truth, gate)
            prefix = f"s{number}." if len(self.stages) > 1 else ""
            losses |= {prefix + name: loss for name, loss in stage_losses.items()}
        return losses

    def _train(
        self,
        stage: Any,
        features: Sequence[Tensor],
        proposals: Proposals,
        batch: Batch,
        truth: Truth,
        gate: Tensor | None,
    ) -> tuple[Losses, Proposals]:
        """A stage's losses, and its refined boxes for the next one."""
        iou, coder, box_loss, weight = stage.settings
        candidates = torch.cat([truth.boxes, proposals.boxes], 1)
        ious, matches = best_overlaps(candidates, truth.boxes)
        matches = torch.where(ious >= iou, matches, NEGATIVE)
        matches = torch.where(torch.cat([truth.labels >= 0, proposals.used], 1), matches, IGNORED)
        indices, used, positive = self.sampler(matches, ious)

        slots = used.nonzero(as_tuple=True)
        images, positive, boxes = slots[0], positive[slots], take(candidates, indices)[slots]
        matched = matches.gather(1, indices)[slots].clamp(min=0)
        logits, deltas = stage(features, _rois(boxes, images), used.sum(1), gate)
        labels = torch.where(positive, truth.labels[images, matched], logits.shape[1] - 1)
        deltas = _of_class(deltas, torch.arange(len(labels), device=labels.device), labels)
        errors = deltas - coder.encode(boxes, truth.boxes[images, matched])
        share = weight / max(len(labels), 1)
        losses = {
            "loss_cls": share * F.cross_entropy(logits, labels, reduction="sum"),
            "loss_bbox": share * box_loss(torch.where(positive[:, None], errors, 0)),
        }
        refined = candidates.new_zeros(*used.shape, 4)
        refined[slots] = batch.clip(coder.decode(boxes, deltas.detach()), images)
        return losses, Proposals(refined, used & (indices >= truth.boxes.shape[1]))

    def _detect(
        self, features: Sequence[Tensor], proposals: Proposals, batch: Batch, gate: Tensor | None
    ) -> list[Detections]:
        slots = proposals.used.nonzero(as_tuple=True)
        images, boxes, all_logits = slots[0], proposals.boxes[slots], []
        stage: Any
        for stage in self.stages:
            logits, deltas = stage(features, _rois(boxes, images), proposals.used.sum(1), gate)
            all_logits.append(logits)
            if stage is not self.stages[-1]:
                boxes = batch.clip(stage.settings.coder.decode(boxes, deltas[:, 0]), images)
        scores = torch.stack(all_logits).mean(0).softmax(1)[:, :-1]
        rows, labels = (scores > self.selection.score_threshold).nonzero(as_tuple=True)
        boxes = stage.settings.coder.decode(boxes[rows], _of_class(deltas, rows, labels))
        images = images[rows]
        return self.selection(
            images, len(batch.sizes), batch.clip(boxes, images), scores[rows, labels], labels
        )
