"""The losses that torch and torchvision lack, or compute with more passes than they need."""

import math

import torch
import torch.distributed
import torch.nn.functional as F
from torch import Tensor

from fastheads.core.precision import compute_dtype

Losses = dict[str, Tensor]


def widen(tensor: Tensor) -> Tensor:
    return tensor.to(compute_dtype(tensor.dtype))


def mean_over_ranks(value: Tensor) -> Tensor:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        value = value / torch.distributed.get_world_size()
        torch.distributed.all_reduce(value)
    return value


def focal_loss(logits: Tensor, counted: Tensor, labels: Tensor) -> Tensor:
    """Summed, with alpha 0.25 and gamma 2, over the `counted` rows of `[B, N, C]` logits.

    `labels` has each row's class, or -1. Taking every logit as a negative and then correcting one
    in a row needs no one-hot targets, and a third of the passes.
    """

    def as_negative(values: Tensor) -> Tensor:
        return F.softplus(values) * values.sigmoid().square()

    true_logits = logits.gather(2, labels.clamp(min=0)[..., None])[..., 0]
    correction = 0.25 * as_negative(-true_logits) - 0.75 * as_negative(true_logits)
    negatives = as_negative(logits).sum(2).where(counted, 0)
    return 0.75 * negatives.sum() + correction.where(labels >= 0, 0).sum()


def l1_loss(errors: Tensor, beta: float = 0.0) -> Tensor:
    """Summed, and quadratic below `beta`."""
    return F.smooth_l1_loss(errors, torch.zeros_like(errors), reduction="sum", beta=beta)


def balanced_l1_loss(errors: Tensor) -> Tensor:
    """Libra R-CNN's, summed, with alpha 0.5, gamma 1.5 and beta 1."""
    alpha, gamma = 0.5, 1.5
    b, size = math.expm1(gamma / alpha), errors.abs()
    inlier = alpha / b * (b * size + 1) * torch.log1p(b * size) - alpha * size
    return torch.where(size < 1, inlier, gamma * size + gamma / b - alpha).sum()


def log_iou_loss(distances: Tensor, targets: Tensor) -> Tensor:
    """For each pair of boxes around one point, given as its distances to their four sides."""

    def area(sides: Tensor) -> Tensor:
        return (sides[:, 0] + sides[:, 2]) * (sides[:, 1] + sides[:, 3])

    overlap = area(distances.minimum(targets))
    return -(overlap / (area(distances) + area(targets) - overlap)).clamp(min=1e-6).log()


def giou_loss(boxes: Tensor, targets: Tensor) -> Tensor:
    """For each pair. torchvision's indexes by a mask, which would wait for a GPU ten times."""

    def area(low: Tensor, high: Tensor) -> Tensor:
        width, height = (high - low).clamp(min=0).unbind(1)
        return width * height

    (low, high), (target_low, target_high) = boxes.split(2, 1), targets.split(2, 1)
    overlap = area(low.maximum(target_low), high.minimum(target_high))
    union = area(low, high) + area(target_low, target_high) - overlap
    hull = area(low.minimum(target_low), high.maximum(target_high))
    return 1 - overlap / union.clamp(min=1e-6) + (hull - union) / hull.clamp(min=1e-6)
