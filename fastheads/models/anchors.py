"""Anchors on a pyramid's cells, in the order of level, row, column and shape."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fastheads.models.batch import on_device, padded
from fastheads.models.symbolic import refuse_single_cells


@dataclass
class Level:
    """An anchor's x extent depends only on its column and shape, and its y extent on its row."""

    stride: int
    xs: Tensor  # [W, A, 2]
    ys: Tensor  # [H, A, 2]
    first: int  # the index of its first anchor


@dataclass
class Anchors:
    levels: list[Level]
    boxes: Tensor  # [N, 4]

    def present(self, sizes: Tensor) -> Tensor:
        """`[B, N]`: False over the padding that an image would not have in a batch of its own."""
        heights, widths = padded(sizes)[:, :, None].unbind(1)
        parts = []
        for level in self.levels:
            rows, columns = (
                torch.arange(0, len(spans) * level.stride, level.stride, device=sizes.device) < end
                for spans, end in ((level.ys, heights), (level.xs, widths))
            )
            columns = columns[:, None, :, None].expand(-1, -1, -1, level.xs.shape[1])
            parts.append((rows[:, :, None, None] & columns).flatten(1))
        return torch.cat(parts, 1)


@dataclass
class AnchorGrid:
    """Anchors of side `stride * scale`, for each ratio of height to width, at `(index + centre) * stride`."""

    strides: Sequence[int]
    scales: Sequence[float]
    ratios: Sequence[float] = (1.0,)
    centre: float = 0.0

    @property
    def per_cell(self) -> int:
        return len(self.scales) * len(self.ratios)

    def __call__(self, features: Sequence[Tensor]) -> Anchors:
        refuse_single_cells(features[-1], self.strides[-1])
        ratio = on_device([ratio for ratio in self.ratios for _ in self.scales], features[0])
        scale = on_device([scale for _ in self.ratios for scale in self.scales], features[0])
        sides = on_device([-0.5, 0.5], features[0])
        tall, wide = ratio.sqrt(), 1 / ratio.sqrt()
        levels, boxes, first = [], [], 0
        for maps, stride in zip(features, self.strides, strict=True):
            ys, xs = (
                ((torch.arange(cells, device=maps.device) + self.centre) * stride)[:, None, None]
                + (stride * stretch * scale)[:, None] * sides
                for cells, stretch in zip(maps.shape[2:], (tall, wide), strict=True)
            )
            levels.append(Level(stride, xs, ys, first))
            corners = torch.stack(torch.broadcast_tensors(xs[None], ys[:, None]), -1)
            boxes.append(corners.reshape(-1, 4))
            first = first + boxes[-1].shape[0]
        return Anchors(levels, torch.cat(boxes))
