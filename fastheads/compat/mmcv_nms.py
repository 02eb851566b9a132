"""mmcv's `nms` and `batched_nms`, which `fastheads.compat.mmcv` exports."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastheads.compat import shared

Array = Tensor | np.ndarray

# The op allocates `max_kept` places, and configs give a huge `max_num` to mean no limit.
LARGEST_EARLY_STOP = 10_000


def nms(
    boxes: Array,
    scores: Array,
    iou_threshold: float | None = None,
    offset: int = 0,
    score_threshold: float = 0,
    max_num: int = -1,
    *,
    iou_thr: float | None = None,
) -> tuple[Array, Array]:
    """Non-maximum suppression on `[N, 4]` boxes.

    Args:
        iou_threshold: a box goes if its IoU with a better one is over this. `iou_thr` is mmcv's
            older name for it.
        offset: 0 or 1, which is added to each width and height.
        score_threshold: if positive, boxes that score no more than this go first.
        max_num: if positive, the most to keep.

    Returns:
        The survivors as `[K, 5]` rows of box and score, and their indices, by falling score. They
        are NumPy arrays if `boxes` is one.
    """
    if not (isinstance(boxes, Array) and isinstance(scores, Array)):
        raise AssertionError("boxes and scores must be tensors or NumPy arrays")
    settings = iou_threshold, offset, score_threshold, max_num, iou_thr
    rows, kept = _suppress(torch.as_tensor(boxes), torch.as_tensor(scores), None, *settings)
    return (rows.numpy(), kept.numpy()) if isinstance(boxes, np.ndarray) else (rows, kept)


def batched_nms(
    boxes: Tensor,
    scores: Tensor,
    idxs: Tensor,
    nms_cfg: Mapping[str, Any] | None,
    class_agnostic: bool = False,
) -> tuple[Tensor, Tensor]:
    """`nms` in which a box suppresses only those with its value of `idxs`.

    Args:
        nms_cfg: the arguments of `nms`, and perhaps `type` (which must be `"nms"`),
            `class_agnostic` and `split_thr`. With None, the boxes are only sorted.
        class_agnostic: ignore `idxs`. As in mmcv, this holds only for fewer than `split_thr`
            boxes, which is 10,000 by default.
    """
    if nms_cfg is None:
        return _with_rows(boxes, scores, scores.argsort(descending=True))
    settings = dict(nms_cfg)
    kind = settings.pop("type", "nms")
    if getattr(kind, "__name__", kind) != "nms":
        raise ValueError(f"the type of nms_cfg must be 'nms', got {kind!r}: it has no kernel")
    is_split = len(boxes) >= settings.pop("split_thr", 10_000)
    ignores_labels = settings.pop("class_agnostic", class_agnostic) and not is_split
    return _suppress(boxes, scores, None if ignores_labels else idxs, **settings)


def _suppress(
    boxes: Tensor,
    scores: Tensor,
    labels: Tensor | None,
    iou_threshold: float | None = None,
    offset: int = 0,
    score_threshold: float = 0,
    max_num: int = -1,
    iou_thr: float | None = None,
) -> tuple[Tensor, Tensor]:
    threshold = iou_thr if iou_threshold is None else iou_threshold
    if threshold is None:
        raise TypeError("nms needs an iou_threshold")
    shared.check_columns("boxes", boxes, 4)
    if len(scores) != len(boxes):
        raise AssertionError(f"there are {len(boxes)} boxes, but {len(scores)} scores")
    if offset not in (0, 1):
        raise AssertionError(f"offset must be 0 or 1, got {offset}")
    corners = boxes + torch.tensor([0, 0, 1, 1.0], device=boxes.device) if offset else boxes
    # mmcv's kernels take the threshold as a float32, so an IoU of exactly 3/10 is not over 0.3.
    settings = float(np.float32(threshold)), max_num if 0 < max_num <= LARGEST_EARLY_STOP else None
    if score_threshold > 0:
        (chosen,) = torch.where(scores > score_threshold)
        labels = None if labels is None else labels[chosen]
        kept = chosen[shared.nms(corners[chosen], scores[chosen], labels, *settings)]
    else:
        kept = shared.nms(corners, scores, labels, *settings)
    return _with_rows(boxes, scores, kept[:max_num] if max_num > 0 else kept)


def _with_rows(boxes: Tensor, scores: Tensor, kept: Tensor) -> tuple[Tensor, Tensor]:
    return torch.cat([boxes[kept], scores[kept, None]], 1), kept
