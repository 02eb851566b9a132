"""Images and their annotations, resized and padded into one batch."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from fastheads.core.precision import compute_dtype

PAD_MULTIPLE = 32
CANVAS_STEP = 4 / 3  # of the sides of shared canvases. Photographs of 4:3 and 16:9 fit exactly
LONGEST_SIDE = 1 << 20  # of a resized image in an exported model
Size = tuple[int, int]
Side = TypeVar("Side", int, Tensor)


def on_device(values: Sequence[object], like: Tensor) -> Tensor:
    """Numbers as a full-precision tensor beside `like`, without waiting for the device."""
    dtype = compute_dtype(like.dtype)
    if torch.compiler.is_compiling():  # a constant: a CUDA graph cannot hold a copy from the host
        return torch.tensor(values, dtype=dtype, device=like.device)
    return _send(torch.tensor(values, dtype=dtype, device="cpu"), like.device)


def _send(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy to the host must be waited for, and one from it need not."""
    return tensor.to(device, non_blocking=device.type != "cpu")


def padded(side: Side) -> Side:
    """Rounded up to a whole number of the backbone's coarsest cells."""
    return (side + PAD_MULTIPLE - 1) // PAD_MULTIPLE * PAD_MULTIPLE


def resized_size(sizes: Tensor, min_size: int, max_size: int) -> Tensor:
    """For `[B, 2]` sizes. It is on tensors so that an exported model rounds just as this does."""
    sizes = sizes.double()
    short, long = sizes.amin(1, keepdim=True), sizes.amax(1, keepdim=True)
    # Dividing a plain number by a tensor would round twice.
    scale = (torch.full_like(short, min_size) / short).minimum(
        torch.full_like(long, max_size) / long
    )
    return (sizes * scale + 0.5).long().clamp(min=1)


def shared_side(side: int, min_size: int, max_size: int) -> int:
    """The least of `min_size` times a power of `CANVAS_STEP` that holds `side`, once padded."""
    power = math.floor(math.log(side / min_size, CANVAS_STEP))
    while (shared := padded(round(min_size * CANVAS_STEP**power))) < side:
        power += 1
    return max(side, min(shared, padded(max_size)))


class Batch(NamedTuple):
    pixels: Tensor  # [B, 3, H, W], normalised, with zeros below and to the right of each image
    sizes: Tensor  # [B, 2]: height and width after resizing
    scales: Tensor  # [B, 4]: resized over original, for x, y, x, y

    @staticmethod
    def of(
        images: Sequence[Tensor],
        min_size: int,
        max_size: int,
        mean: Tensor,
        std: Tensor,
        shared_canvas: bool = False,
    ) -> "Batch":
        """With `shared_canvas`, it is padded to one of a few sizes rather than to the least."""
        _check_images(images)
        originals = torch.stack([_size_of(image) for image in images])
        sizes = resized_size(originals, min_size, max_size)
        canvas = [PAD_MULTIPLE * n for n in _read_sides(padded(sizes.amax(0)) // PAD_MULTIPLE)]
        if shared_canvas:
            canvas = [shared_side(side, min_size, max_size) for side in canvas]
        placed = [
            _place(image, _read_sides(size), canvas, mean, std)
            for image, size in zip(images, sizes, strict=True)
        ]
        dtype = compute_dtype(mean.dtype)
        scales = (sizes.to(dtype) / originals.to(dtype)).flip(1).repeat(1, 2)
        pixels = torch.stack(placed).permute(0, 3, 1, 2)
        return Batch(pixels, _send(sizes, mean.device), _send(scales, mean.device))


def _check_images(images: Sequence[Tensor]) -> None:
    if len(images) == 0:
        raise ValueError("images must not be empty")
    for index, image in enumerate(images):
        if (
            image.dim() != 3
            or image.shape[0] != 3
            or 0 in image.shape
            or not image.is_floating_point()
        ):
            raise ValueError(
                f"images[{index}] must be [3, H, W] floats from 0 to 1, "
                f"got {image.dtype} {list(image.shape)}"
            )


def _size_of(image: Tensor) -> Tensor:
    """Side by side, since `torch.tensor` would fix a symbolic size at its example's value."""
    return torch.cat([torch.full((1,), side, device="cpu") for side in image.shape[1:]])


def _read_sides(sides: Tensor) -> list[Any]:
    """In an export they are symbols, whose range the exporter must be told."""
    values = sides.tolist()
    if torch.compiler.is_exporting():
        for value in values:
            torch.sym_constrain_range(value, min=1, max=LONGEST_SIDE)
    return values


def _place(image: Tensor, size: list[int], canvas: list[int], mean: Tensor, std: Tensor) -> Tensor:
    """Resized, normalised and padded, as `[H, W, 3]`."""
    if torch.compiler.is_exporting() or list(image.shape[1:]) != size:
        image = F.interpolate(image[None], size, mode="bilinear")[0]
    image = ((image.to(mean.device) - mean) / std).to(mean.dtype)
    return F.pad(image.permute(1, 2, 0), (0, 0, 0, canvas[1] - size[1], 0, canvas[0] - size[0]))


class Truth(NamedTuple):
    """Annotations in resized pixels. Padding comes last, with a box of zeros and the label -1."""

    boxes: Tensor  # [B, G, 4]
    labels: Tensor  # [B, G]

    @staticmethod
    def of(
        targets: Sequence[Mapping[str, Tensor]] | None, batch: Batch, num_classes: int
    ) -> "Truth":
        """It has at least one row."""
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
        corners = [target["boxes"].reshape(-1, 4).to(batch.scales.dtype) for target in targets]
        classes = [target["labels"].to(corners[0].device, torch.int64) for target in targets]
        _check_values(corners, classes, num_classes)
        rows = max(1, *map(len, classes))
        images = [Truth(*image).with_rows(rows) for image in zip(corners, classes, strict=True)]
        boxes, labels = (
            _send(torch.stack(parts), batch.scales.device) for parts in zip(*images, strict=True)
        )
        return Truth(boxes * batch.scales[:, None], labels)

    def with_rows(self, rows: int) -> "Truth":
        """Padded to this many."""
        more = rows - self.labels.shape[-1]
        return Truth(F.pad(self.boxes, (0, 0, 0, more)), F.pad(self.labels, (0, more), value=-1))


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
