"""The Triton back end. Triton itself is imported when an op first needs it."""

import functools
import importlib
from collections.abc import Sequence
from types import ModuleType

import torch
from torch import Tensor

from fastheads.backends import gpu, native
from fastheads.calls import Call


def load() -> native.Loaded:
    return native.load("triton", "Triton is not installed")


@functools.cache
def _family(name: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{name}")


def why_not(call: Call) -> str | None:
    if reason := gpu.why_not(call) or load().error:
        return reason
    if call.family != "gated_pointwise":
        if call.lead.dtype == torch.float64:
            return "its matrix kernels have no float64"
        if gpu.describe(call.lead.device).capability < (8, 0):
            return "its matrix kernels need a GPU of compute capability 8.0 or later"
    return _family(call.family).why_not(call)


def forward(call: Call, outputs: Sequence[Tensor]) -> None:
    with gpu.launching(call.lead.device) as stream:
        _family(call.family).forward(call, outputs, stream)


def backward(call: Call, grad_outputs: Sequence[Tensor], grads: Call) -> None:
    with gpu.launching(call.lead.device) as stream:
        _family(call.family).backward(call, grad_outputs, grads, stream)
