"""Runs fastheads.reference as a back end."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastheads import reference
from fastheads.calls import Call, DeformCall, RoiCall, map_call
from fastheads.reference.precision import without_autocast


def why_not(call: Call) -> str | None:
    return None


def forward(call: Call, outputs: Sequence[Tensor]) -> None:
    for output, value in zip(outputs, _evaluate(call), strict=True):
        output.copy_(value)


def backward(call: Call, grad_outputs: Sequence[Tensor], grads: Call) -> None:
    slots = [
        (operand, grad)
        for operand, grad in zip(call.slots, grads.slots, strict=True)
        if isinstance(operand, Tensor)
    ]
    wanted = [(operand, grad) for operand, grad in slots if grad is not None]

    def function(*variables: Tensor) -> list[Tensor]:
        remaining = iter(variables)
        operands = (operand if grad is None else next(remaining) for operand, grad in slots)
        return _evaluate(map_call(lambda _: next(operands), call))

    # Autograd is switched off inside an op, but torch.func keeps a tape of its own.
    with without_autocast(call.lead):
        pull_back = torch.func.vjp(function, *(operand for operand, _ in wanted))[1]
        for (_, grad), value in zip(wanted, pull_back(list(grad_outputs)), strict=True):
            grad.copy_(value)


def _evaluate(call: Call) -> list[Tensor]:
    if isinstance(call, DeformCall):
        geometry = call.stride, call.padding, call.dilation
        return [
            reference.deform_conv2d(call.input, offset, call.weight, call.bias, *geometry, mask)
            for offset, mask in zip(call.offsets, call.masks, strict=True)
        ]
    if isinstance(call, RoiCall):
        return [reference.roi.evaluate(call)]
    operands = call.x, call.w1, call.b1, call.eca, call.w2, call.b2
    if call.pool_dim == 1:
        return [reference.afe(*operands)]
    return [reference.ccr(*operands, counts=call.counts)]
