"""The DCNv2 extension of CenterNet and FairMOT. The extension itself is not needed."""

from typing import Any

from torch import Tensor, nn

from fastheads.compat.deform import Convolution, Deformable
from fastheads.core.sizes import IntPair
from fastheads.nn.deform import offset_and_mask, reset_to_zero

__all__ = ["DCN", "DCNv2", "dcn_v2_conv"]

_convolution = Convolution(input_error=RuntimeError, reads_flat=True)


def dcn_v2_conv(
    input: Tensor,
    offset: Tensor,
    mask: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: IntPair,
    padding: IntPair,
    dilation: IntPair,
    deformable_groups: int,
) -> Tensor:
    """A modulated deformable convolution. `mask` is multiplied in as it is."""
    geometry = stride, padding, dilation, 1, deformable_groups
    return _convolution(input, offset, mask, weight, bias, *geometry)


def _convolve(module: Any, input: Tensor, offset: Tensor, mask: Tensor) -> Tensor:
    geometry = module.stride, module.padding, module.dilation, module.deformable_groups
    return dcn_v2_conv(input, offset, mask, module.weight, module.bias, *geometry)


def _samples(module: Any) -> int:
    return module.deformable_groups * module.kernel_size[0] * module.kernel_size[1]


class DCNv2(Deformable):
    """`dcn_v2_conv` with its `weight` and `bias`. It is given the offsets and the mask."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: IntPair,
        stride: IntPair,
        padding: IntPair,
        dilation: IntPair = 1,
        deformable_groups: int = 1,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, padding, dilation)
        self.deformable_groups = deformable_groups
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws `weight` and zeroes `bias`."""
        self._reset_uniform()

    def forward(self, input: Tensor, offset: Tensor, mask: Tensor) -> Tensor:
        samples = _samples(self)
        if offset.shape[1] != 2 * samples or mask.shape[1] != samples:
            raise AssertionError(
                f"offset and mask must have {2 * samples} and {samples} channels, "
                f"got {offset.shape[1]} and {mask.shape[1]}"
            )
        return _convolve(self, input, offset, mask)


class DCN(DCNv2):
    """A `DCNv2` whose `conv_offset_mask` predicts the offsets and the mask, starting from zero."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: IntPair,
        stride: IntPair,
        padding: IntPair,
        dilation: IntPair = 1,
        deformable_groups: int = 1,
    ) -> None:
        super().__init__(
            in_channels, out_channels, kernel_size, stride, padding, dilation, deformable_groups
        )
        # Never dilated, because the extension's is not, and checkpoints were trained with that.
        self.conv_offset_mask = nn.Conv2d(
            in_channels, 3 * _samples(self), self.kernel_size, self.stride, self.padding
        )
        self.init_offset()

    def init_offset(self) -> None:
        """Zeroes `conv_offset_mask`."""
        reset_to_zero(self.conv_offset_mask)

    def forward(self, input: Tensor) -> Tensor:  # type: ignore[override]
        return _convolve(self, input, *offset_and_mask(self.conv_offset_mask(input)))
