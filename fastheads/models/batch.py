"""Images and their annotations, resized and padded into one batch."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from fastheads.core.precision import compute_dtype
from fastheads.models import symbolic

PAD_MULTIPLE = 32
CANVAS_STEP = 4 / 3  # of the sides of shared canvases. Photographs of 4:3 and 16:9 fit exactly
Size = tuple[int, int]
Side = TypeVar("Side", int, Tensor)


def on_device(values: Sequence[float], like: Tensor) -> Tensor:
    """Numbers as a full-precision tensor beside `like`, without waiting for the device."""
    dtype = compute_dtype(like.dtype)
    if torch.compiler.is_compiling():  # a CUDA graph cannot hold a copy from the host
        return torch.cat([like.new_full((1,), value, dtype=dtype) for value in values])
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
        originals = torch.stack([symbolic.size_of(image) for image in images])
        sizes = resized_size(originals, min_size, max_size)
        if symbolic.needs_sizes_from_shapes():
            canvas = list(map(padded, symbolic.greatest_resized_size(images, min_size, max_size)))
        else:
            cells = symbolic.read_sides(padded(sizes.amax(0)) // PAD_MULTIPLE)
            canvas = [PAD_MULTIPLE * count for count in cells]
        if shared_canvas:
            canvas = [shared_side(side, min_size, max_size) for side in canvas]
        resized = [
            _resized(image, symbolic.read_sides(size))
            for image, size in zip(images, sizes, strict=True)
        ]
        dtype = compute_dtype(mean.dtype)
        scales = (sizes.to(dtype) / originals.to(dtype)).flip(1).repeat(1, 2)
        pixels = _on_canvas(resized, canvas, mean, std)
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


def _resized(image: Tensor, size: list[int]) -> Tensor:
    if torch.compiler.is_exporting() or list(image.shape[1:]) != size:
        return F.interpolate(image[None], size, mode="bilinear")[0]
    return image


def _on_canvas(images: list[Tensor], canvas: list[int], mean: Tensor, std: Tensor) -> Tensor:
    """Normalised, padded and stacked."""
    normalised = [(image - mean).div_(std) for image in images]
    if torch.compiler.is_exporting():  # where writing to a slice would become a scatter
        margins = [(0, canvas[1] - x.shape[2], 0, canvas[0] - x.shape[1]) for x in images]
        return torch.stack(list(map(F.pad, normalised, margins))).to(mean.dtype)
    pixels = mean.new_zeros(len(images), *canvas, 3).permute(0, 3, 1, 2)
    for slot, image in enumerate(normalised):
        pixels[slot, :, : image.shape[1], : image.shape[2]] = image
    return pixels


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
