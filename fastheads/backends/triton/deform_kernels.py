"""Implicit-GEMM kernels for deformable convolution: samples go straight into `tl.dot`.

A "row" is a position of one task, numbered `position * TASKS + task`, so that a tile of rows shares
each weight tile between the tasks. A "run" is RUN channels within one weight group and one offset
group. The input, outputs and their gradients are channels-last, and the weight is `[tap, C_out, C / groups]`.

`G` is a `Geometry` (see deform.py).
"""

import triton
import triton.language as tl

from fastheads.backends.triton.sums_kernels import add_to_sums

FAR = tl.constexpr(2.0**30)

# Whatever changes with the image size must not specialise a kernel.
VARYING = [
    *("offset_0", "offset_1", "mask_0", "mask_1"),
    *("offset_image", "offset_channel", "offset_cell", "mask_image", "mask_channel", "mask_cell"),
    *("positions", "height", "width", "out_height", "out_width", "rows_per_split"),
]


@triton.jit
def _of_task(
    task: tl.tensor, first: tl.tensor, second: tl.tensor, TASKS: tl.constexpr
) -> tl.tensor:
    return first if TASKS == 1 else tl.where(task == 0, first, second)


@triton.jit
def _decode(rows: tl.tensor, sizes: tl.tuple, TASKS: tl.constexpr) -> tl.tuple:
    """Each row's task, position, image and output cell, and whether it exists."""
    positions, _, _, out_height, out_width = sizes
    position = rows // TASKS
    out_cells = out_height * out_width
    return rows % TASKS, position, position // out_cells, position % out_cells, position < positions


@triton.jit
def _locate(
    place: tl.tuple,
    channel: tl.tensor,
    sources: tl.tuple,
    sizes: tl.tuple,
    G: tl.constexpr,
    TASKS: tl.constexpr,
) -> tl.tuple:
    """The samples of mask channel `channel`, as csrc/common/deform_geometry.h defines them."""
    task, _, image, cell, live = place
    offsets, masks = sources
    _, height, width, _, out_width = sizes
    image = image.to(tl.int64)
    offset = _of_task(task, offsets[0], offsets[1], TASKS) + image * offsets[2] + cell * offsets[4]
    dy = tl.load(offset + 2 * channel * offsets[3], live, 0.0).to(tl.float32)
    dx = tl.load(offset + (2 * channel + 1) * offsets[3], live, 0.0).to(tl.float32)
    if masks[0] is None:
        mask = tl.full(dy.shape, 1.0, tl.float32)
    else:
        pointer = _of_task(task, masks[0], masks[1], TASKS) + image * masks[2] + cell * masks[4]
        mask = tl.load(pointer + channel * masks[3], live, 0.0).to(tl.float32)
    near = live & (tl.abs(dy) < FAR) & (tl.abs(dx) < FAR)
    y, x = tl.where(near, dy, -FAR), tl.where(near, dx, -FAR)
    tap = channel % G.taps
    top = cell // out_width * G.stride_h - G.padding_h + tap // G.kernel_w * G.dilation_h
    left = cell % out_width * G.stride_w - G.padding_w + tap % G.kernel_w * G.dilation_w
    top += tl.floor(y).to(tl.int32)
    left += tl.floor(x).to(tl.int32)
    on_map = tl.zeros_like(top)  # a bit for each corner
    for corner in tl.static_range(4):
        row, column = top + corner // 2, left + corner % 2
        on_map |= ((row >= 0) & (row < height) & (column >= 0) & (column < width)).to(
            tl.int32
        ) << corner
    first_cell = (image * height + top) * width + left
    is_nan = (dy != dy) | (dx != dx)
    return first_cell, on_map, y - tl.floor(y), x - tl.floor(x), mask, is_nan


@triton.jit
def _share(fraction: tl.tensor, far_side: tl.tensor) -> tl.tensor:
    return tl.where(far_side != 0, fraction, 1 - fraction)


