"""Anchors on a pyramid's cells, in the order of level, row, column and shape."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fastheads.models.batch import Size, on_device, padded_size


@dataclass
class Level:
    """An anchor's x extent depends only on its column and shape, and its y extent on its row."""

    stride: int
    xs: Tensor  # [W, A, 2]
    ys: Tensor  # [H, A, 2]
    first: int  # the index of its first anchor

    def cells_within(self, size: Size) -> Size:
        """The rows and columns that an image of `size` would have in a batch of its own."""
        height, width = padded_size(size)
        return -(-height // self.stride), -(-width // self.stride)


@dataclass
class Anchors:
    levels: list[Level]
    boxes: Tensor  # [N, 4]

    @property
    def counts(self) -> list[int]:
        return [len(level.ys) * level.xs[..., 0].numel() for level in self.levels]

    def present(self, size: Size) -> Tensor:
        """`[N]`: False over the padding that only the rest of the batch caused."""
        present = torch.zeros(len(self.boxes), dtype=torch.bool, device=self.boxes.device)
        for level, part in zip(self.levels, present.split(self.counts), strict=True):
            rows, columns = level.cells_within(size)
            part.view(len(level.ys), len(level.xs), -1)[:rows, :columns] = True
        return present

    def iou(self, boxes: Tensor) -> Tensor:
        """`[G, N]`. Overlaps along x and y are found apart, which saves most of the work."""
        overlaps = boxes.new_empty(len(boxes), len(self.boxes))
        for level, part in zip(self.levels, overlaps.split(self.counts, 1), strict=True):
            wide, tall = _overlap(boxes[:, 0::2], level.xs), _overlap(boxes[:, 1::2], level.ys)
            torch.mul(
                wide[:, None],
                tall[:, :, None],
                out=part.unflatten(1, (len(level.ys), len(level.xs), -1)),
            )
        return overlaps.div_((_areas(boxes)[:, None] + _areas(self.boxes)).sub_(overlaps))


def _overlap(spans: Tensor, others: Tensor) -> Tensor:
    low, high = spans[:, None, None].unbind(-1)
    return (high.minimum(others[..., 1]) - low.maximum(others[..., 0])).clamp(min=0)


def _areas(boxes: Tensor) -> Tensor:
    return (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])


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
        ratio, scale = on_device(list(itertools.product(self.ratios, self.scales)), features[0]).T
        sides = on_device([-0.5, 0.5], features[0])
        levels, boxes, first = [], [], 0
        for maps, stride in zip(features, self.strides, strict=True):
            ys, xs = (
                ((torch.arange(cells, device=maps.device) + self.centre) * stride)[:, None, None]
                + (stride * stretch * scale)[:, None] * sides
                for cells, stretch in zip(
                    maps.shape[2:], (ratio.sqrt(), 1 / ratio.sqrt()), strict=True
                )
            )
            levels.append(Level(stride, xs, ys, first))
            boxes.append(
                torch.stack(torch.broadcast_tensors(xs[None], ys[:, None]), -1).view(-1, 4)
            )
            first += len(boxes[-1])
        return Anchors(levels, torch.cat(boxes))
