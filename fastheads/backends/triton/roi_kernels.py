"""RoIAlign, the gate and SR in one kernel, over the plan that the CUDA module makes.

A tile's rows are bins. The weight is `[tap, C_out, C]`, and `S` is a `Shape` (see roi.py).
"""

import triton
import triton.language as tl

from fastheads.backends.triton.sums_kernels import add_to_sums

# The columns of a header: RoiHeader in csrc/cuda/kernels.h.
VALID, IMAGE, WIDTH, SOURCE, TARGET, SCATTERS, HEADER_SIZE = (tl.constexpr(i) for i in range(7))

VARYING = ["capacity", "count", "first"]


@triton.jit
def _footprints(
    roi: tl.tensor, bin: tl.tensor, live: tl.tensor, plan: tl.tuple, S: tl.constexpr
) -> tl.tuple:
    """For each row: where its rows and its columns start in the plan, and how many there are."""
    headers, starts, _, _, capacity = plan
    rows = starts + roi * (S.height + S.width + 2) + bin // S.width
    columns = starts + roi * (S.height + S.width + 2) + S.height + 1 + bin % S.width
    first_row, first_column = tl.load(rows, live, 0), tl.load(columns, live, 0)
    row_count = tl.load(rows + 1, live, 0) - first_row
    column_count = tl.load(columns + 1, live, 0) - first_column
    map_width = tl.load(headers + roi * HEADER_SIZE + WIDTH, live, 0)
    table = roi * capacity
    return table + first_row, table + first_column, row_count, column_count, map_width


@triton.jit
def _cell(step: tl.tensor, footprints: tl.tuple, plan: tl.tuple, S: tl.constexpr) -> tl.tuple:
    """Columns of the element offset and weight of each bin's cell `step`, and whether it has one."""
    first_row, first_column, row_count, column_count, map_width = footprints
    _, _, cells, weights, _ = plan
    has_cell = step < row_count * column_count
    divisor = tl.maximum(column_count, 1)
    row, column = first_row + step // divisor, first_column + step % divisor
    cell = tl.load(cells + row, has_cell, 0) * map_width + tl.load(cells + column, has_cell, 0)
    weight = tl.load(weights + row, has_cell, 0.0) * tl.load(weights + column, has_cell, 0.0)
    return (cell * S.channels)[:, None], weight[:, None], has_cell[:, None]


@triton.jit
def _pool(
    channels: tl.tensor,
    wanted: tl.tensor,
    steps: tl.tensor,
    footprints: tl.tuple,
    plan: tl.tuple,
    S: tl.constexpr,
) -> tl.tensor:
    """`[bin, channel]`. `channels` points at the channels of each map's first cell."""
    pooled = tl.zeros((footprints[0].shape[0], channels.shape[1]), tl.float32)
    for step in range(steps):
        offset, share, has_cell = _cell(step, footprints, plan, S)
        values = tl.load(channels + offset, has_cell & wanted, 0.0)
        pooled += share * values.to(tl.float32)
    return pooled


