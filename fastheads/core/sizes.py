"""Sizes that are given for both axes of a map."""

from collections.abc import Sequence
from typing import Any

IntPair = int | Sequence[int]


def pair(value: IntPair, name: str) -> list[int]:
    values: list[Any] = list(value) if isinstance(value, (tuple, list)) else [value, value]
    if len(values) != 2:
        raise RuntimeError(f"{name} must be an int or a pair of ints, got {value}")
    return values


def convolved_size(size: int, kernel: int, stride: int, padding: int, dilation: int = 1) -> int:
    """A convolution's output length along one axis."""
    return (size + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1
