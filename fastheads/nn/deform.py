"""Deformable convolution and TaConv."""

import torch
from torch import Tensor, nn

from fastheads import ops
from fastheads.core.sizes import IntPair, pair
from fastheads.nn.parameters import reset_like_conv


def _tuple(value: IntPair, name: str) -> tuple[int, int]:
    first, second = pair(value, name)
    return first, second


def reset_to_zero(predictor: nn.Conv2d) -> None:
    """Makes every predicted offset 0 and every mask 1/2, so that training starts from a plain grid."""
    for parameter in (predictor.weight, predictor.bias):
        if parameter is not None:
            nn.init.zeros_(parameter)


def offset_and_mask(predicted: Tensor) -> tuple[Tensor, Tensor]:
    """The first two thirds of the channels are offsets, and the rest are the mask's logits."""
    samples = predicted.shape[1] // 3
    offset, logits = predicted.split([2 * samples, samples], dim=1)
    return offset, logits.sigmoid()


class DeformWeights(nn.Module):
    """The parameters and geometry of a deformable convolution, as `nn.Conv2d` names them."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: IntPair,
        stride: IntPair = 1,
        padding: IntPair = 0,
        dilation: IntPair = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        super().__init__()
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size = _tuple(kernel_size, "kernel_size")
        self.stride = _tuple(stride, "stride")
        self.padding = _tuple(padding, "padding")
        self.dilation = _tuple(dilation, "dilation")
        self.weight = nn.Parameter(
            torch.empty(out_channels, in_channels // groups, *self.kernel_size)
        )
        self.bias = nn.Parameter(torch.empty(out_channels)) if bias else None
        self._check_and_initialise()

    def _check_and_initialise(self) -> None:
        """The constructor's last step, which each library's front end takes in its own way."""
        self._check_groups(ValueError)
        self.reset_parameters()

    def _check_groups(self, error: type[Exception]) -> None:
        for name in ("in_channels", "out_channels"):
            if (channels := getattr(self, name)) % self.groups != 0:
                raise error(f"{name} must be divisible by groups, got {channels} and {self.groups}")

    def reset_parameters(self) -> None:
        reset_like_conv(self.weight[0].numel(), self.weight, self.bias)

    def offset_predictor(self, channels: int) -> nn.Conv2d:
        """A convolution with one output pixel for each of this one's."""
        return nn.Conv2d(
            self.in_channels, channels, self.kernel_size, self.stride, self.padding, self.dilation
        )

    def extra_repr(self) -> str:
        return (
            f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}, "
            f"stride={self.stride}, padding={self.padding}, dilation={self.dilation}, "
            f"groups={self.groups}, bias={getattr(self, 'bias', None) is not None}"
        )


class DeformConv2d(DeformWeights):
    """`ops.deform_conv2d` with the constructor and state dict of torchvision's module."""

    def forward(self, input: Tensor, offset: Tensor, mask: Tensor | None = None) -> Tensor:
        return ops.deform_conv2d(
            input, offset, self.weight, self.bias, self.stride, self.padding, self.dilation, mask
        )


class TaConv(DeformWeights):
    """FFAD's task-adaptive convolution: `[N, C, H, W]` to a classification and a regression map.

    `conv_offset` predicts each task's offsets and then its mask logits, classification first. It
    starts at zero, so both outputs start as a plain convolution with every sample halved.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: IntPair = 3,
        stride: IntPair = 1,
        padding: IntPair = 1,
        dilation: IntPair = 1,
        groups: int = 1,
        offset_groups: int = 1,
        bias: bool = True,
    ) -> None:
        super().__init__(
            in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias
        )
        self.samples = offset_groups * self.kernel_size[0] * self.kernel_size[1]
        self.conv_offset = self.offset_predictor(2 * 3 * self.samples)
        reset_to_zero(self.conv_offset)

    def forward(self, input: Tensor) -> tuple[Tensor, Tensor]:
        offset_cls, mask_cls, offset_reg, mask_reg = self.conv_offset(input).split(
            [2 * self.samples, self.samples] * 2, dim=1
        )
        tasks = offset_cls, mask_cls.sigmoid(), offset_reg, mask_reg.sigmoid()
        return ops.taconv2d(
            input, *tasks, self.weight, self.bias, self.stride, self.padding, self.dilation
        )


class DCNv2(DeformWeights):
    """A modulated deformable convolution that predicts its own offsets and masks, from zero."""

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: IntPair = 3, padding: IntPair = 1
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, padding=padding)
        self.samples = self.kernel_size[0] * self.kernel_size[1]
        self.conv_offset = self.offset_predictor(3 * self.samples)
        reset_to_zero(self.conv_offset)

    def forward(self, input: Tensor) -> Tensor:
        offset, mask = offset_and_mask(self.conv_offset(input))
        return ops.deform_conv2d(
            input, offset, self.weight, self.bias, padding=self.padding, mask=mask
        )
