"""What this installation can run."""

import platform
import re
from pathlib import Path

import torch

import fastheads
from fastheads.backends import cpu, triton
from fastheads.backends.cuda import module as cuda_module


def describe() -> dict[str, str]:
    cuda, triton_module = cuda_module.load(), triton.load()
    gpus = [
        "{} (sm_{}{})".format(torch.cuda.get_device_name(i), *torch.cuda.get_device_capability(i))
        for i in range(torch.cuda.device_count())
    ]
    return {
        "fastheads": fastheads.__version__,
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "processor": f"{_processor()}, {torch.get_num_threads()} threads",
        "GPUs": ", ".join(gpus) or "none",
        "cpu back end": _cpu_status(),
        "cuda back end": (
            f"architectures {cuda.module.architectures}"
            if cuda.module
            else f"unavailable: {cuda.error}"
        ),
        "triton back end": (
            f"Triton {triton_module.module.__version__}"
            if triton_module.module
            else f"unavailable: {triton_module.error}"
        ),
        "reference back end": "plain PyTorch, on any device",
    }


def _processor() -> str:
    listing = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", listing.read_text()) if listing.exists() else None
    return name[1] if name else platform.machine()


def _cpu_status() -> str:
    module, error = cpu.load()
    if module is None:
        return f"unavailable: {error}"
    try:
        return f"instruction set {cpu.instruction_set()}, of {', '.join(module.instruction_sets)}"
    except RuntimeError as refusal:
        return f"unavailable: {refusal}"
