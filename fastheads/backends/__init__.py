"""Chooses what runs an op.

A back end is a module with three functions. `why_not(call)` gives the reason that it cannot serve a
call, or None. `forward(call, outputs)` and `backward(call, grad_outputs, grads)` fill tensors that
the caller allocated. Calls are already checked, and their outputs are not empty.
"""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

import torch

from fastheads.arguments import HALF_DTYPES
from fastheads.backends import cpu, cuda, gpu, reference, triton
from fastheads.calls import Call, DeformCall, GatedPointwiseCall

BACKENDS = {"reference": reference, "cpu": cpu, "cuda": cuda, "triton": triton}
AUTOMATIC = "auto"


class _Choice(threading.local):
    def __init__(self) -> None:
        self.name = AUTOMATIC


choice = _Choice()
_reported: set[str] = set()


@contextmanager
def backend(name: str) -> Iterator[None]:
    """Forces `reference`, `cpu`, `cuda` or `triton` for the ops that this thread calls.

    An op runs on that back end, and so does its backward pass, or it raises the reason why not.
    """
    if name not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(BACKENDS)}, got {name!r}")
    previous, choice.name = choice.name, name
    try:
        yield
    finally:
        choice.name = previous


def select(name: str, call: Call) -> ModuleType:
    if name != AUTOMATIC:
        if reason := BACKENDS[name].why_not(call):
            raise RuntimeError(f"the {name} back end cannot run this op: {reason}")
        return BACKENDS[name]
    reasons = []
    for candidate in _candidates(call):
        reason = candidate.why_not(call)
        if reason is None:
            return candidate
        reasons.append(reason)
    why = (
        "; ".join(dict.fromkeys(reasons))
        or f"it has no kernels for this {call.lead.device.type} device"
    )
    if why not in _reported:
        _reported.add(why)
        warnings.warn(f"fastheads is using its slow reference ops: {why}", stacklevel=2)
    return reference


def _candidates(call: Call) -> tuple[ModuleType, ...]:
    if gpu.why_not(call) is not None:
        return (cpu,) if call.lead.is_cpu else ()
    if call.family == "gated_pointwise":
        return (triton,)
    return (triton, cuda) if suits_tensor_cores(call) else (cuda,)


def suits_tensor_cores(call: Call) -> bool:
    """The rule between Triton and CUDA: reduced precision, and channels that fill a product."""
    if isinstance(call, GatedPointwiseCall) or call.weight is None:
        return False
    dtype = call.lead.dtype
    if not (dtype in HALF_DTYPES or (dtype == torch.float32 and gpu.allows_tf32(call))):
        return False
    run = call.run_channels if isinstance(call, DeformCall) else call.weight.shape[1]
    return run % 16 == 0
