"""The CUDA back end. A pass is one native call, which launches the kernels and asks torch for its
workspace and its products."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastheads.backends import gpu
from fastheads.backends.cuda import module, products
from fastheads.core import torch_private
from fastheads.families import Call

SCRATCH_BYTES = 256 << 20  # more work is cut into pieces, each with launches of its own


def why_not(device: torch.device) -> str | None:
    return gpu.why_not(device) or module.why_not(device)


def forward(call: Call, outputs: Sequence[Tensor]) -> None:
    _run(call.family.name + "_forward", outputs[0].get_device(), call.prepared("cuda"), outputs)


def backward(call: Call, grad_outputs: Sequence[Tensor], grads: Call) -> None:
    index = grad_outputs[0].get_device()
    _run(call.family.name + "_backward", index, call.prepared("cuda"), grad_outputs, grads)


def _run(name: str, index: int, *operands: object) -> None:
    where = products, index, torch_private.current_stream(index), SCRATCH_BYTES
    gpu.run_on(index, getattr(module.load().module, name), *operands, *where)
