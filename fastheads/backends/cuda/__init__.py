"""The CUDA back end: kernels that sample and scatter, with the products left to torch."""

from collections.abc import Sequence

from torch import Tensor

from fastheads.backends import gpu
from fastheads.backends.cuda import deform, module, roi
from fastheads.calls import Call

_FAMILIES = {"deform": deform, "roi": roi}


def why_not(call: Call) -> str | None:
    if call.family not in _FAMILIES:
        return "the GPU kernels of afe and ccr are in the triton back end"
    return gpu.why_not(call) or module.why_not(call.lead.device)


def forward(call: Call, outputs: Sequence[Tensor]) -> None:
    with gpu.launching(call.lead.device) as stream:
        _FAMILIES[call.family].forward(call, outputs, stream)


def backward(call: Call, grad_outputs: Sequence[Tensor], grads: Call) -> None:
    with gpu.launching(call.lead.device) as stream:
        _FAMILIES[call.family].backward(call, grad_outputs, grads, stream)
