"""Each op as standard ONNX operators. The arguments are those of its schema, less `backend`."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from fastheads.core.rois import FINEST_SCALE, LEVEL_EPSILON

Value = Any
FLOAT, INT64 = 1, 7  # ONNX's codes for the types


class Builder(Protocol):
    """Adds nodes for either of torch's exporters."""

    def __call__(self, operator: str, *inputs: Value | None, **attributes: Any) -> Value: ...
    def ints(self, values: int | Sequence[int]) -> Value: ...
    def number(self, value: float, like: Value) -> Value: ...
    def size(self, value: Value, dim: int) -> int: ...
    def top_k(self, rows: Value, count: Value) -> tuple[Value, Value]: ...


def _like(node: Builder, value: Value | None, like: Value) -> Value | None:
    return None if value is None else node("CastLike", value, like)


def deform_conv2d(
    node: Builder,
    input: Value,
    offset: Value,
    mask: Value | None,
    weight: Value,
    bias: Value | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
) -> Value:
    kernel = [node.size(weight, 2), node.size(weight, 3)]
    return node(
        "DeformConv",
        input,
        *(_like(node, operand, input) for operand in (weight, offset, bias, mask)),
        kernel_shape=kernel,
        strides=list(stride),
        pads=[*padding, *padding],
        dilations=list(dilation),
        group=node.size(input, 1) // node.size(weight, 1),
        offset_group=node.size(offset, 1) // (2 * kernel[0] * kernel[1]),
    )


def taconv2d(node: Builder, input: Value, *rest: Any) -> tuple[Value, Value]:
    return deform_conv2d(node, input, *rest[:2], *rest[4:]), deform_conv2d(node, input, *rest[2:])


def _images(node: Builder, rois: Value) -> Value:
    return node("Cast", node("Gather", rois, node.ints(0), axis=1), to=INT64)


def _columns(node: Builder, rois: Value, first: int, last: int) -> Value:
    return node("Slice", rois, node.ints([first]), node.ints([last]), node.ints([1]))


def roi_align(
    node: Builder,
    input: Value,
    rois: Value,
    scale: float,
    output_size: Sequence[int],
    sampling_ratio: int,
    aligned: bool,
) -> Value:
    return node(
        "RoiAlign",
        input,
        _like(node, _columns(node, rois, 1, 5), input),
        _images(node, rois),
        coordinate_transformation_mode="half_pixel" if aligned else "output_half_pixel",
        output_height=output_size[0],
        output_width=output_size[1],
        sampling_ratio=max(sampling_ratio, 0),
        spatial_scale=float(scale),
    )


def _levels_by_size(node: Builder, rois: Value, level_count: int) -> Value:
    sides = node("Relu", node("Sub", _columns(node, rois, 3, 5), _columns(node, rois, 1, 3)))
    area = node("Mul", *(node("Gather", sides, node.ints(axis), axis=1) for axis in (0, 1)))
    size = node(
        "Add",
        node("Div", node("Sqrt", area), node.number(FINEST_SCALE, rois)),
        node.number(LEVEL_EPSILON, rois),
    )
    levels = node("Mul", _images(node, rois), node.ints(0))
    for level in range(1, level_count):
        reached = node("GreaterOrEqual", size, node.number(2**level, rois))
        levels = node("Add", levels, node("Cast", reached, to=INT64))
    return levels


def pyramid_roi_align(
    node: Builder,
    features: Sequence[Value],
    rois: Value,
    scales: Sequence[float],
    output_size: Sequence[int],
    sampling_ratio: int,
    aligned: bool,
    levels: Value | None,
    gate: Value | None,
) -> Value:
    if levels is None:
        levels = _levels_by_size(node, rois, len(features))
    levels = node("Cast", levels, to=INT64)
    chosen = [
        node("Squeeze", node("NonZero", node("Equal", levels, node.ints(level))), node.ints([0]))
        for level in range(len(features))
    ]
    parts = [
        roi_align(
            node, maps, node("Gather", rois, indices), scale, output_size, sampling_ratio, aligned
        )
        for maps, scale, indices in zip(features, scales, chosen, strict=True)
    ]
    # The parts are in level order; scattering 0, 1, 2... by their indices inverts that order.
    order = node("Concat", *chosen, axis=0)
    ranks = node("Range", node.ints(0), node("Size", order), node.ints(1))
    pooled = node(
        "Gather", node("Concat", *parts, axis=0), node("ScatterElements", order, order, ranks)
    )
    if gate is None:
        return pooled
    rows = node("Gather", _like(node, gate, pooled), _images(node, rois))
    return node("Mul", pooled, node("Unsqueeze", rows, node.ints([2, 3])))


def roi_align_sr(node: Builder, features: Sequence[Value], *rest: Any) -> Value:
    *pooling, weight, bias, stride, padding = rest
    pooled, (height, width) = pyramid_roi_align(node, features, *pooling), pooling[2]
    flat = node("Reshape", pooled, node.ints([-1, node.size(weight, 1), height * width]))
    operands = (_like(node, operand, pooled) for operand in (weight, bias))
    return node("Conv", flat, *operands, strides=[stride], pads=[padding, padding])


