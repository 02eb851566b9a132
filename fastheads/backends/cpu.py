"""The vectorised C++ kernels. They compute in float32 or float64."""

import functools
import os
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from fastheads.backends import native
from fastheads.families import Call


def load() -> native.Loaded:
    return native.load("fastheads._cpu", "fastheads was not built: install it with pip")


def _module() -> Any:
    return load().module


@functools.cache
def instruction_set() -> str:
    supported = list(_module().instruction_sets)
    name = os.environ.get("FASTHEADS_CPU_ISA", "").lower() or supported[0]
    if name not in supported:
        raise RuntimeError(
            f"FASTHEADS_CPU_ISA is {name!r}, but this processor runs only {', '.join(supported)}"
        )
    return name


def kernels() -> ModuleType:
    return _module().instruction_sets[instruction_set()]


def why_not(device: torch.device) -> str | None:
    return load().error if device.type == "cpu" else f"the tensors are on {device}"


def forward(call: Call, outputs: Sequence[Tensor]) -> None:
    kernel = getattr(kernels(), call.family.name + "_forward")
    kernel(call.prepared("cpu"), outputs, torch.get_num_threads(), _allocate)


def backward(call: Call, grad_outputs: Sequence[Tensor], grads: Call) -> None:
    kernel = getattr(kernels(), call.family.name + "_backward")
    kernel(call.prepared("cpu"), grad_outputs, grads, torch.get_num_threads(), _allocate)


def on_huge_pages(fresh: Tensor) -> Tensor:
    """Makes the first write to a large new tensor several times cheaper."""
    if fresh.is_cpu and _module():
        _module().advise_huge_pages(fresh.data_ptr(), fresh.nbytes)
    return fresh


def _allocate(size: int) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu")
