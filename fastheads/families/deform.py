"""Deformable convolution and TaConv."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from fastheads.families import Family, Role

FAMILY = Family(
    "deform",
    {
        "input": Role.FEATURE_MAPS,
        "offsets": Role.VARIABLE,
        "masks": Role.VARIABLE,
        "weight": Role.VARIABLE,
        "bias": Role.VARIABLE,
    },
    backends=("cpu", "cuda"),
)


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
    flat_at_minus_one: bool = False  # as in mmcv: no offset gradient at a coordinate of exactly -1

    @property
    def family(self) -> Family:
        return FAMILY

    @property
    def primary(self) -> Tensor:
        return self.input

    def prepared(self, backend: str) -> "DeformCall":
        if backend == "cpu" and not self.weight.is_contiguous():
            return self._replace(weight=self.weight.contiguous())
        return self