def _gated_pointwise(
    node: Builder,
    pool: Callable[[Value], Value],
    spread: Callable[[Value], Value],
    x: Value,
    *parameters: Any,
) -> Value:
    """`pool` takes `[N, d, r]` to the means, and `spread` takes the gains back to its shape."""
    w1, b1, eca, w2, b2 = (_like(node, parameter, x) for parameter in parameters)
    hidden = node("Mul", node("Unsqueeze", x, node.ints([2])), w1)
    hidden = node("Relu", hidden if b1 is None else node("Add", hidden, b1))
    gains = w2
    if eca is not None:
        taps, units = node.size(parameters[2], 0), node.size(parameters[0], 0)
        padded = node("Pad", pool(hidden), node.ints([0, 0, taps // 2] * 2))
        logits = [
            node(
                "Mul",
                node("Slice", padded, node.ints([tap]), node.ints([tap + units]), node.ints([2])),
                node("Gather", eca, node.ints(tap)),
            )
            for tap in range(taps)
        ]
        gains = spread(node("Mul", node("Sigmoid", node("Sum", *logits)), w2))
    y = node("Add", x, node("ReduceSum", node("Mul", hidden, gains), node.ints([2]), keepdims=0))
    return y if b2 is None else node("Add", y, b2)


def afe(node: Builder, *operands: Any) -> Value:
    return _gated_pointwise(
        node, lambda h: node("ReduceMean", h, node.ints([1])), lambda g: g, *operands
    )


def ccr(node: Builder, *operands_and_counts: Any) -> Value:
    *operands, counts = operands_and_counts
    if counts is None:
        return _gated_pointwise(
            node, lambda h: node("ReduceMean", h, node.ints([0])), lambda g: g, *operands
        )
    x, counts = operands[0], node("Cast", counts, to=INT64)
    rows = node("Range", node.ints(0), node("Gather", node("Shape", x), node.ints(0)), node.ints(1))
    ends = node("CumSum", counts, node.ints(0))
    passed = node("GreaterOrEqual", node("Unsqueeze", rows, node.ints([1])), ends)
    images = node("ReduceSum", node("Cast", passed, to=INT64), node.ints([1]), keepdims=0)

    # A product with a table of which row is whose. TensorRT takes no scatter that adds.
    every = node("Range", node.ints(0), node("Size", counts), node.ints(1))
    members = _like(node, node("Equal", node("Unsqueeze", every, node.ints([1])), images), x)
    sizes = node("Unsqueeze", node("Max", counts, node.ints(1)), node.ints([1]))
    shares = node("Div", members, _like(node, sizes, x))

    def pool(hidden: Value) -> Value:
        shape = node("Concat", node("Shape", counts), node("Shape", hidden, start=1), axis=0)
        return node("Reshape", node("MatMul", shares, node("Flatten", hidden, axis=1)), shape)

    return _gated_pointwise(node, pool, lambda gains: node("Gather", gains, images), *operands)


def nms(
    node: Builder,
    boxes: Value,
    scores: Value,
    iou_threshold: float,
    labels: Value | None,
    max_kept: int | None,
) -> Value:
    if not 0 <= iou_threshold <= 1:
        raise RuntimeError(f"ONNX needs an iou_threshold from 0 to 1, got {iou_threshold}")
    scores = node("Cast", scores, to=FLOAT)
    lowest, length = node.number(-math.inf, scores), node("Shape", scores, start=1)
    width = length if max_kept is None else node.ints([max_kept])
    by_label = node("Unsqueeze", scores, node.ints([1]))
    if labels is not None:  # a row of scores for each label from the least to the greatest
        labels = node("Unsqueeze", node("Cast", labels, to=INT64), node.ints([1]))
        least, greatest = (node(end, labels, keepdims=0) for end in ("ReduceMin", "ReduceMax"))
        every = node("Range", least, node("Add", greatest, node.ints(1)), node.ints(1))
        by_label = node(
            "Where",
            node("Equal", labels, node("Unsqueeze", every, node.ints([1]))),
            by_label,
            lowest,
        )
    thresholds = node.number(iou_threshold, scores), lowest
    selected = node(
        "NonMaxSuppression", node("Cast", boxes, to=FLOAT), by_label, width, *thresholds
    )
    places = node("Gather", selected, node.ints([0, 2]), axis=1)
    nothing = node("Expand", lowest, node("Shape", scores))
    surviving = node("ScatterND", nothing, places, node("GatherND", scores, places))
    # TopK needs at least `width` entries, and puts equal ones in the order of their indices.
    padding = node("Concat", node.ints([0, 0, 0]), width, axis=0)
    best, indices = node.top_k(node("Pad", surviving, padding, lowest), width)
    return node("Where", node("Greater", best, lowest), indices, node.ints(-1))


TRANSLATIONS: dict[str, Callable[..., Any]] = {
    "deform_conv2d": deform_conv2d,
    "mmcv_deform_conv2d": deform_conv2d,
    "taconv2d": taconv2d,
    "roi_align": roi_align,
    "pyramid_roi_align": pyramid_roi_align,
    "roi_align_sr": roi_align_sr,
    "afe": afe,
    "ccr": ccr,
    "nms": nms,
}
