"""Lists of varying length in tensors of fixed shape."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true


def is_free_to_read(tensor: Tensor) -> bool:
    """Whether its values may decide what work to skip: no device to wait for, no graph to break."""
    return tensor.is_cpu and not torch.compiler.is_compiling()


def at_most(count: int, length: int) -> int:
    """The lesser, or `count` if `length` is symbolic: comparing would tie a graph to some sizes."""
    return length if statically_known_true(length < count) else count


def top(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`topk` of `[B, N]` scores, for any N. Places beyond N get -inf and the index 0."""
    length = scores.shape[1]
    if statically_known_true(length >= count):
        values, indices = scores.topk(count)
        return values, indices
    values, indices = F.pad(scores, (0, count), value=-torch.inf).topk(count)
    return values, torch.where(indices < length, indices, 0)


def take(rows: Tensor, indices: Tensor) -> Tensor:
    """`rows[b, indices[b, k]]`, for `[B, N]` or `[B, N, C]` rows."""
    if rows.dim() == 3:
        indices = indices[..., None].expand(-1, -1, rows.shape[2])
    return rows.gather(1, indices)


class Packing(NamedTuple):
    """The used slots of a `[B, K]` table as rows, image after image, and then rows of padding."""

    slots: Tensor  # [R]: each row's place in the flattened table
    rows: Tensor  # [B, K]: each slot's row
    counts: Tensor  # each image's number of rows, and then that of any padding
    is_real: Tensor | None  # [R], or None where the padding could be left out

    @staticmethod
    def of(used: Tensor) -> "Packing":
        flat, counts = used.flatten(), used.sum(1)
        total, so_far = counts.sum(0, keepdim=True), flat.long().cumsum(0)
        places = torch.arange(flat.shape[0], device=used.device)
        rows = torch.where(flat, so_far - 1, total + places - so_far)
        slots, rows = places.scatter(0, rows, places), rows.view_as(used)
        if is_free_to_read(used) and (real := int(total)):
            return Packing(slots[:real], rows.clamp(max=real - 1), counts, None)
        return Packing(slots, rows, torch.cat([counts, flat.shape[0] - total]), places < total)

    def unpack(self, values: Tensor) -> Tensor:
        """`[R, C]` to `[B, K, C]`. What an unused slot gets means nothing."""
        return values.index_select(0, self.rows.flatten()).view(*self.rows.shape, values.shape[1])
