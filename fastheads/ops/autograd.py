"""Connects an op to its backward op, through torch's public `register_autograd`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from fastheads.families import Role
from fastheads.ops.operator import Operator, spread


class Gradient(NamedTuple):
    """How to allocate one."""

    shape: torch.Size
    dtype: torch.dtype
    memory_format: torch.memory_format


class Tape:
    """What a backward pass needs to know of a call, apart from the tensors that it reads."""

    def __init__(self, operator: Operator, args: Sequence[Any], needs: Sequence[bool]) -> None:
        operands, fields, family = operator.operands(args), operator.fields(args), operator.family
        self.operator = operator
        self.settings = operator.with_operands(args, [None] * len(operands))
        self.needed = [
            need and family.roles[field] is not Role.CONSTANT
            for need, field in zip(needs, fields, strict=True)
        ]
        wanted = {field for field, need in zip(fields, self.needed, strict=True) if need}
        unread = {
            field for field, readers in family.read_only_for.items() if wanted.isdisjoint(readers)
        }
        # Those are not saved, so they can be freed, or changed in place.
        self.unread = [index for index, field in enumerate(fields) if field in unread]
        self.gradients = [
            None
            if operand is None
            else Gradient(operand.shape, operand.dtype, operator.gradient_format(operand, field))
            for operand, field in zip(operands, fields, strict=True)
        ]

    def save(self, ctx: Any, operands: Sequence[Tensor | None]) -> None:
        ctx.tape, kept = self, list(operands)
        for index in self.unread:
            kept[index] = None
        ctx.save_for_backward(*kept)

    def allocate(self, index: int, device: torch.device) -> Tensor:
        gradient = self.gradients[index]
        assert gradient is not None
        shape, dtype, memory_format = gradient
        return torch.empty(shape, dtype=dtype, device=device, memory_format=memory_format)

    def stand_in(self, index: int, device: torch.device) -> Tensor:
        """For maps that are not read: their size and memory format, in the memory of one row."""
        gradient = self.gradients[index]
        assert gradient is not None
        is_channels_last = gradient.memory_format == torch.channels_last
        strides = (0, 1, 0, gradient.shape[1]) if is_channels_last else (0, 0, 0, 0)
        return torch.empty_strided(gradient.shape, strides, dtype=gradient.dtype, device=device)

    def backward(self, ctx: Any, grad_outputs: Sequence[Tensor]) -> list[Tensor | None]:
        """A gradient or None for each operand."""
        if not any(self.needed):
            return [None] * len(self.needed)
        operands = list(ctx.saved_tensors)
        for index in self.unread:
            operands[index] = self.stand_in(index, grad_outputs[0].device)
        args = self.operator.with_operands(self.settings, operands)
        return spread(self.operator.backward_op(grad_outputs, self.needed, *args), self.needed)


def refuse(operator: Operator, what: str) -> None:
    name = operator.public_name
    raise RuntimeError(f"fastheads.ops.{name} has no {what}; fastheads.reference.{name} has")


def refuse_tangents(operator: Operator, tensors: Sequence[Tensor | None]) -> None:
    """Left alone, torch would drop them, which reads as a derivative of zero."""
    if any(isinstance(t, Tensor) and unpack_dual(t).tangent is not None for t in tensors):
        refuse(operator, "forward-mode derivative")


def register(library: torch.library.Library, operator: Operator) -> Callable[..., Any]:
    """Returns what to call the op by."""

    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        operands = operator.operands(inputs)
        needs = [operand is not None and operand.requires_grad for operand in operands]
        Tape(operator, inputs, needs).save(ctx, operands)

    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Any, ...]:
        first, *rest = ctx.tape.settings
        blank = [first] + [None] * len(rest)
        return tuple(operator.with_operands(blank, ctx.tape.backward(ctx, grad_outputs)))

    def call(*args: Any) -> Any:
        if not torch.compiler.is_compiling():
            refuse_tangents(operator, operator.operands(args))
        return operator.op(*args)

    torch.library.register_autograd(operator.op, backward, setup_context=setup_context, lib=library)
    torch.library.register_autograd(
        operator.backward_op, lambda *_: refuse(operator, "second derivative"), lib=library
    )
    return call
