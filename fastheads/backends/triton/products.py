"""out = a @ b + bias in float32, from three TF32 products on the tensor cores.

Both factors are contiguous along the sum. A program takes a tile of `out`. Where the tiles are too
few to fill a GPU, the sum is also cut into parts, which torch adds up.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastheads.backends.triton import launch
from fastheads.backends.triton.launch import ceil_div

PROGRAMS = 528  # four for each of an H100's multiprocessors


@triton.jit(do_not_specialize=["rows", "part_steps"])
def product(
    a: tl.tensor,
    b: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    columns: tl.int32,
    depth: tl.int32,
    part_steps: tl.int32,
    a_stride: tl.int32,
    b_stride: tl.int32,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    across, part = tl.cdiv(columns, COLUMNS), tl.program_id(1)
    row = (tl.program_id(0) // across * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    column = (tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]).to(tl.int64)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in range(part_steps):
        terms = (part * part_steps + step) * DEPTH + tl.arange(0, DEPTH)
        along, down = terms[None, :], terms[:, None]
        values = tl.load(a + row * a_stride + along, (row < rows) & (along < depth), 0.0)
        weights = tl.load(b + column * b_stride + down, (column < columns) & (down < depth), 0.0)
        total = tl.dot(values, weights, total, input_precision="tf32x3")
    if bias is not None:
        total += tl.load(bias + column, (column < columns) & (part == 0), 0.0)
    tl.store(out + (part * rows + row) * columns + column, total, (row < rows) & (column < columns))


def multiply(a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor) -> None:
    """`out` is contiguous."""
    (rows, depth), columns, tile = a.shape, b.shape[1], launch.chosen["product"]
    tiles = ceil_div(rows, tile.rows) * ceil_div(columns, tile.columns)
    part_steps = ceil_div(depth, tile.depth * max(1, PROGRAMS // tiles))
    parts = ceil_div(depth, tile.depth * part_steps)
    sums = out if parts == 1 else out.new_empty(parts, rows, columns)
    sizes = rows, columns, depth, part_steps, a.stride(0), b.stride(1)
    launch.launch(product, (tiles, parts), tile, a, b, bias, sums, *sizes, *tile[:3])
    if parts > 1:
        torch.sum(sums, 0, out=out)
