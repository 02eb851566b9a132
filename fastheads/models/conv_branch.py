"""Double-Head's convolutional branch, whose batch norms must not see RoIs that are padding."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models.resnet import Bottleneck
from torchvision.ops import Conv2dNormActivation

from fastheads.core.rois import levels_by_size, rescale_rois
from fastheads.models.losses import widen
from fastheads.nn import PyramidRoIAlign


class ConvBranch(nn.Module):
    """Regression features, from RoIs enlarged after their level is picked."""

    ENLARGEMENT = 1.3

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.pool = PyramidRoIAlign()
        self.conv1 = Conv2dNormActivation(channels, channels, 3)
        self.conv2, self.shortcut = (
            Conv2dNormActivation(channels, width, 1, activation_layer=None) for _ in range(2)
        )
        self.blocks = nn.Sequential(*(Bottleneck(width, width // 4) for _ in range(4)))
        for layer in (self.conv1[0], self.conv2[0], self.shortcut[0]):
            nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")

    def forward(
        self, features: Sequence[Tensor], rois: Tensor, gate: Tensor | None, is_real: Tensor | None
    ) -> Tensor:
        """`is_real` marks the RoIs that are not padding, if any are."""

        def layer(x: Tensor, convolution: nn.Module, norm: nn.Module) -> Tensor:
            return normalise(norm, convolution(x), is_real)

        levels = levels_by_size(rois, len(features))
        x = self.pool(features, rescale_rois(rois, self.ENLARGEMENT), levels=levels, gate=gate)
        x = x.contiguous(memory_format=torch.channels_last)
        hidden = layer(x, self.conv1[0], self.conv1[1]).relu_()
        x = (layer(hidden, *self.conv2) + layer(x, *self.shortcut)).relu_()
        block: Any
        for block in self.blocks:
            hidden = layer(x, block.conv1, block.bn1).relu_()
            hidden = layer(hidden, block.conv2, block.bn2).relu_()
            x = layer(hidden, block.conv3, block.bn3).add_(x).relu_()
        return x.mean((2, 3))


def normalise(norm: Any, maps: Tensor, is_real: Tensor | None) -> Tensor:
    """A batch norm's result and update, with the statistics of the real rows alone."""
    if is_real is None or not norm.training:
        return norm(maps)
    wide, is_real = widen(maps), is_real[:, None, None, None]
    count = (is_real.sum() * maps.shape[2] * maps.shape[3]).to(wide.dtype)
    mean = wide.where(is_real, 0).sum((0, 2, 3)) / count.clamp(min=1)
    centred = (wide - mean[:, None, None]).where(is_real, 0)
    variance = centred.square().sum((0, 2, 3)) / count.clamp(min=1)
    with torch.no_grad():
        norm.num_batches_tracked.add_(1)
        momentum = 1 / norm.num_batches_tracked if norm.momentum is None else norm.momentum
        momentum = momentum * count.clamp(max=1)  # no rows, no update
        unbiased = variance * count / (count - 1).clamp(min=1)
        norm.running_mean.add_(momentum * (mean - norm.running_mean))
        norm.running_var.add_(momentum * (unbiased - norm.running_var))
    scale = norm.weight * (variance + norm.eps).rsqrt()
    return torch.addcmul(norm.bias[:, None, None], centred, scale[:, None, None]).to(maps.dtype)
