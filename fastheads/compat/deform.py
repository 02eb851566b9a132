"""The deformable convolution of mmcv, detectron2 and DCNv2, whose kernels share one ancestor."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor, nn

from fastheads.compat.shared import allow_onnx_export
from fastheads.core.sizes import IntPair, convolved_size, pair
from fastheads.nn.deform import DeformWeights
from fastheads.nn.parameters import reset_like_conv
from fastheads.ops import direct


class Convolution(NamedTuple):
    """One library's function, by what sets it apart. Calling it convolves in the input's dtype."""

    input_error: Callable[[str], Exception]  # for an input that is too small, or not 4-dimensional
    reads_flat: bool  # takes each image's first values from an offset or mask of another shape

    def __call__(
        self,
        input: Tensor,
        offset: Tensor,
        mask: Tensor | None,
        weight: Tensor,
        bias: Tensor | None,
        stride: IntPair,
        padding: IntPair,
        dilation: IntPair,
        groups: int,
        offset_groups: int,
    ) -> Tensor:
        if input.dim() != 4:
            raise self.input_error(f"input must have 4 dimensions, got {input.dim()}")
        if weight.dim() != 4 or input.shape[1] != groups * weight.shape[1]:
            raise RuntimeError(
                f"weight must have shape [C_out, {input.shape[1]} / {groups}, kh, kw] for the "
                f"channels of input and groups={groups}, got {list(weight.shape)}"
            )
        geometry = pair(stride, "stride"), pair(padding, "padding"), pair(dilation, "dilation")
        size = list(map(convolved_size, input.shape[2:], weight.shape[2:], *geometry))
        if size[0] < 1 or size[1] < 1:
            raise self.input_error(f"input is too small: the output's size would be {size}")
        samples = offset_groups * weight.shape[2] * weight.shape[3]
        if self.reads_flat and mask is not None:
            offset = _read_flat("offset", offset, [2 * samples, *size])
            mask = _read_flat("mask", mask, [samples, *size])
        elif offset.dim() != 4 or offset.shape[1] != 2 * samples:
            raise RuntimeError(f"offset must have {2 * samples} channels, got {list(offset.shape)}")
        allow_onnx_export()
        operands = input, offset, mask, weight, bias
        return direct.deform_conv2d(*operands, *geometry, flat_at_minus_one=True)


def _read_flat(name: str, maps: Tensor, shape: list[int]) -> Tensor:
    if list(maps.shape[1:]) == shape:
        return maps
    count = shape[0] * shape[1] * shape[2]
    if maps.dim() < 2 or maps.flatten(1).shape[1] < count:
        raise RuntimeError(
            f"{name} must have at least the size {shape}, got {list(maps.shape[1:])}"
        )
    return maps.flatten(1)[:, :count].unflatten(1, shape)


class Deformable(DeformWeights):
    """Leaves checks and initialisation to each library's constructor.

    A user's subclass may override the method that initialises, and counts on when it is called.
    """

    def _check_and_initialise(self) -> None:
        pass

    def _check_unmodulated(self, bias: bool) -> None:
        refuse_bias(bias)
        self._check_groups(AssertionError)

    def _reset_uniform(self) -> None:
        """The bound counts all the input's channels, whatever the groups."""
        reset_like_conv(self.in_channels * self.kernel_size[0] * self.kernel_size[1], self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)


def refuse_bias(bias: bool) -> None:
    if bias:
        raise AssertionError("bias must be False: the unmodulated convolution has none")
