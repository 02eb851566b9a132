"""Atomic sums into the buffers of fastheads.backends.sums."""

import triton
import triton.language as tl


@triton.jit
def add_to_sums(targets: tl.tensor, values: tl.tensor, mask: tl.tensor, scale: tl.tensor) -> None:
    if scale is None:
        tl.atomic_add(targets, values, mask, sem="relaxed")
    else:
        scaled = values * (tl.load(scale) / 2)
        finite = tl.abs(scaled) < 2.0**61
        units = tl.floor(tl.where(finite, scaled, 0.0) + 0.5).to(tl.int64)
        tl.atomic_add(targets, 2 * units, mask, sem="relaxed")
        # One reduction, rather than a second masked atomic for every element of every tile.
        if tl.max((mask & ~finite).to(tl.int32)) != 0:
            tl.atomic_or(targets, 1, mask & ~finite, sem="relaxed")
