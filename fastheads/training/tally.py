"""The losses of recent steps. They stay on the device, since each read would leave it idle."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fastheads.models.batch import on_device
from fastheads.models.losses import Losses, mean_over_ranks


class Step(NamedTuple):
    number: int  # from 1
    images: list[int]  # this rank's, as indices into the data set
    losses: dict[str, float]  # means over the ranks
    is_finite_here: bool
    # Whether that was so on any rank.
    is_signalled: bool
    is_checkpoint_due: bool

    @property
    def is_finite(self) -> bool:
        return all(map(math.isfinite, self.losses.values()))


class Tally:
    def __init__(self) -> None:
        self._steps: list[tuple[int, list[int], list[str]]] = []
        self._rows: list[Tensor] = []

    def __len__(self) -> int:
        return len(self._steps)

    def add(
        self, number: int, images: list[int], losses: Losses, signal: int, is_checkpoint_due: bool
    ) -> None:
        """On all ranks together. The flags travel with the losses, so agreeing costs nothing more."""
        own = torch.stack(list(losses.values())).detach()
        # Not Fabric's all_reduce, which begins with a barrier that the host waits for.
        shared = mean_over_ranks(torch.cat([own, on_device([signal, is_checkpoint_due], own)]))
        self._rows.append(torch.cat([shared, own.sum(0, keepdim=True)]))
        self._steps.append((number, images, list(losses)))

    def read(self) -> list[Step]:
        """The steps since the last read. This waits for the device, but needs no other rank."""
        rows = torch.stack(self._rows).tolist() if self._rows else []
        steps = [
            Step(
                number,
                images,
                dict(zip(names, means, strict=True)),
                is_finite_here=math.isfinite(own),
                is_signalled=signal > 0,
                is_checkpoint_due=due > 0,
            )
            for (number, images, names), (*means, signal, due, own) in zip(
                self._steps, rows, strict=True
            )
        ]
        self._steps, self._rows = [], []
        return steps
