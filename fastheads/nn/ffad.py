"""FFAD's neck: multi-flow feature fusion, then a task-adaptive convolution on each level."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastheads.nn.deform import DCNv2, TaConv
from fastheads.nn.parameters import reset_xavier

Resample = Callable[[Tensor, Tensor], Tensor]  # a neighbouring level, to the size of a given one


def _down(finer: Tensor, like: Tensor) -> Tensor:
    return F.max_pool2d(finer, 3, 2, 1)


def _up(coarser: Tensor, like: Tensor) -> Tensor:
    return F.interpolate(coarser, like.shape[2:], mode="bilinear").to(like.dtype)


class _Fusion(nn.Module):
    """The sum of two maps, each times a one-channel gate that it predicts for itself."""

    def __init__(self, channels: int, gates: bool) -> None:
        super().__init__()
        self.gates = nn.ModuleList(nn.Linear(channels, 1) for _ in range(2 if gates else 0))
        reset_xavier(*self.gates)

    def forward(self, own: Tensor, neighbour: Tensor) -> Tensor:
        if not self.gates:
            return own + neighbour
        # A 1x1 convolution to one channel is much faster as a product along the channels.
        own_gate, neighbour_gate = (
            gate(maps.permute(0, 2, 3, 1)).sigmoid().permute(0, 3, 1, 2)
            for gate, maps in zip(self.gates, (own, neighbour), strict=True)
        )
        return torch.addcmul(own * own_gate, neighbour, neighbour_gate)


class _Subnetwork(nn.Module):
    """Passes features from the first level of a list to the last, through three nodes a level."""

    def __init__(
        self,
        channels: int,
        levels: int,
        resample: Resample,
        flows: int,
        gates: bool,
        deform_after: int | None,
    ) -> None:
        super().__init__()
        self.resample, self.deform_after = resample, deform_after
        fused_levels = range(levels - 1)
        self.first = nn.ModuleList(_Fusion(channels, gates) for _ in fused_levels)
        self.second = nn.ModuleList(_Fusion(channels, gates) for _ in fused_levels if flows == 5)
        self.deform = nn.ModuleList(DCNv2(channels, channels) for _ in fused_levels if deform_after)
        reset_xavier(*self.deform)

    def forward(self, levels: Sequence[Tensor]) -> list[Tensor]:
        middle, outputs = levels[0], [levels[0]]
        for i, level in enumerate(levels[1:]):
            middle = self.first[i](self._node(1, i, level), self.resample(middle, level))
            last = middle = self._node(2, i, middle)
            if self.second:
                last = self.second[i](middle, self.resample(outputs[-1], level))
            outputs.append(self._node(3, i, last))
        return outputs

    def _node(self, node: int, i: int, maps: Tensor) -> Tensor:
        return self.deform[i](maps) if node == self.deform_after else maps


class MF3M(nn.Module):
    """Fuses a pyramid of `channels`-wide maps, finest first, each half the size of the last.

    Args:
        flows: 5, or 3 to leave out the second flow of each direction.
        gates: whether each edge into a sum has a spatial gate.
        deform_after: the node of each level that a deformable convolution follows: 1, 2, 3 or None.
    """

    def __init__(
        self,
        channels: int = 256,
        levels: int = 5,
        *,
        flows: int = 5,
        gates: bool = True,
        deform_after: int | None = 2,
    ) -> None:
        super().__init__()
        if flows not in (3, 5):
            raise ValueError(f"flows must be 3 or 5, got {flows!r}")
        if deform_after not in (1, 2, 3, None):
            raise ValueError(f"deform_after must be 1, 2, 3 or None, got {deform_after!r}")
        self.fine_to_coarse = _Subnetwork(channels, levels, _down, flows, gates, deform_after)
        self.coarse_to_fine = _Subnetwork(channels, levels, _up, flows, gates, deform_after)
        self.merge = nn.ModuleList(nn.Conv2d(2 * channels, channels, 1) for _ in range(levels))
        reset_xavier(*self.merge)

    def forward(self, levels: Sequence[Tensor]) -> list[Tensor]:
        if len(levels) != len(self.merge):
            raise RuntimeError(f"MF3M was built for {len(self.merge)} levels, got {len(levels)}")
        pairs = zip(
            self.fine_to_coarse(levels), self.coarse_to_fine(levels[::-1])[::-1], strict=True
        )
        return [merge(torch.cat(both, 1)) for merge, both in zip(self.merge, pairs, strict=True)]


class FFAD(nn.Module):
    """Backbone maps, finest first, to a classification pyramid and a regression pyramid.

    Each input gets a 1x1 lateral, and strided convolutions extend those to `levels`. With
    `taconv=False` the two pyramids are the same. The other options are `MF3M`'s.
    """

    def __init__(
        self,
        in_channels: Sequence[int],
        channels: int = 256,
        levels: int = 5,
        *,
        flows: int = 5,
        gates: bool = True,
        deform_after: int | None = 2,
        taconv: bool = True,
    ) -> None:
        super().__init__()
        if levels < len(in_channels):
            raise ValueError(f"levels must be at least the {len(in_channels)} inputs, got {levels}")
        self.laterals = nn.ModuleList(nn.Conv2d(width, channels, 1) for width in in_channels)
        self.extras = nn.ModuleList(
            nn.Conv2d(channels, channels, 3, 2, 1) for _ in range(levels - len(in_channels))
        )
        self.mf3m = MF3M(channels, levels, flows=flows, gates=gates, deform_after=deform_after)
        self.taconvs = nn.ModuleList(TaConv(channels, channels) for _ in range(levels) if taconv)
        reset_xavier(*self.laterals, *self.extras, *self.taconvs)

    def forward(self, features: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        if len(features) != len(self.laterals):
            raise RuntimeError(
                f"FFAD was built for {len(self.laterals)} inputs, got {len(features)}"
            )
        levels = [lateral(maps) for lateral, maps in zip(self.laterals, features, strict=True)]
        for extra in self.extras:
            levels.append(extra(levels[-1]))
        levels = self.mf3m(levels)
        if not self.taconvs:
            return levels, levels
        tasks = [taconv(maps) for taconv, maps in zip(self.taconvs, levels, strict=True)]
        return [cls for cls, _ in tasks], [reg for _, reg in tasks]
