"""Non-maximum suppression."""

import torch
from torch import Tensor

from fastheads.core.precision import compute_dtype
from fastheads.families.suppression import NmsCall


def nms(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    *,
    labels: Tensor | None = None,
    max_kept: int | None = None,
) -> Tensor:
    """Keeps each list's best box, drops those of its label that overlap it too much, and repeats."""
    width = scores.shape[1] if max_kept is None else max_kept
    kept = torch.full((len(scores), width), -1, device=boxes.device)
    for row, corners in enumerate(boxes.detach().to(compute_dtype(boxes.dtype))):
        order = scores[row].argsort(descending=True, stable=True)
        order = order[scores[row, order] > -torch.inf]
        areas = (corners[:, 2] - corners[:, 0]) * (corners[:, 3] - corners[:, 1])
        for place in range(width):
            if len(order) == 0:
                break
            best, order = order[0], order[1:]
            kept[row, place] = best
            low, high = (
                corners[order, :2].maximum(corners[best, :2]),
                corners[order, 2:].minimum(corners[best, 2:]),
            )
            shared = (high - low).clamp(min=0).prod(1)
            # A float32 IoU is compared with the threshold as it was given, not as float32.
            goes = (shared / (areas[best] + areas[order] - shared)).cpu().double() > iou_threshold
            goes = goes.to(order.device)
            order = order[
                ~(goes if labels is None else goes & (labels[row, order] == labels[row, best]))
            ]
    return kept


def evaluate(call: NmsCall) -> list[Tensor]:
    return [
        nms(call.boxes, call.scores, call.iou_threshold, labels=call.labels, max_kept=call.max_kept)
    ]
