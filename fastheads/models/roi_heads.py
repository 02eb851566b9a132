"""The second stage of an R-CNN: one box head, or a cascade of them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastheads.models.batch import Truth
from fastheads.models.boxes import DeltaCoder, PaddedDetections, Selection, clip
from fastheads.models.conv_branch import ConvBranch
from fastheads.models.losses import Losses, widen
from fastheads.models.matching import IGNORED, NEGATIVE, best_overlaps
from fastheads.models.padding import Packing, take
from fastheads.models.rpn import Proposals
from fastheads.models.sampling import Sampler
from fastheads.nn import EGCA, CODHHead
from fastheads.nn.parameters import reset_normal


class StageSettings(NamedTuple):
    iou: float  # from which a RoI is a positive
    coder: DeltaCoder
    box_loss: Callable[[Tensor], Tensor]
    weight: float


class Stage(nn.Module):
    """Gives `[B, K]` proposals logits, the background's last, and `[B, K, boxes, 4]` deltas."""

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
        self, features: Sequence[Tensor], proposals: Proposals, gate: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        boxes, used = proposals
        packing = Packing.of(used)
        images = torch.arange(used.shape[0], dtype=boxes.dtype, device=boxes.device)
        # Padding gets a box of no size, which costs nothing to pool.
        columns = images[:, None, None].expand(*used.shape, 1), boxes.where(used[..., None], 0)
        rois = torch.cat(columns, 2).flatten(0, 1).index_select(0, packing.slots)
        for_cls, for_reg = self.head(features, rois, counts=packing.counts, gate=gate)
        if self.branch is not None:
            for_reg = self.branch(features, rois, gate, packing.is_real)
        logits = packing.unpack(widen(self.cls(for_cls)))
        return logits, packing.unpack(widen(self.reg(for_reg))).unflatten(2, (-1, 4))


def _of_classes(deltas: Tensor, labels: Tensor) -> Tensor:
    """For `[B, K, L]` labels. A stage with one box for all classes gives it for every label."""
    return deltas.gather(2, labels.clamp(max=deltas.shape[2] - 1)[..., None].expand(-1, -1, -1, 4))


class RoIHeads(nn.Module):
    """The stages of a cascade have one box for all classes, and share the gate."""

    def __init__(
        self, stages: Sequence[Stage], sampler: Sampler, egca: EGCA | None, selection: Selection
    ) -> None:
        super().__init__()
        self.stages = nn.ModuleList(stages)
        self.sampler, self.egca, self.selection = sampler, egca, selection

    def forward(
        self, features: Sequence[Tensor], proposals: Proposals, sizes: Tensor, truth: Truth | None
    ) -> Losses | PaddedDetections:
        gate = None if self.egca is None else self.egca(features, sizes)
        if truth is None:
            return self._detect(features, proposals, sizes, gate)
        losses: Losses = {}
        for number, stage in enumerate(self.stages):
            stage_losses, proposals = self._train(stage, features, proposals, sizes, truth, gate)
            prefix = f"s{number}." if len(self.stages) > 1 else ""
            losses.update({prefix + name: loss for name, loss in stage_losses.items()})
        return losses

    def _train(
        self,
        stage: Any,
        features: Sequence[Tensor],
        proposals: Proposals,
        sizes: Tensor,
        truth: Truth,
        gate: Tensor | None,
    ) -> tuple[Losses, Proposals]:
        """A stage's losses, and its refined boxes for the next one."""
        iou, coder, box_loss, weight = stage.settings
        candidates = torch.cat([truth.boxes, proposals.boxes], 1)
        ious, matches = best_overlaps(candidates.detach(), truth.boxes.detach())
        matches = torch.where(ious >= iou, matches, NEGATIVE)
        matches = torch.where(torch.cat([truth.labels >= 0, proposals.used], 1), matches, IGNORED)
        indices, used, positive = self.sampler(matches, ious)

        boxes, matched = take(candidates, indices), take(matches, indices).clamp(min=0)
        logits, deltas = stage(features, Proposals(boxes, used), gate)
        labels = torch.where(positive, take(truth.labels, matched), logits.shape[2] - 1)
        deltas = _of_classes(deltas, labels[..., None])[:, :, 0]
        errors = deltas - coder.encode(boxes, take(truth.boxes, matched))
        entropies = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
        count = used.sum().clamp(min=1)
        losses = {
            "loss_cls": weight * entropies.where(used.flatten(), 0).sum() / count,
            "loss_bbox": weight * box_loss(errors.where(positive[..., None], 0)) / count,
        }
        refined = clip(coder.decode(boxes, deltas.detach()), sizes)
        return losses, Proposals(refined, used & (indices >= truth.boxes.shape[1]))

    def _detect(
        self, features: Sequence[Tensor], proposals: Proposals, sizes: Tensor, gate: Tensor | None
    ) -> PaddedDetections:
        (boxes, used), all_logits = proposals, []
        stage: Any
        for number, stage in enumerate(self.stages, 1):
            logits, deltas = stage(features, Proposals(boxes, used), gate)
            all_logits.append(logits)
            if number < len(self.stages):
                boxes = clip(stage.settings.coder.decode(boxes, deltas[:, :, 0]), sizes)
        scores = torch.stack(all_logits).mean(0).softmax(2)[..., :-1]
        threshold, classes = self.selection.score_threshold, scores.shape[2]
        # A RoI's scores sum to 1, so no more than this many of them can pass the threshold.
        scores, labels = scores.topk(int(1 / threshold) + 1 if threshold * classes > 1 else classes)
        boxes = stage.settings.coder.decode(boxes[:, :, None], _of_classes(deltas, labels))
        eligible = (scores > threshold) & used[..., None]
        return self.selection(
            clip(boxes.flatten(1, 2), sizes),
            scores.flatten(1),
            labels.flatten(1),
            eligible.flatten(1),
        )
