"""Draws the sweep's cases. Each depends only on the seed and its number."""

import math
import random
from collections.abc import Callable
from typing import Any, NamedTuple

Shape = dict[str, Any]

# A shape is drawn again if it has more values than this, or would take the peer longer.
MOST_VALUES = 70_000_000
MOST_SECONDS = 0.5
BACKWARD_COST = 7  # of the peers, over their forward pass
INTERFACES = {
    "deform_conv2d": ["ops", "nn", "compat", "accelerate", "patch"],
    "roi_align": ["ops", "nn", "compat", "accelerate", "patch"],
    "pyramid_roi_align": ["ops", "nn", "compat", "accelerate", "patch"],
    "nms": ["ops", "compat", "patch"],
}


class Case(NamedTuple):
    number: int
    op: str
    interface: str
    backward: bool
    compiled: bool
    channels_last: bool
    dtype: str
    one_thread: bool
    shape: Shape


class Cost(NamedTuple):
    values: float
    seconds: float  # a rough model of the peer's forward pass on a CPU


def draw(seed: int, number: int, ops: list[str], share: float = 1.0) -> Case:
    """`share` scales the limits on a case's size."""
    rng = random.Random(f"{seed} {number}")
    op, backward = ops[number % len(ops)], rng.random() < 0.5
    backward = backward and op != "nms"
    while True:
        shape, cost = _FAMILIES[op](rng, op)
        seconds = cost.seconds * (BACKWARD_COST if backward else 1)
        if cost.values <= share * MOST_VALUES and seconds <= share * MOST_SECONDS:
            break
    interface = rng.choice(INTERFACES.get(op, ["ops", "nn"]))
    return Case(
        number,
        op,
        interface,
        backward,
        # The other interfaces of NMS give lists whose length depends on the values.
        compiled=rng.random() < 0.15 and (op != "nms" or interface == "ops"),
        channels_last=rng.random() < 0.5 and "size" in shape,
        dtype="bfloat16"
        if rng.random() < 0.3 and op != "nms" and interface != "patch"
        else "float32",
        one_thread=rng.random() < 0.4,
        shape=shape,
    )


def _count(rng: random.Random, least: int, most: int) -> int:
    """Log-uniform, with extra weight on both ends."""
    if rng.random() < 0.12:
        return rng.choice([least, most])
    return least - 1 + int((most - least + 2) ** rng.random())


def _channels(rng: random.Random) -> int:
    return 2 ** rng.randint(3, 11) if rng.random() < 0.4 else _count(rng, 1, 2048)


def _batch(rng: random.Random) -> int:
    return rng.choice([1, 2]) if rng.random() < 0.5 else _count(rng, 1, 128)


def _size(rng: random.Random) -> list[int]:
    height = _count(rng, 1, 400)
    if rng.random() < 0.3:
        return [height, _count(rng, 1, 672)]
    return [height, min(672, max(1, round(height * rng.uniform(0.7, 1.9))))]


def _pair(rng: random.Random, draw_one: Callable[[], int]) -> list[int]:
    return [draw_one(), draw_one()] if rng.random() < 0.2 else [draw_one()] * 2


def _divisor(rng: random.Random, value: int, most: int) -> int:
    return rng.choice([d for d in range(1, most + 1) if value % d == 0])


