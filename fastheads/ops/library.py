"""Registers an op and its backward op with torch.library: kernel, fake and autograd."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastheads import backends
from fastheads.arguments import memory_format_of
from fastheads.calls import Call, map_tensors, tensors_of

_library = torch.library.Library("fastheads", "DEF")

# Arguments by name. Their gradients are never computed, or keep their memory format.
CONSTANTS = ("boxes", "rois", "levels", "counts")
FEATURE_MAPS = ("input", "features")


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
    names = [argument.name for argument in op._schema.arguments]

    def as_returned(outputs: list[Tensor]) -> Any:
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def tensor_names(args: Sequence[Any]) -> list[str]:
        return [name for name, arg in zip(names, args, strict=True) for _ in tensors_of([arg])]

    def forward(*args: Any) -> Any:
        call = to_call(*args[:-1])
        outputs = allocate(call)
        check_values(call)
        chosen = backends.select(args[-1], call)
        if outputs[0].numel() > 0:
            chosen.forward(call, outputs)
        return as_returned(outputs)

    def forward_fake(*args: Any) -> Any:
        return as_returned(allocate(to_call(*args[:-1])))

    def backward_fake(_: Sequence[Tensor], needed: Sequence[bool], *args: Any) -> list[Tensor]:
        return [
            _empty_gradient(operand, name)
            for operand, name, need in zip(
                tensors_of(args), tensor_names(args), needed, strict=True
            )
            if need
        ]

    def backward(grad_outputs: list[Tensor], needed: list[bool], *args: Any) -> list[Tensor]:
        grads = backward_fake(grad_outputs, needed, *args)
        if grad_outputs[0].numel() == 0:
            return [grad.zero_() for grad in grads]
        call = to_call(*args[:-1])
        grad_call = to_call(*_spread(grads, needed, args[:-1]))
        backends.select(args[-1], call).backward(call, grad_outputs, grad_call)
        return grads

    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        operands = tensors_of(inputs)
        ctx.save_for_backward(*operands)
        ctx.arguments = map_tensors(lambda _: _PLACEHOLDER, inputs)
        ctx.needed = [
            operand.requires_grad and name not in CONSTANTS
            for operand, name in zip(operands, tensor_names(inputs), strict=True)
        ]

    def differentiate(ctx: Any, *grad_outputs: Tensor) -> tuple[Any, ...]:
        saved = iter(ctx.saved_tensors)
        args = map_tensors(lambda _: next(saved), ctx.arguments)
        grads = backward_op(list(grad_outputs), ctx.needed, *args) if any(ctx.needed) else []
        spread = _spread(grads, ctx.needed, args)
        return tuple(
            grad if tensors_of([arg]) else None for grad, arg in zip(spread, args, strict=True)
        )

    def refuse_second_derivative(*_: Any) -> None:
        raise RuntimeError(
            f"fastheads.ops.{name} has no second derivative; fastheads.reference.{name} has"
        )

    for overload, kernel, fake in (
        (op, forward, forward_fake),
        (backward_op, backward, backward_fake),
    ):
        _library.impl(overload, kernel, "CompositeExplicitAutograd")
        torch.library.register_fake(overload, fake, lib=_library)
    torch.library.register_autograd(op, differentiate, setup_context=setup_context, lib=_library)
    torch.library.register_autograd(backward_op, refuse_second_derivative, lib=_library)
    return op


# Marks where saved tensors go, without keeping them alive.
_PLACEHOLDER = torch.empty(0, device="meta")


def _spread(grads: Sequence[Tensor], needed: Sequence[bool], args: Sequence[Any]) -> list[Any]:
    """The arguments, with each tensor replaced by its gradient or by None."""
    remaining, needs = iter(grads), iter(needed)
    return map_tensors(lambda _: next(remaining) if next(needs) else None, args)


def _empty_gradient(operand: Tensor, name: str) -> Tensor:
    layout = memory_format_of(operand) if name in FEATURE_MAPS else torch.contiguous_format
    return torch.empty_like(operand, memory_format=layout)
