"""Non-maximum suppression."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastheads.families import Family, Role

FAMILY = Family(
    "suppression", dict.fromkeys(("boxes", "scores", "labels"), Role.CONSTANT), ("cpu", "cuda")
)


class NmsCall(NamedTuple):
    """Greedy NMS on each list of a batch. Its output's width is the most that it keeps."""

    boxes: Tensor
    scores: Tensor
    iou_threshold: float
    labels: Tensor | None
    max_kept: int | None

    @property
    def family(self) -> Family:
        return FAMILY

    @property
    def primary(self) -> Tensor:
        return self.boxes

    def prepared(self, backend: str) -> "NmsCall":
        if self.labels is None or self.labels.dtype == torch.int64:
            return self
        return self._replace(labels=self.labels.long())
