"""Box regression targets, and turning scored boxes into detections."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fastheads import ops
from fastheads.models.padding import at_most, take

MAX_LOG_SCALE = math.log(1000 / 16)
Detections = dict[str, Tensor]


def centres_and_sizes(boxes: Tensor) -> tuple[Tensor, Tensor]:
    return (boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2]


def areas(boxes: Tensor) -> Tensor:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def distances_to_sides(points: Tensor, boxes: Tensor) -> Tensor:
    """Left, top, right and bottom; all positive inside the box."""
    return torch.cat([points - boxes[..., :2], boxes[..., 2:] - points], -1)


def clip(boxes: Tensor, sizes: Tensor) -> Tensor:
    """`[B, N, 4]` boxes, to images of `[B, 2]` heights and widths."""
    height, width = sizes.to(boxes.dtype).unbind(1)
    return boxes.clamp(min=0).minimum(torch.stack([width, height, width, height], 1)[:, None])


class DeltaCoder(NamedTuple):
    """A box as its shift and log scale from a reference box, each over its standard deviation."""

    shift_std: float = 1.0
    scale_std: float = 1.0

    def encode(self, references: Tensor, boxes: Tensor) -> Tensor:
        (origin, unit), (centre, size) = centres_and_sizes(references), centres_and_sizes(boxes)
        return torch.cat(
            [(centre - origin) / unit / self.shift_std, (size / unit).log() / self.scale_std], -1
        )

    def decode(self, references: Tensor, deltas: Tensor) -> Tensor:
        origin, unit = centres_and_sizes(references)
        centre = origin + unit * (deltas[..., :2] * self.shift_std)
        half = (
            unit / 2 * (deltas[..., 2:] * self.scale_std).clamp(-MAX_LOG_SCALE, MAX_LOG_SCALE).exp()
        )
        return torch.cat([centre - half, centre + half], -1)


def has_area(boxes: Tensor) -> Tensor:
    return (boxes[..., 2] > boxes[..., 0]) & (boxes[..., 3] > boxes[..., 1])


class PaddedDetections(NamedTuple):
    """Each image's detections by falling score, and then padding with the label -1."""

    boxes: Tensor  # [B, K, 4]
    labels: Tensor  # [B, K]
    scores: Tensor  # [B, K]

    def as_list(self, scales: Tensor) -> list[Detections]:
        """Copies without the padding, and with each image's boxes divided by its `scales`."""
        counts = (self.labels >= 0).sum(1).tolist()
        return [
            {
                "boxes": self.boxes[image, :count] / scales[image],
                "labels": self.labels[image, :count].clone(),
                "scores": self.scores[image, :count].clone(),
            }
            for image, count in enumerate(counts)
        ]


@dataclass
class Selection:
    """Which candidates become detections."""

    score_threshold: float = 0.05
    nms_threshold: float = 0.5
    max_detections: int = 100

    def __call__(
        self, boxes: Tensor, scores: Tensor, labels: Tensor, eligible: Tensor
    ) -> PaddedDetections:
        """NMS within each image and label, among the `eligible` of `[B, N]` candidates."""
        kept = ops.nms(
            boxes.detach(),
            torch.where(eligible, scores.detach(), -torch.inf),
            self.nms_threshold,
            labels=labels,
            max_kept=at_most(self.max_detections, scores.shape[1]),
        )
        found, kept = kept >= 0, kept.clamp(min=0)
        return PaddedDetections(
            torch.where(found[..., None], take(boxes, kept), 0),
            torch.where(found, take(labels, kept), -1),
            torch.where(found, take(scores, kept), 0),
        )


def rows_of(maps: Tensor, width: int) -> Tensor:
    """`[B, A * width, H, W]` as `[B, H * W * A, width]`."""
    return maps.permute(0, 2, 3, 1).reshape(maps.shape[0], -1, width)
