"""Fused CPU, CUDA and Triton kernels for detector heads."""

import importlib
from typing import Any

from fastheads import nn, ops, reference
from fastheads.backends import backend

__version__ = "0.1.0"
__all__ = ["accelerate", "backend", "nn", "ops", "patch_torchvision", "reference"]


def __getattr__(name: str) -> Any:
    """The layers above `nn` load on first use, since they need packages that the core does not."""
    if name == "accelerate":
        return importlib.import_module("fastheads.compat.swap").accelerate
    if name == "patch_torchvision":
        return importlib.import_module("fastheads.compat.patch").patch_torchvision
    if name in ("compat", "models", "onnx"):
        return importlib.import_module(f"fastheads.{name}")
    raise AttributeError(f"module 'fastheads' has no attribute {name!r}")
