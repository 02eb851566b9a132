"""The operands of each op family, as back ends receive them.

The native modules read these tuples by position (csrc/common/casters.h). A backward pass gets a
second tuple of the same type, with the gradients to fill in place of the tensors and None elsewhere.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from torch import Tensor


class DeformCall(NamedTuple):
    """A deformable convolution, with an offset map and a mask for each of one or two tasks."""

    input: Tensor
    offsets: list[Tensor]
    masks: list[Tensor | None]
    weight: Tensor
    bias: Tensor | None
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]

    @property
    def family(self) -> str:
        return "deform"

    @property
    def lead(self) -> Tensor:
        """The operand whose device and dtype the outputs take."""
        return self.input

    @property
    def slots(self) -> tuple[Tensor | None, ...]:
        """Every place for a tensor, in order."""
        return self.input, *self.offsets, *self.masks, self.weight, self.bias

    @property
    def taps(self) -> int:
        return self.weight.shape[2] * self.weight.shape[3]

    @property
    def groups(self) -> int:
        return self.input.shape[1] // self.weight.shape[1]

    @property
    def offset_groups(self) -> int:
        return self.offsets[0].shape[1] // (2 * self.taps)

    @property
    def run_channels(self) -> int:
        """The most channels that always lie in one weight group and one offset group."""
        return math.gcd(self.weight.shape[1], self.input.shape[1] // self.offset_groups)


class RoiCall(NamedTuple):
    """RoIAlign over a pyramid, then the gate if any, then SR's convolution if there is a weight."""

    features: list[Tensor]
    rois: Tensor
    scales: Sequence[float]
    output_size: Sequence[int]
    sampling_ratio: int
    aligned: bool
    levels: Tensor | None = None
    gate: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None
    stride: int = 1
    padding: int = 0

    @property
    def family(self) -> str:
        return "roi"

    @property
    def lead(self) -> Tensor:
        return self.features[0]

    @property
    def slots(self) -> tuple[Tensor | None, ...]:
        return *self.features, self.rois, self.levels, self.gate, self.weight, self.bias


class GatedPointwiseCall(NamedTuple):
    """AFE (`pool_dim` 1) or CCR (`pool_dim` 0, within each run of `counts` rows)."""

    x: Tensor
    w1: Tensor
    b1: Tensor | None
    eca: Tensor | None
    w2: Tensor
    b2: Tensor | None
    pool_dim: int
    counts: Tensor | None = None

    @property
    def family(self) -> str:
        return "gated_pointwise"

    @property
    def lead(self) -> Tensor:
        return self.x

    @property
    def slots(self) -> tuple[Tensor | None, ...]:
        return self.x, self.w1, self.b1, self.eca, self.w2, self.b2, self.counts


Call = DeformCall | RoiCall | GatedPointwiseCall
AnyCall = TypeVar("AnyCall", bound=Call)


def _map_tensors(function: Callable[[Tensor], Any], values: Iterable[Any]) -> list[Any]:
    """The values with `function` applied to each tensor, inside lists too, in order."""
    return [
        function(value)
        if isinstance(value, Tensor)
        else _map_tensors(function, value)
        if type(value) is list
        else value
        for value in values
    ]


def map_call(function: Callable[[Tensor], Any], call: AnyCall) -> AnyCall:
    return type(call)(*_map_tensors(function, call))
