"""Chooses what runs an op.

A back end is a module with three functions. `why_not(device)` gives the reason that it cannot run
there, or None. `forward(call, outputs)` and `backward(call, grad_outputs, grads)` fill tensors that
the caller allocated. Calls are already checked, and their outputs are not empty.
"""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

import torch

from fastheads.backends import cpu, cuda, gpu, reference, triton
from fastheads.families import Family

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


def select(name: str, family: Family, device: torch.device) -> ModuleType:
    if name == AUTOMATIC:
        return find_native(family, device, "its slow reference ops") or reference
    if name != "reference" and name not in family.backends:
        raise RuntimeError(
            f"the {name} back end cannot run this op: its kernels are in the "
            f"{' and '.join(family.backends)} back ends"
        )
    if reason := BACKENDS[name].why_not(device):
        raise RuntimeError(f"the {name} back end cannot run this op: {reason}")
    return BACKENDS[name]


def find_native(family: Family, device: torch.device, instead: str) -> ModuleType | None:
    """The back end whose kernels can serve. If there is none, a warning says why, once."""
    why = f"it has no kernels for this {device.type} device"
    on_gpu = gpu.why_not(device) is None
    for name in family.backends:
        if (name != "cpu") if on_gpu else (name == device.type == "cpu"):
            reason = BACKENDS[name].why_not(device)
            if reason is None:
                return BACKENDS[name]
            why = reason
    if why not in _reported:
        _reported.add(why)
        warnings.warn(f"fastheads is using {instead}: {why}", stacklevel=3)
    return None
