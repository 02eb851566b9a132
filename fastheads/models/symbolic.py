"""Image sizes in an export, where they are symbols and must not take their example's values."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

LONGEST_SIDE = 1 << 20  # of a resized image
# Whether torch exports a network on sizes that were read from a tensor. Those have no example
# value, so nothing can be baked in.
EXPORTS_READ_SIZES = torch.__version__ >= "2.14"


def size_of(image: Tensor) -> Tensor:
    """Its height and width. `torch.tensor` would fix them."""
    return torch.cat([torch.full((1,), side, device="cpu") for side in image.shape[1:]])


def read_sides(sides: Tensor) -> list[Any]:
    """`tolist`, which also tells an exporter their range."""
    values = sides.tolist()
    if torch.compiler.is_exporting():
        for value in values:
            torch.sym_constrain_range(value, min=1, max=LONGEST_SIDE)
    return values


def needs_sizes_from_shapes() -> bool:
    return torch.compiler.is_exporting() and not EXPORTS_READ_SIZES


def greatest_resized_size(images: Sequence[Tensor], min_size: int, max_size: int) -> list[int]:
    """In integers, so it is a pixel more where floats put a side just under a half."""
    greatest: list[Any] = [1, 1]
    for image in images:
        size = image.shape[1:]
        limits = (min_size, torch.sym_min(*size)), (max_size, torch.sym_max(*size))
        for axis, side in enumerate(size):
            options = ((2 * side * limit + own) // (2 * own) for limit, own in limits)
            greatest[axis] = torch.sym_max(greatest[axis], torch.sym_min(*options))
    return greatest


def refuse_single_cells(coarsest: Tensor, stride: int) -> None:
    """Where a size has an example value, torch takes a 1 to hold for every input."""
    if needs_sizes_from_shapes() and any(
        isinstance(cells, torch.SymInt) and cells == 1 for cells in coarsest.shape[2:]
    ):
        raise RuntimeError(
            f"before 2.14, torch would bake in the size of an example that is resized to {stride} "
            "pixels or fewer on a side. Upgrade torch, or use a larger min_size"
        )
