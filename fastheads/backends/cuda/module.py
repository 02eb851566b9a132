"""The compiled CUDA module, whose functions csrc/cuda/kernels.h describes."""

import functools
import re

import torch

from fastheads.backends import gpu, native

# Jetson's GPUs run only machine code that was built for exactly them.
JETSON = ((7, 2), (8, 7), (10, 1), (11, 0))


def load() -> native.Loaded:
    return native.load(
        "fastheads._cuda", "fastheads was built without CUDA; reinstall it with FASTHEADS_CUDA=1"
    )


@functools.cache
def why_not(device: torch.device) -> str | None:
    module, error = load()
    if module is None:
        return error
    capability = gpu.capability(device)
    if not covers(module.architectures, capability):
        return (
            f"fastheads was built for {module.architectures}; reinstall it with "
            "TORCH_CUDA_ARCH_LIST={}.{}".format(*capability)
        )
    if refusal := gpu.run_on(device.index, module.why_not, device.index):
        return f"{refusal}; update the driver, or reinstall fastheads with an nvcc that it supports"
    return None


def covers(architectures: str, capability: tuple[int, int]) -> bool:
    """Machine code runs on later GPUs of its major version, and PTX on all later ones."""
    for kind, major, minor, suffix in re.findall(r"(sm|compute)_(\d+)(\d)([af]?)", architectures):
        built = int(major), int(minor)
        if built == capability:
            return True
        is_ptx = kind == "compute"
        same_family = built[0] == capability[0] and (
            is_ptx or not {built, capability} & set(JETSON)
        )
        if built < capability and suffix != "a" and (same_family or (is_ptx and not suffix)):
            return True
    return False
