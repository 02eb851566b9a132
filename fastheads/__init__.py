"""Fused CPU, CUDA and Triton kernels for detector heads."""

from fastheads import nn, ops, reference
from fastheads.backends import backend

__version__ = "0.1.0"
__all__ = ["backend", "nn", "ops", "reference"]
