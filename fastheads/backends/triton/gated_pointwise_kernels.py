"""AFE and CCR: y = x + b2 + sum_j w2_j * g_j * h_j, for h_j = relu(w1_j * x + b1_j) and
g = sigmoid(conv1d(mean(h), eca)).

A "pool" is what one mean covers: a row for AFE, and one image's part of a column for CCR. Its
elements are its "steps". A program takes POOLS pools through all their steps twice, in tiles of
`[STEPS, POOLS]`: for the means, and then for the results. Per-unit values are `[UNITS, POOLS]` tiles.
`x` is contiguous, and `L` is a `Layer` (see gated_pointwise.py).
"""

import triton
import triton.language as tl

VARYING = ["counts", "images", "rows", "programs"]


@triton.jit
def _steps(
    counts: tl.tensor, images: tl.tensor, rows: tl.tensor, L: tl.constexpr, POOLS: tl.constexpr
) -> tl.tuple:
    """This program's range of steps, and 0 or, if the counts are wrong, NaN."""
    begin = tl.zeros((), tl.int64)
    end = begin + (L.width if L.pool_dim == 1 else rows)
    poison = 0.0
    if counts is not None:
        image, total, wrong = tl.program_id(0) // tl.cdiv(L.width, POOLS), begin, begin
        for start in range(0, images, 128):
            index = start + tl.arange(0, 128)
            sizes = tl.load(counts + index, index < images, 0).to(tl.int64)
            begin += tl.sum(tl.where(index < image, sizes, 0))
            total += tl.sum(sizes)
            wrong += tl.sum(((sizes < 0) | (sizes > rows)).to(tl.int64))
        right = (total == rows) & (wrong == 0)
        own = tl.load(counts + image, image < images, 0)
        end = tl.where(right, begin + own, tl.where(image == 0, end, 0))
        begin = tl.where(right, begin, 0)
        poison = tl.where(right, 0.0, float("nan"))
    return begin, end, poison


@triton.jit
def _tile(
    start: tl.tensor,
    end: tl.tensor,
    rows: tl.tensor,
    L: tl.constexpr,
    STEPS: tl.constexpr,
    POOLS: tl.constexpr,
) -> tl.tuple:
    """The element offsets of the tile from step `start`, and which exist."""
    steps = start + tl.arange(0, STEPS)[:, None]
    if L.pool_dim == 1:
        pools = tl.program_id(0).to(tl.int64) * POOLS + tl.arange(0, POOLS)[None, :]
        return pools * L.width + steps, (steps < L.width) & (pools < rows)
    else:
        pools = tl.program_id(0) % tl.cdiv(L.width, POOLS) * POOLS + tl.arange(0, POOLS)[None, :]
        return steps * L.width + pools, (steps < end) & (pools < L.width)


@triton.jit
def _scalar(vector: tl.tensor, index: tl.tensor, like: tl.tensor) -> tl.tensor:
    return tl.zeros((), like.dtype) if vector is None else tl.load(vector + index).to(like.dtype)


@triton.jit
def _hidden(x: tl.tensor, w1: tl.tensor, b1: tl.tensor, unit: tl.tensor) -> tl.tensor:
    before = _scalar(w1, unit, x) * x + _scalar(b1, unit, x)
    return tl.where(before < 0, 0.0, before)


@triton.jit
def _add_unit(table: tl.tensor, unit: tl.tensor, values: tl.tensor) -> tl.tensor:
    """Adds the sum of `values` over its steps to the unit's row."""
    mine = tl.arange(0, table.shape[0])[:, None] == unit
    return table + tl.where(mine, tl.sum(values, 0, keep_dims=True), 0.0)


@triton.jit
def _unit_row(table: tl.tensor, unit: tl.tensor) -> tl.tensor:
    mine = tl.arange(0, table.shape[0])[:, None] == unit
    return tl.sum(tl.where(mine, table, 0.0), 0, keep_dims=True)


@triton.jit
def _shift(table: tl.tensor, distance: tl.tensor, L: tl.constexpr) -> tl.tensor:
    """Row j of the result is row `j + distance`, or zeros."""
    source = tl.arange(0, table.shape[0])[:, None] + distance
    exists = (source >= 0) & (source < L.units)
    picks = tl.broadcast_to(tl.where(exists, source, 0), table.shape)
    return tl.where(exists, tl.gather(table, picks, 0), 0.0)


