"""Registers an op and its backward op with torch.library: kernel, fake and autograd."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastheads import backends
from fastheads.arguments import memory_format_of
from fastheads.calls import Call
from fastheads.ops import autograd

_library = torch.library.Library("fastheads", "DEF")

FEATURE_MAPS = ("input", "features")  # arguments whose gradients keep their memory format


def define(
    name: str,
    arguments: str,
    to_call: Callable[..., Call],
    allocate: Callable[[Any], list[Tensor]],
    returns: str = "Tensor",
    check_values: Callable[[Any], None] = lambda call: None,
) -> Any:
    """Defines `torch.ops.fastheads.<name>`, and `<name>_backward` beside it.

    `arguments` is the schema's argument list, and `to_call` turns those arguments into a call.
    `allocate` checks a call and returns its uninitialised outputs, so it is the fake as well.
    `check_values` holds the checks that need real data.
    """
    tags = (torch.Tag.pt2_compliant_tag,)
    _library.define(f"{name}({arguments}, str backend) -> {returns}", tags=tags)
    _library.define(
        f"{name}_backward(Tensor[] grad_outputs, bool[] needed, {arguments}, str backend)"
        " -> Tensor[]",
        tags=tags,
    )
    op = getattr(torch.ops.fastheads, name).default
    backward_op = getattr(torch.ops.fastheads, f"{name}_backward").default
    slots = autograd.Slots(op)

    def forward(*args: Any) -> Any:
        call = to_call(*args[:-1])
        outputs = allocate(call)
        check_values(call)
        chosen = backends.select(args[-1], call)
        if outputs[0].numel() > 0:
            chosen.forward(call, outputs)
        return _as_returned(outputs)

    def forward_fake(*args: Any) -> Any:
        return _as_returned(allocate(to_call(*args[:-1])))

    def backward_fake(_: Sequence[Tensor], needed: Sequence[bool], *args: Any) -> list[Tensor]:
        operands = zip(slots.read(args), slots.names_in(args), needed, strict=True)
        return [_empty_gradient(operand, name) for operand, name, need in operands if need]

    def backward(grad_outputs: list[Tensor], needed: list[bool], *args: Any) -> list[Tensor]:
        grads = backward_fake(grad_outputs, needed, *args)
        if grad_outputs[0].numel() == 0:
            return [backends.cpu.on_huge_pages(grad).zero_() for grad in grads]
        call = to_call(*args[:-1])
        grad_call = to_call(*slots.filled(args[:-1], autograd.spread(grads, needed)))
        backends.select(args[-1], call).backward(call, grad_outputs, grad_call)
        return grads

    for overload, kernel, fake, differentiable in (
        (op, forward, forward_fake, autograd.forward_kernel(op, forward, backward_op, slots)),
        (
            backward_op,
            backward,
            backward_fake,
            autograd.backward_kernel(backward_op, backward, name, slots),
        ),
    ):
        _library.impl(overload, kernel, "CompositeExplicitAutograd")
        _library.impl(overload, differentiable, "Autograd", with_keyset=True)
        torch.library.register_fake(overload, fake, lib=_library)
    return op


def _as_returned(outputs: list[Tensor]) -> Any:
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _empty_gradient(operand: Tensor, name: str) -> Tensor:
    layout = memory_format_of(operand) if name in FEATURE_MAPS else torch.contiguous_format
    return torch.empty_like(operand, memory_format=layout)
