"""Non-maximum suppression."""

import math

import torch
from torch import Tensor

from fastheads.backends import choice
from fastheads.families.suppression import FAMILY, NmsCall
from fastheads.ops import checks
from fastheads.ops.checks import check_range, check_tensor
from fastheads.ops.library import define


def nms(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    *,
    labels: Tensor | None = None,
    max_kept: int | None = None,
) -> Tensor:
    """Greedy non-maximum suppression on a batch of lists, with an output of fixed shape.

    A box goes if its IoU with a better one that stays is over `iou_threshold`. Of equal scores, the
    lower index is the better. The survivors are exactly those of torchvision on a CPU, with half
    inputs compared in float32.

    Args:
        boxes: `[B, N, 4]` corners x1, y1, x2, y2, in any order.
        scores: `[B, N]`. A score of -inf or NaN marks padding, which is never kept.
        labels: `[B, N]` integers. Boxes suppress only those of their own label.
        max_kept: the most to keep from each list.

    Returns:
        `[B, max_kept or N]` int64 indices by falling score, padded with -1.
    """
    return _nms(boxes, scores, iou_threshold, labels, max_kept, choice.name)


def _allocate(call: NmsCall) -> list[Tensor]:
    boxes = call.boxes
    check_tensor("boxes", boxes, ("B", "N", 4), checks.FLOATS)
    batch, length, _ = boxes.shape
    check_tensor("scores", call.scores, (batch, length), checks.FLOATS, boxes.device)
    check_tensor("labels", call.labels, (batch, length), checks.INTEGERS, boxes.device)
    if math.isnan(call.iou_threshold):
        raise RuntimeError("iou_threshold must be a number, got nan")
    if isinstance(length, int):  # a symbolic length is checked when it is known
        check_range("the number of boxes in a list", length, 0)
    if call.max_kept is not None:
        check_range("max_kept", call.max_kept, 0)
    width = length if call.max_kept is None else call.max_kept
    return [boxes.new_empty(batch, width, dtype=torch.int64)]


_nms = define(
    "nms",
    FAMILY,
    "Tensor boxes, Tensor scores, float iou_threshold, Tensor? labels, int? max_kept",
    NmsCall,
    _allocate,
)
