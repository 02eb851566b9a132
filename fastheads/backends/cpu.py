"""The vectorised C++ kernels. They compute in float32 or float64; half tensors are widened here."""

import functools
import os
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from fastheads.arguments import HALF_DTYPES, compute_dtype
from fastheads.backends import native
from fastheads.calls import Call, DeformCall, RoiCall, map_call, tensors_of

HUGE_PAGE_WORTH_BYTES = 4 << 20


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


def why_not(call: Call) -> str | None:
    return load().error if call.lead.is_cpu else f"the tensors are on {call.lead.device}"


def forward(call: Call, outputs: Sequence[Tensor]) -> None:
    wide = [_result_buffer(output, call) for output in outputs]
    kernel = getattr(kernels(), call.family + "_forward")
    kernel(_prepare(call), wide, torch.get_num_threads(), _allocate)
    _narrow(wide, outputs)


def backward(call: Call, grad_outputs: Sequence[Tensor], grads: Call) -> None:
    wide = map_call(lambda grad: _result_buffer(grad, call), grads)
    grad_outputs = [grad.float() if grad.dtype in HALF_DTYPES else grad for grad in grad_outputs]
    kernel = getattr(kernels(), call.family + "_backward")
    kernel(_prepare(call), grad_outputs, wide, torch.get_num_threads(), _allocate)
    _narrow(tensors_of(wide), tensors_of(grads))


def _prepare(call: Call) -> Call:
    dtype = compute_dtype(call.lead.dtype)

    def widen(tensor: Tensor) -> Tensor:
        if tensor.dtype in (dtype, torch.float64, torch.int64):
            return tensor
        return tensor.to(dtype if tensor.is_floating_point() else torch.int64)

    call = map_call(widen, call)
    if isinstance(call, DeformCall) and not call.weight.is_contiguous():
        return call._replace(weight=call.weight.contiguous())
    if isinstance(call, RoiCall) and call.gate is not None:
        return call._replace(gate=call.gate.contiguous())
    return call


def _result_buffer(result: Tensor, call: Call) -> Tensor:
    dtype = compute_dtype(call.lead.dtype)
    buffer = result if result.dtype == dtype else torch.empty_like(result, dtype=dtype)
    if buffer.nbytes >= HUGE_PAGE_WORTH_BYTES:
        for tensor in (buffer,) if buffer is result else (buffer, result):
            _module().advise_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return buffer


def _narrow(buffers: Sequence[Tensor], results: Sequence[Tensor]) -> None:
    for buffer, result in zip(buffers, results, strict=True):
        if buffer is not result:
            result.copy_(buffer)


def _allocate(size: int) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu")