@triton.jit
def _gates(means: tl.tensor, eca: tl.tensor, w2: tl.tensor, L: tl.constexpr) -> tl.tuple:
    """Each unit's gate, and that times its w2."""
    gates = tl.full(means.shape, 1.0, means.dtype)
    if eca is not None:
        logits = tl.zeros_like(means)
        for tap in range(L.taps):
            logits += _scalar(eca, tap, means) * _shift(means, tap - L.taps // 2, L)
        gates = 1 / (1 + tl.exp(-logits))
    units = tl.arange(0, means.shape[0])[:, None]
    return gates, gates * tl.load(w2 + units, units < L.units, 0.0).to(means.dtype)


@triton.jit
def _unrolled_row(
    x: tl.tensor,
    w1: tl.tensor,
    b1: tl.tensor,
    eca: tl.tensor,
    w2: tl.tensor,
    b2: tl.tensor,
    output: tl.tensor,
    L: tl.constexpr,
    STEPS: tl.constexpr,
) -> tl.tensor:
    """AFE on one row of half values, with relu(z) = (z + |z|) / 2, which saves an instruction a unit.

    Those halves cancel where a unit is off. So this writes the row, and returns true, only if what
    float32 loses that way is below half precision. It never is with an infinity or a NaN.
    """
    units: tl.constexpr = L.units  # Triton 3.6 unrolls only over such names
    taps: tl.constexpr = L.taps
    steps = tl.arange(0, STEPS)
    elements, exists = tl.program_id(0).to(tl.int64) * L.width + steps, steps < L.width
    values = tl.load(x + elements, exists, 0.0).to(tl.float32)
    mean, largest, cancelled = tl.sum(values) / L.width, 0.0, 0.0
    means: tl.tuple = ()
    for unit in tl.static_range(units):
        w, b = _scalar(w1, unit, values), _scalar(b1, unit, values)
        size = tl.sum(tl.where(exists, tl.abs(w * values + b), 0.0)) / L.width
        means = means + (0.5 * (w * mean + b + size),)  # noqa: RUF005 (Triton has no `*`)
        largest = tl.maximum(largest, size)
        cancelled += tl.abs(_scalar(w2, unit, values)) * size
    total, slope, shift, eca_size = tl.zeros_like(values), 1.0, _scalar(b2, 0, values), 0.0
    for tap in tl.static_range(taps):
        eca_size += tl.abs(_scalar(eca, tap, values))
    for unit in tl.static_range(units):
        gain = 0.5 * _scalar(w2, unit, values)
        if eca is not None:
            logit = 0.0
            for tap in tl.static_range(taps):
                if unit + tap >= taps // 2 and unit + tap < units + taps // 2:
                    logit += _scalar(eca, tap, values) * means[unit + tap - taps // 2]
            gain *= tl.sigmoid(logit)
        # Scaling by the gain first also stops the compiler from keeping the first pass's values.
        w, b = gain * _scalar(w1, unit, values), gain * _scalar(b1, unit, values)
        total += tl.where(gain < 0, -1.0, 1.0) * tl.abs(w * values + b)
        slope, shift = slope + w, shift + b
    total += slope * values + shift
    result = tl.sum(tl.where(exists, tl.abs(total), 0.0)) / L.width
    is_exact = (cancelled < 512 * result) & (largest * eca_size < 512) & (result < float("inf"))
    if is_exact:
        tl.store(output + elements, total, exists)
    return is_exact


@triton.jit(do_not_specialize=VARYING)
def gated_pointwise_forward(
    x: tl.tensor,
    w1: tl.tensor,
    b1: tl.tensor,
    eca: tl.tensor,
    w2: tl.tensor,
    b2: tl.tensor,
    counts: tl.tensor,
    images: tl.int32,
    rows: tl.int64,
    output: tl.tensor,
    L: tl.constexpr,
    DTYPE: tl.constexpr,
    UNITS: tl.constexpr,
    STEPS: tl.constexpr,
    POOLS: tl.constexpr,
) -> None:
    if L.unrolled:  # noqa: SIM102 (the first test is made when compiling)
        if _unrolled_row(x, w1, b1, eca, w2, b2, output, L, STEPS):
            return
    begin, end, poison = _steps(counts, images, rows, L, POOLS)
    means = tl.zeros((UNITS, POOLS), DTYPE)
    if eca is not None:
        for start in range(begin, end, STEPS):
            elements, exists = _tile(start, end, rows, L, STEPS, POOLS)
            values = tl.load(x + elements, exists, 0.0).to(DTYPE)
            for unit in range(L.units):
                means = _add_unit(means, unit, tl.where(exists, _hidden(values, w1, b1, unit), 0.0))
    _gate, gains = _gates(means / tl.maximum(end - begin, 1).to(DTYPE), eca, w2, L)
    for start in range(begin, end, STEPS):
        elements, exists = _tile(start, end, rows, L, STEPS, POOLS)
        values = tl.load(x + elements, exists, 0.0).to(DTYPE)
        total = values + (_scalar(b2, 0, values) + poison)
        for unit in range(L.units):
            total += _unit_row(gains, unit) * _hidden(values, w1, b1, unit)
        tl.store(output + elements, total, exists)


@triton.jit(do_not_specialize=VARYING)
def gated_pointwise_backward(
    x: tl.tensor,
    w1: tl.tensor,
    b1: tl.tensor,
    eca: tl.tensor,
    w2: tl.tensor,
    b2: tl.tensor,
    counts: tl.tensor,
    images: tl.int32,
    rows: tl.int64,
    grad_output: tl.tensor,
    grad_x: tl.tensor,
    partials: tl.tensor,
    L: tl.constexpr,
    DTYPE: tl.constexpr,
    UNITS: tl.constexpr,
    STEPS: tl.constexpr,
    POOLS: tl.constexpr,
) -> None:
    """A program's row of `partials` holds its part of the gradients of w1, b1, w2, eca and b2."""
    begin, end, poison = _steps(counts, images, rows, L, POOLS)
    share = 1 / tl.maximum(end - begin, 1).to(DTYPE)
    partial = partials + tl.program_id(0).to(tl.int64) * (3 * L.units + L.taps + 1)
    units = tl.arange(0, UNITS)

    means = tl.zeros((UNITS, POOLS), DTYPE)
    weighted = tl.zeros((UNITS, POOLS), DTYPE)
    grad_b2 = tl.zeros((), DTYPE)
    for start in range(begin, end, STEPS):
        elements, exists = _tile(start, end, rows, L, STEPS, POOLS)
        values = tl.load(x + elements, exists, 0.0).to(DTYPE)
        grads = tl.load(grad_output + elements, exists, 0.0).to(DTYPE)
        grad_b2 += tl.sum(grads)
        for unit in range(L.units):
            hidden = tl.where(exists, _hidden(values, w1, b1, unit), 0.0)
            means = _add_unit(means, unit, hidden)
            weighted = _add_unit(weighted, unit, hidden * grads)
    means *= share
    gates, gains = _gates(means, eca, w2, L)
    tl.store(partial + 2 * L.units + units, tl.sum(gates * weighted, 1), units < L.units)
    tl.store(partial + 3 * L.units + L.taps, grad_b2)

    through_means = tl.zeros((UNITS, POOLS), DTYPE)
    if eca is not None:
        logit_grads = gains * (1 - gates) * weighted
        for tap in range(L.taps):
            grad_tap = tl.sum(logit_grads * _shift(means, tap - L.taps // 2, L))
            tl.store(partial + 3 * L.units + tap, grad_tap)
            through_means += (
                _scalar(eca, tap, means) * share * _shift(logit_grads, L.taps // 2 - tap, L)
            )

    grad_w1 = tl.zeros((UNITS, POOLS), DTYPE)
    grad_b1 = tl.zeros((UNITS, POOLS), DTYPE)
    for start in range(begin, end, STEPS):
        elements, exists = _tile(start, end, rows, L, STEPS, POOLS)
        values = tl.load(x + elements, exists, 0.0).to(DTYPE)
        grads = tl.load(grad_output + elements, exists, 0.0).to(DTYPE)
        total = grads + poison
        for unit in range(L.units):
            through = _unit_row(gains, unit) * grads + _unit_row(through_means, unit)
            through = tl.where(exists & (_hidden(values, w1, b1, unit) > 0), through, 0.0)
            total += _scalar(w1, unit, values) * through
            grad_w1 = _add_unit(grad_w1, unit, through * values)
            grad_b1 = _add_unit(grad_b1, unit, through)
        if grad_x is not None:
            tl.store(grad_x + elements, total, exists)
    tl.store(partial + units, tl.sum(grad_w1, 1), units < L.units)
    tl.store(partial + L.units + units, tl.sum(grad_b1, 1), units < L.units)


@triton.jit
def _store_within(grad: tl.tensor, index: tl.tensor, size: tl.constexpr, value: tl.tensor) -> None:
    if grad is not None:
        tl.store(grad + index, value, (index >= 0) & (index < size))


@triton.jit(do_not_specialize=VARYING)
def gated_pointwise_parameter_grads(
    partials: tl.tensor,
    programs: tl.int64,
    grad_w1: tl.tensor,
    grad_b1: tl.tensor,
    grad_eca: tl.tensor,
    grad_w2: tl.tensor,
    grad_b2: tl.tensor,
    L: tl.constexpr,
) -> None:
    """A program sums one column of `partials`, in a fixed order."""
    column = tl.program_id(0)
    totals = tl.zeros((1024,), partials.dtype.element_ty)
    for start in range(0, programs, 1024):
        row = start + tl.arange(0, 1024).to(tl.int64)
        totals += tl.load(partials + row * tl.num_programs(0) + column, row < programs, 0.0)
    total = tl.sum(totals)
    _store_within(grad_w1, column, L.units, total)
    _store_within(grad_b1, column - L.units, L.units, total)
    _store_within(grad_w2, column - 2 * L.units, L.units, total)
    _store_within(grad_eca, column - 3 * L.units, L.taps, total)
    _store_within(grad_b2, column - 3 * L.units - L.taps, 1, total)
