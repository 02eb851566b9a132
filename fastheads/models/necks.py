"""The baselines' necks: FPN, and Libra R-CNN's balanced pyramid."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torchvision.ops import FeaturePyramidNetwork
from torchvision.ops.feature_pyramid_network import ExtraFPNBlock

from fastheads.nn.parameters import reset_normal, reset_xavier


class StridedLevels(ExtraFPNBlock):
    """P6 and P7, from P5 or, given its channel count, from the backbone's last map."""

    def __init__(
        self, channels: int, backbone_channels: int | None = None, relu: bool = False
    ) -> None:
        super().__init__()
        self.from_backbone, self.relu = backbone_channels is not None, relu
        self.p6 = nn.Conv2d(backbone_channels or channels, channels, 3, 2, 1)
        self.p7 = nn.Conv2d(channels, channels, 3, 2, 1)

    def forward(
        self, results: list[Tensor], x: list[Tensor], names: list[str]
    ) -> tuple[list[Tensor], list[str]]:
        p6 = self.p6(x[-1] if self.from_backbone else results[-1])
        return [*results, p6, self.p7(p6.relu() if self.relu else p6)], [*names, "p6", "p7"]


class FPN(FeaturePyramidNetwork):
    """torchvision's, on lists and with Xavier weights."""

    def __init__(self, in_channels: Sequence[int], channels: int, extra: ExtraFPNBlock) -> None:
        super().__init__(list(in_channels), channels, extra)
        reset_xavier(*(module for module in self.modules() if isinstance(module, nn.Conv2d)))

    def forward(self, features: Sequence[Tensor]) -> list[Tensor]:
        return list(super().forward({str(i): maps for i, maps in enumerate(features)}).values())


class BalancedPyramid(nn.Module):
    """Averages all levels at the third one's size, refines that, and adds it back to each."""

    MIDDLE = 2

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.theta, self.phi, self.g, self.out = (
            nn.Conv2d(channels, channels, 1) for _ in range(4)
        )
        reset_normal(0.01, self.theta, self.phi, self.g)
        reset_normal(0, self.out)

    def forward(self, levels: Sequence[Tensor]) -> list[Tensor]:
        middle = levels[self.MIDDLE]
        finer = [_shrink(maps, middle) for maps in levels[: self.MIDDLE]]
        coarser = [_enlarge(maps, middle) for maps in levels[self.MIDDLE + 1 :]]
        gathered = [*finer, middle, *coarser]
        mean = (
            torch.stack([maps.permute(0, 2, 3, 1) for maps in gathered]).mean(0).permute(0, 3, 1, 2)
        )
        # An embedded-Gaussian non-local block is attention without the usual scale.
        query, key, value = (
            layer(mean).flatten(2).mT[:, None] for layer in (self.theta, self.phi, self.g)
        )
        attended = F.scaled_dot_product_attention(query, key, value, scale=1.0)
        refined = mean + self.out(attended[:, 0].mT.unflatten(2, mean.shape[2:]))
        finer = [_enlarge(refined, maps) for maps in levels[: self.MIDDLE]]
        coarser = [_shrink(refined, maps) for maps in levels[self.MIDDLE + 1 :]]
        parts = [*finer, refined, *coarser]
        return [maps + part for maps, part in zip(levels, parts, strict=True)]


def _enlarge(maps: Tensor, like: Tensor) -> Tensor:
    """Nearest upsampling. ONNX Runtime's rounds otherwise at some sizes, so an export gathers."""
    if not torch.compiler.is_exporting():
        return F.interpolate(maps, like.shape[2:]).to(like.dtype)
    for axis in (2, 3):
        cells = torch.arange(like.shape[axis], dtype=torch.float32, device=maps.device)
        step = cells.new_full((1,), maps.shape[axis]) / cells.new_full((1,), like.shape[axis])
        maps = maps.index_select(axis, (cells * step).long())
    return maps.to(like.dtype)


def _shrink(maps: Tensor, like: Tensor) -> Tensor:
    """`adaptive_max_pool2d` by a factor of at most 5. A graph gets other forms, as ONNX lacks it."""
    (height, width), (rows, columns) = maps.shape[2:], like.shape[2:]
    if not torch.compiler.is_compiling():
        return F.adaptive_max_pool2d(maps, (rows, columns))
    for factor in (2, 4):
        if statically_known_true((height == factor * rows) & (width == factor * columns)):
            return F.max_pool2d(maps, factor)
    for axis in (3, 2):
        before, after = maps.shape[axis], like.shape[axis]
        cells = torch.arange(after, device=maps.device)[:, None]
        first, last = cells * before // after, ((cells + 1) * before - 1) // after
        windows = (first + torch.arange(6, device=maps.device)).minimum(last)
        maps = maps[(slice(None),) * axis + (windows,)].max(axis + 1).values
    return maps
