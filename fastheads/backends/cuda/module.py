"""The compiled CUDA module, whose functions csrc/cuda/kernels.h describes."""

import functools
import re
from typing import Any

import torch

from fastheads.backends import gpu, native


def load() -> native.Loaded:
    return native.load(
        "fastheads._cuda", "fastheads was built without CUDA; reinstall it with nvcc on PATH"
    )


def kernels() -> Any:
    return load().module


@functools.cache
def why_not(device: torch.device) -> str | None:
    if error := load().error:
        return error
    capability = gpu.describe(device).capability
    if not covers(kernels().architectures, capability):
        return (
            f"fastheads was built for {kernels().architectures}; reinstall it with "
            "TORCH_CUDA_ARCH_LIST={}.{}".format(*capability)
        )
    return None


def covers(architectures: str, capability: tuple[int, int]) -> bool:
    """Machine code runs on later GPUs of its major version, and PTX on all later ones."""
    for kind, major, minor, suffix in re.findall(r"(sm|compute)_(\d+)(\d)([af]?)", architectures):
        built = int(major), int(minor)
        portable = kind == "compute" and not suffix
        if built == capability or (
            built < capability and suffix != "a" and (portable or built[0] == capability[0])
        ):
            return True
    return False
