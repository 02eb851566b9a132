"""Box regression targets, and turning scored boxes into detections."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torchvision.ops import batched_nms

MAX_LOG_SCALE = math.log(1000 / 16)
Detections = dict[str, Tensor]


def centres_and_sizes(boxes: Tensor) -> tuple[Tensor, Tensor]:
    return (boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2]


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
    return (boxes[..., 2:] > boxes[..., :2]).all(-1)


@dataclass
class Selection:
    """Which candidates become detections."""

    score_threshold: float = 0.05
    nms_threshold: float = 0.5
    max_detections: int = 100

    def __call__(
        self, images: Tensor, batch_size: int, boxes: Tensor, scores: Tensor, labels: Tensor
    ) -> list[Detections]:
        """NMS within each image and label. The candidates are in the order of their `images`."""
        counts = (images == torch.arange(batch_size, device=images.device)[:, None]).sum(1).tolist()
        parts = zip(boxes.split(counts), scores.split(counts), labels.split(counts), strict=True)
        return [self._of_image(*part) for part in parts]

    def _of_image(self, boxes: Tensor, scores: Tensor, labels: Tensor) -> Detections:
        kept = batched_nms(boxes, scores, labels, self.nms_threshold)[: self.max_detections]
        return {"boxes": boxes[kept], "labels": labels[kept], "scores": scores[kept]}


def rows_of(maps: Tensor, width: int) -> Tensor:
    """`[B, A * width, H, W]` as `[B, H * W * A, width]`."""
    return maps.permute(0, 2, 3, 1).reshape(len(maps), -1, width)


def take(rows: Tensor, indices: Tensor) -> Tensor:
    """`rows[b, indices[b, k]]`, for `[B, N, ...]` rows."""
    return rows[torch.arange(len(rows), device=rows.device)[:, None], indices]
