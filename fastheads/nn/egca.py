"""CODH's enhanced global context awareness."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fastheads.core.precision import compute_dtype
from fastheads.nn.parameters import reset_like_conv

ImageSizes = Tensor | Sequence[Sequence[int]]


class EGCA(nn.Module):
    """A pyramid to the `[B, C]` gate that `PyramidRoIAlign` and `RoIAlignSR` take.

    The gate is the sigmoid of a convolution, along the channels, of the sum of the maps' spatial
    means. With `extraction_first`, each map has a kernel of its own, applied before the sum.
    """

    def __init__(
        self,
        strides: Sequence[float] = (4, 8, 16, 32),
        kernel_size: int = 5,
        extraction_first: bool = False,
    ) -> None:
        super().__init__()
        if kernel_size % 2 == 0:
            raise ValueError(f"kernel_size must be odd, got {kernel_size}")
        self.strides, self.kernel_size = tuple(strides), kernel_size
        self.weight = nn.Parameter(
            torch.empty(len(strides) if extraction_first else 1, kernel_size)
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        reset_like_conv(self.kernel_size, self.weight)

    def forward(self, features: Sequence[Tensor], image_sizes: ImageSizes | None = None) -> Tensor:
        """`image_sizes` is each image's height and width. With it, means leave out the padding."""
        if len(features) != len(self.strides):
            raise RuntimeError(
                f"features has {len(features)} maps, but strides has {len(self.strides)} entries"
            )
        if image_sizes is None:
            means = [maps.mean((2, 3), dtype=compute_dtype(maps.dtype)) for maps in features]
        else:
            sizes = torch.as_tensor(image_sizes).to(features[0].device, non_blocking=True)
            if sizes.shape != (features[0].shape[0], 2):
                raise RuntimeError(f"image_sizes must have shape [B, 2], got {list(sizes.shape)}")
            means = [
                _unpadded_mean(maps, sizes / stride)
                for maps, stride in zip(features, self.strides, strict=True)
            ]
        padded = nn.functional.pad(torch.stack(means, 2), (0, 0, *[self.kernel_size // 2] * 2))
        channels = means[0].shape[1]
        windows = torch.stack(
            [padded[:, tap : tap + channels] for tap in range(self.kernel_size)], 3
        )
        return torch.sigmoid((windows * self.weight).sum((2, 3)))

    def extra_repr(self) -> str:
        return f"strides={self.strides}, kernel_size={self.kernel_size}, kernels={len(self.weight)}"


def _unpadded_mean(maps: Tensor, sizes_in_cells: Tensor) -> Tensor:
    rows, columns = (
        torch.arange(maps.shape[2 + axis], device=maps.device) < sizes_in_cells[:, axis, None]
        for axis in (0, 1)
    )
    inside = (rows[:, :, None] & columns[:, None, :]).flatten(1)[:, None]
    scale = 2.0**-10  # exact in every dtype, and keeps a float16 sum from overflowing
    sums = torch.bmm(inside.to(maps.dtype) * scale, maps.flatten(2).mT)[:, 0]
    return sums.to(compute_dtype(maps.dtype)) / (inside.sum(2) * scale)
