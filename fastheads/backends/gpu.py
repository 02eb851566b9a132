"""What the CUDA and Triton back ends share: the device, its stream, and memory layouts."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastheads.calls import Call


class Stream(NamedTuple):
    device: int
    handle: int


class Device(NamedTuple):
    capability: tuple[int, int]
    multiprocessors: int


def why_not(call: Call) -> str | None:
    if not call.lead.is_cuda:
        return "the tensors are not on a GPU"
    return "the GPU kernels are for NVIDIA's GPUs" if torch.version.hip else None


@functools.cache
def describe(device: torch.device) -> Device:
    properties = torch.cuda.get_device_properties(device)
    return Device((properties.major, properties.minor), properties.multi_processor_count)


@contextmanager
def launching(device: torch.device) -> Iterator[Stream]:
    """Makes `device` current and gives its current stream."""
    # Autocast still applies inside an op, and must not narrow a float32 backward pass.
    autocast = torch.is_autocast_enabled("cuda")
    with (
        torch.cuda.device(device),
        torch.autocast("cuda", enabled=False) if autocast else nullcontext(),
    ):
        yield Stream(device.index, torch.cuda.current_stream(device).cuda_stream)


def allows_tf32(call: Call) -> bool:
    """Follows the setting of the op being replaced: a matmul, or SR's cuDNN convolution."""
    cudnn: Any = torch.backends.cudnn
    settings = torch.backends.cuda.matmul if call.family == "deform" else cudnn.conv
    return settings.fp32_precision == "tf32"


def aligned(tensor: Tensor) -> Tensor:
    """The dense tensor, or a copy if it starts off a 16-byte boundary."""
    return tensor if tensor.data_ptr() % 16 == 0 else tensor.clone()


def channels_last(maps: Tensor) -> Tensor:
    return aligned(maps.contiguous(memory_format=torch.channels_last))


def pixel_rows(maps: Tensor) -> Tensor:
    """`[N, C, H, W]` as a contiguous `[N * H * W, C]`: a view, if the maps are channels-last."""
    return channels_last(maps).permute(0, 2, 3, 1).reshape(-1, maps.shape[1])


@contextmanager
def writing_pixel_rows(results: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Gives a `[N * H * W, C]` matrix for each of `results`, whose contents end up there."""
    buffers = [
        maps
        if maps.is_contiguous(memory_format=torch.channels_last) and maps.data_ptr() % 16 == 0
        else torch.empty_like(maps, memory_format=torch.channels_last)
        for maps in results
    ]
    yield [pixel_rows(buffer) for buffer in buffers]
    for maps, buffer in zip(results, buffers, strict=True):
        if buffer is not maps:
            maps.copy_(buffer)