@triton.jit
def _origin(header: tl.tensor, live: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """A source or target, written so that the compiler can see its alignment."""
    return tl.load(header, live, 0) // S.alignment * S.alignment


@triton.jit(do_not_specialize=VARYING)
def roi_sr_forward(
    features: tl.tensor,
    gate: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    output: tl.tensor,
    headers: tl.tensor,
    starts: tl.tensor,
    cells: tl.tensor,
    weights: tl.tensor,
    capacity: tl.int32,
    count: tl.int32,
    S: tl.constexpr,
    PRECISION: tl.constexpr,
    ROIS: tl.constexpr,
    BINS: tl.constexpr,
    LENGTH: tl.constexpr,
    OUTS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """A program is ROIS RoIs by a tile of output channels. BINS and LENGTH hold all their rows."""
    plan = headers, starts, cells, weights, capacity
    first_roi = tl.program_id(0).to(tl.int64) * ROIS
    rois = tl.minimum(count - first_roi, ROIS)
    bins: tl.constexpr = S.height * S.width
    slot = tl.arange(0, BINS) // bins
    live = slot < rois
    header = headers + (first_roi + slot) * HEADER_SIZE
    footprints = _footprints(first_roi + slot, tl.arange(0, BINS) % bins, live, plan, S)
    steps = tl.max(footprints[2] * footprints[3])
    source = features + _origin(header + SOURCE, live, S)[:, None]
    valid = tl.load(header + VALID, live, 0)[:, None] != 0
    gate_row = tl.load(header + IMAGE, live, 0)[:, None] * S.channels

    out_slot, place = tl.arange(0, LENGTH) // S.length, tl.arange(0, LENGTH) % S.length
    out_live = out_slot < rois
    outs = tl.program_id(1) * OUTS + tl.arange(0, OUTS)[None, :]
    total = tl.zeros((LENGTH, OUTS), tl.float32)
    for start in range(0, S.channels, DEPTH):
        channels = start + tl.arange(0, DEPTH)
        wanted = channels < S.channels
        pooled = _pool(source + channels[None, :], wanted[None, :], steps, footprints, plan, S)
        if gate is not None:
            gates = tl.load(gate + gate_row + channels[None, :], valid & wanted[None, :], 0.0)
            pooled *= gates.to(tl.float32)
        operand = pooled.to(weight.dtype.element_ty)
        for tap in range(S.taps):
            bin = place * S.stride - S.padding + tap
            inside = (out_live & (bin >= 0) & (bin < bins))[:, None]
            picks = tl.where(inside, (out_slot * bins + bin)[:, None], 0)
            window = tl.gather(operand, tl.broadcast_to(picks, (LENGTH, DEPTH)), 0)
            elements = (tap * S.outs + outs) * S.channels + channels[:, None]
            tile = tl.load(weight + elements, wanted[:, None] & (outs < S.outs), 0.0)
            total = tl.dot(tl.where(inside, window, 0.0), tile, total, input_precision=PRECISION)
    if bias is not None:
        total += tl.load(bias + outs, outs < S.outs, 0.0).to(tl.float32)
    out_roi = (first_roi + out_slot)[:, None]
    out_valid = tl.load(headers + out_roi * HEADER_SIZE + VALID, out_live[:, None], 0) != 0
    tl.store(
        output + (out_roi * S.outs + outs) * S.length + place[:, None],
        tl.where(out_valid, total, float("nan")),
        out_live[:, None] & (outs < S.outs),
    )


@triton.jit(do_not_specialize=VARYING)
def roi_sr_backward(
    features: tl.tensor,
    gate: tl.tensor,
    weight: tl.tensor,
    grad_output: tl.tensor,
    sums: tl.tensor,
    scale: tl.tensor,
    gate_rows: tl.tensor,
    gated: tl.tensor,
    headers: tl.tensor,
    starts: tl.tensor,
    cells: tl.tensor,
    weights: tl.tensor,
    capacity: tl.int32,
    first: tl.int32,
    S: tl.constexpr,
    PRECISION: tl.constexpr,
    BINS: tl.constexpr,
    CHANNELS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """A program is one RoI of the chunk from `first`, by a tile of channels.

    `grad_output` is the chunk's, `[RoI, length, C_out]`. It scatters into `sums`, and pools again
    for `gate_rows` and for `gated`, from which the weight's gradient comes.
    """
    plan = headers, starts, cells, weights, capacity
    tiles: tl.constexpr = (S.channels + CHANNELS - 1) // CHANNELS
    bins: tl.constexpr = S.height * S.width
    row = (tl.program_id(0) // tiles).to(tl.int64)
    channels = tl.program_id(0) % tiles * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    wanted = channels < S.channels
    bin = tl.arange(0, BINS)
    live = bin < bins

    grads = tl.zeros((BINS, CHANNELS), tl.float32)
    depths: tl.constexpr = (S.outs + DEPTH - 1) // DEPTH
    for step in range(S.taps * depths):
        tap, outs = step // depths, step % depths * DEPTH + tl.arange(0, DEPTH)
        shifted = bin + S.padding - tap
        place = shifted // S.stride
        reads = (live & (shifted >= 0) & (shifted % S.stride == 0) & (place < S.length))[:, None]
        rows = grad_output + (row * S.length + place[:, None]) * S.outs
        left = tl.load(rows + outs[None, :], reads & (outs < S.outs)[None, :], 0.0)
        elements = (tap * S.outs + outs[:, None]) * S.channels + channels
        tile = tl.load(weight + elements, (outs < S.outs)[:, None] & wanted, 0.0)
        grads = tl.dot(left, tile, grads, input_precision=PRECISION)

    roi = first + row
    header = headers + roi * HEADER_SIZE
    valid = tl.load(header + VALID) != 0
    gates = tl.full((1, CHANNELS), 1.0, tl.float32)
    if gate is not None:
        gate_row = gate + tl.load(header + IMAGE) * S.channels
        gates = tl.load(gate_row + channels, valid & wanted, 0.0).to(tl.float32)
    footprints = _footprints(tl.broadcast_to(roi, (BINS,)), bin, live, plan, S)
    source, target = _origin(header + SOURCE, valid, S), _origin(header + TARGET, valid, S)
    scatters = tl.load(header + SCATTERS) != 0
    steps = tl.max(footprints[2] * footprints[3])
    if sums is not None:
        for step in range(tl.where(scatters, steps, 0)):
            offset, share, has_cell = _cell(step, footprints, plan, S)
            targets = sums + target + offset + channels
            add_to_sums(targets, share * gates * grads, has_cell & wanted, scale)
    if features is not None:
        pooled = _pool(features + source + channels, wanted, steps, footprints, plan, S)
    if gate_rows is not None:
        gate_grad = tl.sum(pooled * grads, 0, keep_dims=True)
        tl.store(gate_rows + roi * S.channels + channels, gate_grad, wanted)
    if gated is not None:
        rows_of_bins = gated + (row * bins + bin[:, None]) * S.channels
        tl.store(rows_of_bins + channels, pooled * gates, live[:, None] & wanted)
