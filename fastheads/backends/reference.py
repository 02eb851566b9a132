"""Runs fastheads.reference as a back end."""

import importlib
from collections.abc import Sequence

import torch
from torch import Tensor

from fastheads.families import Call, operands, with_operands
from fastheads.reference.precision import without_autocast


def why_not(device: torch.device) -> str | None:
    return None


def forward(call: Call, outputs: Sequence[Tensor]) -> None:
    for output, value in zip(outputs, _evaluate(call), strict=True):
        output.copy_(value)


def backward(call: Call, grad_outputs: Sequence[Tensor], grads: Call) -> None:
    pairs = [
        (value, grad) for (value, _), (grad, _) in zip(operands(call), operands(grads), strict=True)
    ]
    wanted = [(value, grad) for value, grad in pairs if grad is not None]

    def function(*variables: Tensor) -> list[Tensor]:
        remaining = iter(variables)
        values = (value if grad is None else next(remaining) for value, grad in pairs)
        return _evaluate(with_operands(call, values))

    # Autograd is switched off inside an op, but torch.func keeps a tape of its own.
    with without_autocast(call.primary):
        pull_back = torch.func.vjp(function, *(value for value, _ in wanted))[1]
        for (_, grad), value in zip(wanted, pull_back(list(grad_outputs)), strict=True):
            grad.copy_(value)


def _evaluate(call: Call) -> list[Tensor]:
    return importlib.import_module(f"fastheads.reference.{call.family.name}").evaluate(call)