def _deform(rng: random.Random, op: str) -> tuple[Shape, Cost]:
    batch, channels, size = _batch(rng), _channels(rng), _size(rng)
    groups = rng.choice([1, 1, 1, _divisor(rng, channels, 64), channels])
    outs = channels if rng.random() < 0.5 else groups * max(1, _channels(rng) // groups)
    kernel = _pair(rng, lambda: rng.choice([1, 2, 3, 3, 3, 4, 5, 6, 7]))
    stride = _pair(rng, lambda: rng.choice([1, 1, 1, 2, 2, 3]))
    dilation = _pair(rng, lambda: rng.choice([1, 1, 1, 2, 4]))
    reach = [d * (k - 1) for d, k in zip(dilation, kernel, strict=True)]
    padded = rng.random() < 0.8
    padding = [(r + 1) // 2 if padded or r >= s else 0 for r, s in zip(reach, size, strict=True)]
    out_size = [(size[i] + 2 * padding[i] - reach[i] - 1) // stride[i] + 1 for i in (0, 1)]
    shape = {
        "batch": batch,
        "channels": channels,
        "outs": outs,
        "size": size,
        "out_size": out_size,
        "kernel": kernel,
        "stride": stride,
        "padding": padding,
        "dilation": dilation,
        "groups": groups,
        "offset_groups": _divisor(rng, channels, 16) if rng.random() < 0.3 else 1,
        "spread": rng.choice([0, 0.5, 2, 2, 10, 50]),
        "mask": op == "taconv2d" or rng.random() < 0.6,
        "bias": rng.random() < 0.5,
    }
    tasks, depth = 1 + (op == "taconv2d"), channels * math.prod(kernel)
    positions, weights = batch * math.prod(out_size), outs * depth // groups
    seconds = tasks * (positions * (2e-8 * depth + 3e-11 * weights) + 1e-5 * groups)
    values = batch * channels * math.prod(size) + tasks * positions * outs + weights
    return shape, Cost(values, seconds)


def _roi(rng: random.Random, op: str) -> tuple[Shape, Cost]:
    shape: Shape = {
        "batch": _batch(rng),
        "channels": _channels(rng),
        "size": _size(rng),  # of the finest map
        "levels": 1 if op == "roi_align" else rng.randint(2, 5),
        "rois": _count(rng, 0, 20_000),
        "largest": rng.choice([0.1, 0.4, 1.0]),  # a RoI's side over the image's
        "output_size": [7, 7] if rng.random() < 0.3 else _pair(rng, lambda: _count(rng, 1, 32)),
        "sampling_ratio": rng.choice([0, 0, 0, 1, 2, 2, 4]),
        "aligned": rng.random() < 0.6,
    }
    if op == "roi_align" and rng.random() < 0.2:  # Mask R-CNN's targets
        shape |= {"channels": 1, "output_size": [28, 28], "sampling_ratio": 0}
        shape["size"] = [rng.randint(100, 400), rng.randint(100, 672)]
    channels, rois, bins = shape["channels"], shape["rois"], math.prod(shape["output_size"])
    cells = math.prod(shape["size"])
    samples = bins * shape["sampling_ratio"] ** 2 or bins + cells * shape["largest"] ** 2 / 5
    values = channels * (shape["batch"] * cells + rois * bins)
    seconds = 4e-9 * rois * (channels + 5) * samples
    if op == "roi_align_sr":
        kernel, stride = rng.choice([(5, 2), (5, 2), (5, 3), (3, 1), (1, 1), (7, 4)])
        outs = channels if rng.random() < 0.6 else _channels(rng)
        shape |= {"outs": outs, "kernel": kernel, "stride": stride, "bias": rng.random() < 0.3}
        values += outs * (channels * kernel + rois * bins / stride)
        seconds += 3e-11 * rois * bins / stride * outs * channels * kernel
    return shape, Cost(values, seconds)


def _gated_pointwise(rng: random.Random, op: str) -> tuple[Shape, Cost]:
    rows, width, units = _count(rng, 1, 20_000), _channels(rng), rng.choice([1, 4, 8, 16, 16, 32])
    shape = {"rows": rows, "width": width, "units": units, "eca": rng.choice([1, 3, 3, 5])}
    if op == "ccr":
        shape["batch"] = _batch(rng)
    return shape, Cost(4 * rows * width * units, 4e-9 * rows * width * units)


def _nms(rng: random.Random, op: str) -> tuple[Shape, Cost]:
    lists, length = _batch(rng), _count(rng, 1, 30_000)
    shape = {
        "lists": lists,
        "length": length,
        "extent": rng.choice([100, 800, 5000]),  # the image's side: small ones are crowded
        "threshold": rng.choice([0.3, 0.5, 0.7]),
        "labels": rng.choice([0, 0, 5, 80]),
    }
    return shape, Cost(5 * lists * length, lists * (1e-5 + 1e-9 * length**2))


_FAMILIES = {
    "nms": _nms,
    **dict.fromkeys(("deform_conv2d", "taconv2d"), _deform),
    **dict.fromkeys(("roi_align", "pyramid_roi_align", "roi_align_sr"), _roi),
    **dict.fromkeys(("afe", "ccr"), _gated_pointwise),
}
