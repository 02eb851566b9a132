"""The baselines' necks: FPN, and Libra R-CNN's balanced pyramid."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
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
        gathered = [_resize(maps, middle, shrink=i < self.MIDDLE) for i, maps in enumerate(levels)]
        mean = (
            torch.stack([maps.permute(0, 2, 3, 1) for maps in gathered]).mean(0).permute(0, 3, 1, 2)
        )
        # An embedded-Gaussian non-local block is attention without the usual scale.
        query, key, value = (
            layer(mean).flatten(2).mT[:, None] for layer in (self.theta, self.phi, self.g)
        )
        attended = F.scaled_dot_product_attention(query, key, value, scale=1.0)
        refined = mean + self.out(attended[:, 0].mT.unflatten(2, mean.shape[2:]))
        return [
            maps + _resize(refined, maps, shrink=i > self.MIDDLE) for i, maps in enumerate(levels)
        ]


def _resize(maps: Tensor, like: Tensor, shrink: bool) -> Tensor:
    size = like.shape[2], like.shape[3]
    return (F.adaptive_max_pool2d(maps, size) if shrink else F.interpolate(maps, size)).to(
        like.dtype
    )
