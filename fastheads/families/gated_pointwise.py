"""AFE and CCR."""

from typing import NamedTuple

from torch import Tensor

from fastheads.families import Family, Role

FAMILY = Family(
    "gated_pointwise",
    dict.fromkeys(("x", "w1", "b1", "eca", "w2", "b2"), Role.VARIABLE) | {"counts": Role.CONSTANT},
    backends=("cpu", "triton"),
)


class GatedPointwiseCall(NamedTuple):
    """AFE (`pool_dim` 1) or CCR (`pool_dim` 0, within each image's `counts` rows)."""

    x: Tensor
    w1: Tensor
    b1: Tensor | None
    eca: Tensor | None
    w2: Tensor
    b2: Tensor | None
    pool_dim: int
    counts: Tensor | None = None

    @property
    def family(self) -> Family:
        return FAMILY

    @property
    def primary(self) -> Tensor:
        return self.x

    def prepared(self, backend: str) -> "GatedPointwiseCall":
        if self.counts is None:
            return self
        if backend == "cpu":
            return self._replace(counts=self.counts.long())
        return self._replace(counts=self.counts.to(self.x.device, non_blocking=True).contiguous())
