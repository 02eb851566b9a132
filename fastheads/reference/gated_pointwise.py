"""AFE and CCR: a gated two-layer network applied to every element."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastheads.core.precision import compute_dtype, follow_autocast
from fastheads.families.gated_pointwise import GatedPointwiseCall


def afe(
    x: Tensor, w1: Tensor, b1: Tensor | None, eca: Tensor | None, w2: Tensor, b2: Tensor | None
) -> Tensor:
    """`x + b2 + sum_j w2_j * g_j * h_j`, where `h_j = relu(w1_j * x + b1_j)`.

    The gate is `g = sigmoid(conv1d(mean(h), eca))`, with the mean taken along each row.
    """
    x = follow_autocast(x)
    wide = x.to(compute_dtype(x.dtype))
    hidden = wide[..., None] * w1
    hidden = torch.relu(hidden if b1 is None else hidden + b1)
    gain = w2
    if eca is not None:
        means = hidden.sum(1, keepdim=True) / max(x.shape[1], 1)
        windows = torch.nn.functional.pad(means, [len(eca) // 2] * 2).unfold(2, len(eca), 1)
        gain = w2 * torch.sigmoid((windows * eca).sum(3))
    y = wide + (hidden * gain).sum(2)
    return (y if b2 is None else y + b2).to(x.dtype).contiguous()


def ccr(
    x: Tensor,
    w1: Tensor,
    b1: Tensor | None,
    eca: Tensor | None,
    w2: Tensor,
    b2: Tensor | None,
    *,
    counts: Sequence[int] | Tensor | None = None,
) -> Tensor:
    """`afe` down the columns of each image's rows."""
    sizes = counts.tolist() if isinstance(counts, Tensor) else counts
    images = x.split(list(sizes)) if sizes else [x]
    return torch.cat([afe(rows.T, w1, b1, eca, w2, b2).T for rows in images]).contiguous()


def evaluate(call: GatedPointwiseCall) -> list[Tensor]:
    operands = call.x, call.w1, call.b1, call.eca, call.w2, call.b2
    return [afe(*operands) if call.pool_dim == 1 else ccr(*operands, counts=call.counts)]
