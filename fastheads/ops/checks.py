"""Argument checks. Like torch's own ops, they raise RuntimeError; each names its argument."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastheads.core.precision import HALF_DTYPES

FLOATS = (torch.float32, torch.float64, *HALF_DTYPES)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
MAX_SIDE = 1 << 28  # positions along a side are 32-bit in the kernels


def parameter_dtypes(features: Tensor) -> tuple[torch.dtype, ...]:
    """Weights match the features, or stay in float32 beside half ones."""
    return (features.dtype, torch.float32) if features.dtype in HALF_DTYPES else (features.dtype,)


def modulation_dtypes(features: Tensor) -> tuple[torch.dtype, ...]:
    """Offsets, masks and gates may have any floating dtype that need not be narrowed."""
    return FLOATS if features.dtype == torch.float64 else (torch.float32, *HALF_DTYPES)


def check_tensor(
    name: str,
    tensor: Tensor | None,
    shape: Sequence[int | str],
    dtypes: Sequence[torch.dtype] | None,
    device: torch.device | None = None,
) -> None:
    """A string in `shape` stands for any size, and None for any dtype. A tensor of None passes."""
    if tensor is None:
        return
    if tensor.layout != torch.strided:
        raise RuntimeError(f"{name} must be a dense tensor, got {tensor.layout}")
    if device is not None and tensor.device != device:
        raise RuntimeError(f"{name} is on {tensor.device}, but the features are on {device}")
    if dtypes is not None:
        check_dtype(name, tensor, dtypes)
    sizes = tensor.shape
    if len(sizes) == len(shape):
        for axis, expected in enumerate(shape):
            if type(expected) is not str and sizes[axis] != expected:
                break
        else:
            return
    raise RuntimeError(f"{name} must have shape [{', '.join(map(str, shape))}], got {list(sizes)}")


def check_dtype(name: str, tensor: Tensor | None, dtypes: Sequence[torch.dtype]) -> None:
    if tensor is not None and tensor.dtype not in dtypes:
        allowed = " or ".join(str(dtype) for dtype in dtypes)
        raise RuntimeError(f"{name} must have dtype {allowed}, got {tensor.dtype}")


def check_range(name: str, value: int, least: int, most: int = MAX_SIDE) -> None:
    if not least <= value <= most:
        raise RuntimeError(f"{name} must be from {least} to {most}, got {value}")


def check_pair(name: str, values: Sequence[int], least: int, most: int = MAX_SIDE) -> None:
    if len(values) != 2:
        raise RuntimeError(f"{name} must be a pair of ints, got {list(values)}")
    if not (least <= values[0] <= most and least <= values[1] <= most):
        raise RuntimeError(f"{name} must be from {least} to {most}, got {list(values)}")
