"""The Triton back end. Triton itself is imported when an op first needs it."""

import functools
import importlib
import os
import shutil
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

import torch
from torch import Tensor

from fastheads.backends import gpu, native
from fastheads.families import Call


def load() -> native.Loaded:
    return native.load("triton", "Triton is not installed")


@functools.cache
def part(name: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{name}")


@functools.cache
def why_not_compile() -> str | None:
    """Triton builds its launchers as C extensions, when they are first used."""
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        return f"Triton needs a C compiler, and there is no {' or '.join(compilers)} on PATH"
    if not Path(sysconfig.get_config_var("INCLUDEPY"), "Python.h").exists():
        return "Triton needs Python's headers, and Python.h is not installed"
    return None


def why_not(device: torch.device) -> str | None:
    return gpu.why_not(device) or load().error or why_not_compile()


def forward(call: Call, outputs: Sequence[Tensor]) -> None:
    launcher = part(call.family.name).forward
    gpu.run_on(outputs[0].get_device(), launcher, call.prepared("triton"), outputs)


def backward(call: Call, grad_outputs: Sequence[Tensor], grads: Call) -> None:
    launcher = part(call.family.name).backward
    gpu.run_on(grad_outputs[0].get_device(), launcher, call.prepared("triton"), grad_outputs, grads)
