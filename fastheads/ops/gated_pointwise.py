"""AFE and CCR."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastheads.backends import choice
from fastheads.core.precision import follow_autocast
from fastheads.families.gated_pointwise import FAMILY, GatedPointwiseCall
from fastheads.ops import checks
from fastheads.ops.checks import check_range, check_tensor
from fastheads.ops.library import define

MAX_UNITS = 256


def afe(
    x: Tensor, w1: Tensor, b1: Tensor | None, eca: Tensor | None, w2: Tensor, b2: Tensor | None
) -> Tensor:
    """Autocorrelation feature enhancement. For each element of `x`, and j from 1 to r:

        h_j = relu(w1_j * x + b1_j)
        g   = sigmoid(conv1d(mean(h), eca))    # mean along the row; g is 1 if eca is None
        y   = x + b2 + sum_j w2_j * g_j * h_j

    `x` is `[N, d]`; `w1`, `b1` and `w2` are `[r]`; `eca` is `[k]` with k odd; `b2` is `[1]`.
    Returns `[N, d]`, contiguous.
    """
    return _afe(follow_autocast(x), w1, b1, eca, w2, b2, choice.name)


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
    """Cross-correlation reasoning: `afe` with the mean taken down each column.

    `counts` is the number of rows of each image, zeros allowed; a mean covers one image's rows.
    By default all rows pool together. Under `torch.compile`, export and CUDA graph capture, pass
    it as an integer tensor on the device of `x`.
    """
    if counts is not None and not isinstance(counts, Tensor):
        counts = torch.tensor(counts, dtype=None if len(counts) else torch.int64, device="cpu")
    return _ccr(follow_autocast(x), w1, b1, eca, w2, b2, counts, choice.name)


def _allocate(call: GatedPointwiseCall) -> list[Tensor]:
    x, counts = call.x, call.counts
    device, dtypes = x.device, checks.parameter_dtypes(x)
    check_tensor("x", x, "Nd", checks.FLOATS)
    check_tensor("w1", call.w1, "r", dtypes, device)
    check_range("the length of w1", call.w1.shape[0], 1, MAX_UNITS)
    check_tensor("b1", call.b1, call.w1.shape, dtypes, device)
    check_tensor("eca", call.eca, "k", dtypes, device)
    check_tensor("w2", call.w2, call.w1.shape, dtypes, device)
    check_tensor("b2", call.b2, (1,), dtypes, device)
    if call.eca is not None and call.eca.shape[0] % 2 == 0:
        raise RuntimeError(f"eca must have an odd length, got {call.eca.shape[0]}")
    if counts is not None:
        check_tensor("counts", counts, "B", checks.INTEGERS, None if counts.is_cpu else device)
    return [x.new_empty(*x.shape)]


def _check_counts(call: GatedPointwiseCall) -> None:
    """Counts on a GPU cannot be read without a sync: there, wrong ones make every row NaN."""
    if call.counts is not None and call.counts.is_cpu:
        counts, rows = call.counts.tolist(), call.x.shape[0]
        if sum(counts) != rows or min(counts, default=0) < 0:
            raise RuntimeError(
                f"counts must be non-negative and sum to the {rows} rows of x, got {counts}"
            )


_OPERANDS = "Tensor x, Tensor w1, Tensor? b1, Tensor? eca, Tensor w2, Tensor? b2"
_afe = define(
    "afe", FAMILY, _OPERANDS, lambda *args: GatedPointwiseCall._make((*args, 1, None)), _allocate
)
_ccr = define(
    "ccr",
    FAMILY,
    f"{_OPERANDS}, Tensor? counts",
    lambda *args: GatedPointwiseCall._make((*args[:-1], 0, args[-1])),
    _allocate,
    check_values=_check_counts,
)