@triton.jit
def _corner(sample: tl.tuple, sizes: tl.tuple, corner: tl.tensor, G: tl.constexpr) -> tl.tuple:
    """Columns of a corner's element offset, whether it is on the map, and its bilinear weight."""
    first_cell, on_map, down, right, _, _ = sample
    width = sizes[2]
    weight = _share(down, corner // 2) * _share(right, corner % 2)
    offset = (first_cell + (corner // 2 * width + corner % 2)) * G.channels
    return offset[:, None], ((on_map >> corner) % 2 != 0)[:, None], weight[:, None]


@triton.jit
def _blend(
    channels: tl.tensor,
    wanted: tl.tensor,
    sample: tl.tuple,
    mask: tl.tensor,
    sizes: tl.tuple,
    G: tl.constexpr,
) -> tl.tensor:
    """`[row, channel]` samples. `channels` points at the channels of the input's first cell."""
    total = tl.zeros((mask.shape[0], channels.shape[0]), tl.float32)
    for corner in tl.static_range(4):
        offset, on_map, weight = _corner(sample, sizes, corner, G)
        values = tl.load(channels[None, :] + offset, on_map & wanted[None, :], 0.0)
        total += weight * mask[:, None] * values.to(tl.float32)
    return total.to(channels.dtype.element_ty)


@triton.jit(do_not_specialize=VARYING)
def deform_forward(
    input: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    output_0: tl.tensor,
    output_1: tl.tensor,
    offset_0: tl.tensor,
    offset_1: tl.tensor,
    offset_image: tl.int64,
    offset_channel: tl.int64,
    offset_cell: tl.int64,
    mask_0: tl.tensor,
    mask_1: tl.tensor,
    mask_image: tl.int64,
    mask_channel: tl.int64,
    mask_cell: tl.int64,
    positions: tl.int32,
    height: tl.int32,
    width: tl.int32,
    out_height: tl.int32,
    out_width: tl.int32,
    G: tl.constexpr,
    TASKS: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    OUTS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """A program is a tile of rows by a tile of one group's output channels."""
    sizes = positions, height, width, out_height, out_width
    offsets = offset_0, offset_1, offset_image, offset_channel, offset_cell
    masks = mask_0, mask_1, mask_image, mask_channel, mask_cell
    place = _decode(tl.program_id(0) * ROWS + tl.arange(0, ROWS), sizes, TASKS)
    tiles: tl.constexpr = (G.group_outs + OUTS - 1) // OUTS
    group = tl.program_id(1) // tiles
    outs = tl.program_id(1) % tiles * OUTS + tl.arange(0, OUTS)
    has_out = outs < G.group_outs
    outs += group * G.group_outs

    total = tl.zeros((ROWS, OUTS), tl.float32)
    for step in range(G.group_channels // G.run * G.taps):
        run, tap = step // G.taps * G.run, step % G.taps
        first = group * G.group_channels + run
        channel = first // G.offset_group_channels * G.taps + tap
        sample = _locate(place, channel, (offsets, masks), sizes, G, TASKS)
        mask = tl.where(sample[5], float("nan"), sample[4])
        weights = weight + (tap * G.outs + outs[None, :]) * G.group_channels + run
        for start in range(0, G.run, DEPTH):
            depth = start + tl.arange(0, DEPTH)
            wanted = depth < G.run
            samples = _blend(input + first + depth, wanted, sample, mask, sizes, G)
            tile = tl.load(weights + depth[:, None], wanted[:, None] & has_out[None, :], 0.0)
            total = tl.dot(samples, tile, total, input_precision=PRECISION)
    if bias is not None:
        total += tl.load(bias + outs, has_out, 0.0).to(tl.float32)[None, :]

    task, position, _image, _cell, live = place
    elements = position.to(tl.int64)[:, None] * G.outs + outs[None, :]
    output = _of_task(task[:, None], output_0, output_1, TASKS)
    tl.store(output + elements, total, live[:, None] & has_out[None, :])


@triton.jit(do_not_specialize=VARYING)
def deform_data_grads(
    input: tl.tensor,
    weight: tl.tensor,
    grad_output_0: tl.tensor,
    grad_output_1: tl.tensor,
    sums: tl.tensor,
    scale: tl.tensor,
    grad_offset_0: tl.tensor,
    grad_offset_1: tl.tensor,
    grad_mask_0: tl.tensor,
    grad_mask_1: tl.tensor,
    offset_0: tl.tensor,
    offset_1: tl.tensor,
    offset_image: tl.int64,
    offset_channel: tl.int64,
    offset_cell: tl.int64,
    mask_0: tl.tensor,
    mask_1: tl.tensor,
    mask_image: tl.int64,
    mask_channel: tl.int64,
    mask_cell: tl.int64,
    positions: tl.int32,
    height: tl.int32,
    width: tl.int32,
    out_height: tl.int32,
    out_width: tl.int32,
    G: tl.constexpr,
    TASKS: tl.constexpr,
    COORDINATES: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """The gradients of the input, offsets and masks. A program is some rows of one mask channel."""
    sizes = positions, height, width, out_height, out_width
    offsets = offset_0, offset_1, offset_image, offset_channel, offset_cell
    masks = mask_0, mask_1, mask_image, mask_channel, mask_cell
    # The mask channel varies fastest, so that the programs running together share cells in L2.
    mask_channels: tl.constexpr = G.channels // G.offset_group_channels * G.taps
    channel = tl.program_id(0) % mask_channels
    place = _decode(tl.program_id(0) // mask_channels * ROWS + tl.arange(0, ROWS), sizes, TASKS)
    task, position, image, cell, live = place
    sample = _locate(place, channel, (offsets, masks), sizes, G, TASKS)
    _, _, down, right, mask, _ = sample
    grad_rows = _of_task(task, grad_output_0, grad_output_1, TASKS) + position.to(tl.int64) * G.outs

    corners = tl.arange(0, 4)[None, :]
    dots = tl.zeros((ROWS, 4), tl.float32)  # of each corner's features with the sample's gradient
    tiles: tl.constexpr = (G.run + CHANNELS - 1) // CHANNELS
    for step in range(G.offset_group_channels // G.run * tiles):
        first = channel // G.taps * G.offset_group_channels + step // tiles * G.run
        within = step % tiles * CHANNELS + tl.arange(0, CHANNELS)[None, :]
        wanted = within < G.run
        first_out = first // G.group_channels * G.group_outs
        weights = weight + (channel % G.taps * G.outs + first_out) * G.group_channels
        weights += first % G.group_channels + within
        grads = tl.zeros((ROWS, CHANNELS), tl.float32)
        for start in range(0, G.group_outs, DEPTH):
            outs = start + tl.arange(0, DEPTH)
            has_out = outs < G.group_outs
            left = tl.load(
                grad_rows[:, None] + first_out + outs[None, :],
                live[:, None] & has_out[None, :],
                0.0,
            )
            tile = tl.load(
                weights + outs[:, None] * G.group_channels, has_out[:, None] & wanted, 0.0
            )
            grads = tl.dot(left, tile, grads, input_precision=PRECISION)
        for corner in range(4):
            offset, on_map, share = _corner(sample, sizes, corner, G)
            elements = offset + first + within
            if sums is not None:
                add_to_sums(sums + elements, share * mask[:, None] * grads, on_map & wanted, scale)
            if COORDINATES:
                values = tl.load(input + elements, on_map & wanted, 0.0).to(tl.float32)
                dots += tl.where(corners == corner, tl.sum(values * grads, 1, keep_dims=True), 0.0)

    along_y, along_x = _share(down[:, None], corners // 2), _share(right[:, None], corners % 2)
    grad_y = tl.sum((corners // 2 * 2 - 1) * along_x * dots, 1)
    grad_x = tl.sum((corners % 2 * 2 - 1) * along_y * dots, 1)
    grad_mask = tl.sum(along_y * along_x * dots, 1)
    out_cells = out_height * out_width
    plane = (image.to(tl.int64) * mask_channels + channel) * out_cells
    for index in tl.static_range(TASKS):
        mine = live & (task == index)
        if (grad_offset_1 if index else grad_offset_0) is not None:
            target = (grad_offset_1 if index else grad_offset_0) + 2 * plane + cell
            tl.store(target, mask * grad_y, mine)
            tl.store(target + out_cells, mask * grad_x, mine)
        if (grad_mask_1 if index else grad_mask_0) is not None:
            tl.store((grad_mask_1 if index else grad_mask_0) + plane + cell, grad_mask, mine)


@triton.jit(do_not_specialize=VARYING)
def deform_weight_grad(
    input: tl.tensor,
    grad_output_0: tl.tensor,
    grad_output_1: tl.tensor,
    partials: tl.tensor,
    rows_per_split: tl.int32,
    offset_0: tl.tensor,
    offset_1: tl.tensor,
    offset_image: tl.int64,
    offset_channel: tl.int64,
    offset_cell: tl.int64,
    mask_0: tl.tensor,
    mask_1: tl.tensor,
    mask_image: tl.int64,
    mask_channel: tl.int64,
    mask_cell: tl.int64,
    positions: tl.int32,
    height: tl.int32,
    width: tl.int32,
    out_height: tl.int32,
    out_width: tl.int32,
    G: tl.constexpr,
    TASKS: tl.constexpr,
    PRECISION: tl.constexpr,
    OUTS: tl.constexpr,
    CHANNELS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """A program sums one split of the rows into a tile of `partials[split, tap, out, channel]`."""
    sizes = positions, height, width, out_height, out_width
    offsets = offset_0, offset_1, offset_image, offset_channel, offset_cell
    masks = mask_0, mask_1, mask_image, mask_channel, mask_cell
    out_tiles: tl.constexpr = (G.group_outs + OUTS - 1) // OUTS
    channel_tiles: tl.constexpr = (G.run + CHANNELS - 1) // CHANNELS
    tap, item = tl.program_id(0) % G.taps, tl.program_id(0) // G.taps
    outs = item % out_tiles * OUTS + tl.arange(0, OUTS)
    within = item // out_tiles % channel_tiles * CHANNELS + tl.arange(0, CHANNELS)
    first = item // out_tiles // channel_tiles * G.run
    has_out, wanted = outs < G.group_outs, within < G.run
    outs += first // G.group_channels * G.group_outs
    channel = first // G.offset_group_channels * G.taps + tap

    total = tl.zeros((OUTS, CHANNELS), tl.float32)
    split = tl.program_id(1)
    for start in range(0, rows_per_split, DEPTH):
        place = _decode(split * rows_per_split + start + tl.arange(0, DEPTH), sizes, TASKS)
        task, position, _image, _cell, live = place
        sample = _locate(place, channel, (offsets, masks), sizes, G, TASKS)
        samples = _blend(input + first + within, wanted, sample, sample[4], sizes, G)
        rows = _of_task(task, grad_output_0, grad_output_1, TASKS) + position.to(tl.int64) * G.outs
        grads = tl.load(rows[None, :] + outs[:, None], live[None, :] & has_out[:, None], 0.0)
        total = tl.dot(grads, samples, total, input_precision=PRECISION)
    rows_of_weight = (split.to(tl.int64) * G.taps + tap) * G.outs + outs[:, None]
    elements = rows_of_weight * G.group_channels + first % G.group_channels + within[None, :]
    tl.store(partials + elements, total, has_out[:, None] & wanted[None, :])
