"""What the CUDA and Triton back ends share: which GPUs they serve, and running on the right one."""

import functools
from collections.abc import Callable
from typing import Any

import torch


def why_not(device: torch.device) -> str | None:
    if device.type != "cuda":
        return "the tensors are not on a GPU"
    return "the GPU kernels are for NVIDIA's GPUs" if torch.version.hip else None


@functools.cache
def capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device)


def run_on(index: int, function: Callable[..., Any], *args: Any) -> Any:
    """Calls the function with that GPU as the current one."""
    if index == torch.cuda.current_device():
        return function(*args)
    with torch.cuda.device(index):
        return function(*args)
