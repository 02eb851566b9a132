"""Where a test runs: a back end, on a real device or emulated on the CPU."""

import contextlib
import ctypes
import functools
from dataclasses import dataclass

import pytest
import torch

import fastheads
import native_builds
from fastheads.backends import cpu, gpu, native, triton
from fastheads.backends.cuda import module as cuda_module
from fastheads.core import torch_private
from fastheads.ops import fast_path

HAS_GPU = torch.cuda.is_available()
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")


def emulate_gpu(monkeypatch):
    """Lets the GPU back ends take CPU tensors. The Python that drives the kernels is unchanged."""
    monkeypatch.setattr(gpu, "why_not", lambda device: None)
    monkeypatch.setattr(gpu, "capability", lambda device: (9, 0))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: -1)  # a CPU tensor's index
    monkeypatch.setattr(torch_private, "current_stream", lambda index: 0)
    monkeypatch.setattr(cuda_module, "why_not", lambda device: None)
    monkeypatch.setattr(cuda_module, "load", _load_emulator)
    fast_path.forget_plans()


@functools.cache
def _load_emulator():
    return native.Loaded(native_builds.load("_emulated_cuda"), None)


class Controls(ctypes.Structure):
    _fields_ = [(name, ctypes.c_uint) for name in ("seed", "launches", "skips_kernels")]


def emulator_controls():
    """See emulator/cuda_runtime.h."""
    return Controls.in_dll(ctypes.CDLL(_load_emulator().module.__file__), "controls")


@contextlib.contextmanager
def fp32_precision(settings, value):
    before, settings.fp32_precision = settings.fp32_precision, value
    try:
        yield
    finally:
        settings.fp32_precision = before


@dataclass(frozen=True)
class Target:
    backend: str
    device: str = "cpu"
    instruction_set: str = ""

    def __str__(self):
        where = self.instruction_set or ("emulated" if self.emulated else f"on_{self.device}")
        return f"{self.backend}-{where}"

    @property
    def emulated(self):
        return self.backend in ("cuda", "triton") and self.device == "cpu"

    @property
    def acts_as_gpu(self):
        return self.emulated or self.device == "cuda"

    @property
    def is_slow(self):
        return self.emulated and self.backend == "triton"

    def skip_unless_runs(self, dtype):
        if self.is_slow and dtype == torch.bfloat16:
            pytest.skip("Triton's interpreter has no bfloat16 arithmetic")

    @contextlib.contextmanager
    def activate(self, monkeypatch):
        if self.instruction_set:
            monkeypatch.setattr(cpu, "instruction_set", lambda: self.instruction_set)
            if native_builds.SANITIZED:
                monkeypatch.setattr(
                    cpu, "load", lambda: native.Loaded(native_builds.load("_cpu"), None)
                )
        if self.emulated:
            emulate_gpu(monkeypatch)
        with fp32_precision(torch.backends.cudnn.conv, "ieee"), fastheads.backend(self.backend):
            yield


def _instruction_sets():
    """avx512_bf16 is avx512 but for large bfloat16 products, so it stands for both."""
    names = list(cpu.load().module.instruction_sets)
    return [name for name in names if f"{name}_bf16" not in names]


def available(backends):
    device = "cuda" if HAS_GPU else "cpu"
    found = [Target("cpu", instruction_set=name) for name in _instruction_sets()]
    found += [Target("reference"), Target("cuda", device)]
    if HAS_GPU:
        found.append(Target("reference", "cuda"))
    if triton.load().module:
        found.append(Target("triton", device))
    return [target for target in found if target.backend in backends]
