"""Images and their annotations, resized and padded into one batch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fastheads.core.precision import compute_dtype

PAD_MULTIPLE = 32
Size = tuple[int, int]


def on_device(values: Sequence[object], like: Tensor) -> Tensor:
    """Numbers as a full-precision tensor beside `like`, without waiting for the device."""
    return torch.tensor(values, dtype=compute_dtype(like.dtype), device="cpu").to(
        like.device, non_blocking=True
    )


def padded_size(size: Size) -> Size:
    return -(-size[0] // PAD_MULTIPLE) * PAD_MULTIPLE, -(-size[1] // PAD_MULTIPLE) * PAD_MULTIPLE


def resized_size(size: Size, min_size: int, max_size: int) -> Size:
    scale = min(min_size / min(size), max_size / max(size))
    return max(1, int(size[0] * scale + 0.5)), max(1, int(size[1] * scale + 0.5))


@dataclass
class Batch:
    pixels: Tensor
    sizes: list[Size]  # after resizing
    limits: Tensor  # [B, 4]: width, height, width, height
    scales: Tensor  # [B, 4]: resized over original, for x, y, x, y

    @staticmethod
    def of(
        images: Sequence[Tensor], min_size: int, max_size: int, mean: Tensor, std: Tensor
    ) -> "Batch":
        if len(images) == 0:
            raise ValueError("images must not be empty")
        for index, image in enumerate(images):
            if (
                image.dim() != 3
                or image.shape[0] != 3
                or not image.numel()
                or not image.is_floating_point()
            ):
                raise ValueError(
                    f"images[{index}] must be [3, H, W] floats from 0 to 1, "
                    f"got {image.dtype} {list(image.shape)}"
                )
        originals = [(image.shape[1], image.shape[2]) for image in images]
        sizes = [resized_size(size, min_size, max_size) for size in originals]
        canvas = padded_size((max(size[0] for size in sizes), max(size[1] for size in sizes)))
        pixels = mean.new_zeros(len(images), *canvas, 3).permute(0, 3, 1, 2)
        for slot, (image, size) in enumerate(zip(images, sizes, strict=True)):
            if image.shape[1:] != size:
                image = F.interpolate(image[None], size, mode="bilinear")[0]
            pixels[slot, :, : size[0], : size[1]] = (image - mean) / std
        limits = on_device([size[::-1] * 2 for size in sizes], pixels)
        return Batch(
            pixels,
            sizes,
            limits,
            limits / on_device([size[::-1] * 2 for size in originals], pixels),
        )

    def clip(self, boxes: Tensor, images: Tensor | None = None) -> Tensor:
        """`[B, N, 4]` boxes, or `[N, 4]` boxes with the index of each one's image."""
        return boxes.clamp(min=0).minimum(
            self.limits[:, None] if images is None else self.limits[images]
        )


class Truth(NamedTuple):
    """Annotations in resized pixels. Each image has at least one row; padding has the label -1."""

    boxes: Tensor  # [B, G, 4]
    labels: Tensor  # [B, G]
    counts: list[int]

    @staticmethod
    def of(
        targets: Sequence[Mapping[str, Tensor]] | None, batch: Batch, num_classes: int
    ) -> "Truth":
        if targets is None or len(targets) != len(batch.sizes):
            raise ValueError("in training mode, targets must have an entry for each image")
        for index, target in enumerate(targets):
            boxes, labels = target["boxes"], target["labels"]
            if labels.dim() != 1 or (
                boxes.numel() + labels.numel() > 0 and boxes.shape != (len(labels), 4)
            ):
                raise ValueError(
                    f"targets[{index}] must have boxes [N, 4] and labels [N], "
                    f"got {list(boxes.shape)} and {list(labels.shape)}"
                )
        # Checked and padded where they are, so that targets on the CPU never wait for a GPU.
        rows = [target["boxes"].reshape(-1, 4).to(batch.scales.dtype) for target in targets]
        classes = [target["labels"].to(rows[0].device, torch.int64) for target in targets]
        _check_values(rows, classes, num_classes)
        boxes, labels = (
            pad_sequence([*parts, parts[0].new_zeros(1, *parts[0].shape[1:])], True, fill)[:-1].to(
                batch.scales.device, non_blocking=not batch.scales.is_cpu
            )
            for parts, fill in ((rows, 0), (classes, -1))
        )
        return Truth(boxes * batch.scales[:, None], labels, [len(row) for row in rows])

    def of_image(self, image: int) -> Tensor:
        return self.boxes[image, : self.counts[image]]


def _check_values(boxes: list[Tensor], labels: list[Tensor], num_classes: int) -> None:
    corners, classes = torch.cat(boxes), torch.cat(labels)
    right = (corners[:, 2:] > corners[:, :2]).all(1) & corners.isfinite().all(1)
    right &= (classes >= 0) & (classes < num_classes)
    if not right.all():
        row = int((~right).nonzero()[0])
        image = [index for index, rows in enumerate(boxes) for _ in range(len(rows))][row]
        raise ValueError(
            f"targets[{image}] has the box {corners[row].tolist()} with label {int(classes[row])}; boxes "
            f"need x2 > x1 and y2 > y1, and labels run from 0 to {num_classes - 1}"
        )
