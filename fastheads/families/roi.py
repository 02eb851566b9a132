"""RoIAlign on one map or a pyramid, with EGCA's gate and SR's convolution."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastheads.families import Family, Role

FAMILY = Family(
    "roi",
    {
        "features": Role.FEATURE_MAPS,
        "rois": Role.CONSTANT,
        "levels": Role.CONSTANT,
        "gate": Role.VARIABLE,
        "weight": Role.VARIABLE,
        "bias": Role.VARIABLE,
    },
    backends=("cpu", "cuda"),
    read_only_for={"features": ("gate", "weight")},
)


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
    def family(self) -> Family:
        return FAMILY

    @property
    def primary(self) -> Tensor:
        return self.features[0]

    def prepared(self, backend: str) -> "RoiCall":
        call = self
        if call.levels is not None and call.levels.dtype != torch.int64:
            call = call._replace(levels=call.levels.long())
        if backend == "cpu":
            if call.gate is not None and not call.gate.is_contiguous():
                call = call._replace(gate=call.gate.contiguous())
            if call.bias is not None and not call.bias.is_contiguous():
                call = call._replace(bias=call.bias.contiguous())
        elif call.features[0].dtype == torch.float64:
            call = call._replace(rois=call.rois.double())
        elif call.rois.dtype.itemsize < 4:
            call = call._replace(rois=call.rois.float())
        return call
