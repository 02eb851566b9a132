"""The Autograd kernels of an op and its backward op.

They do what `torch.library.register_autograd` would, without its pytrees and its second trip
through the dispatcher, which together cost more than a small call's work.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Kernel = Callable[..., Any]
CONSTANTS = ("boxes", "rois", "levels", "counts")  # arguments that never get a gradient

_C: Any = torch._C
# The dispatch keys of a call that no mode, subclass or transform has to see.
_PLAIN_KEYS = {
    _C.DispatchKeySet(device).add(autograd).raw_repr()
    for device, autograd in (
        (_C.DispatchKey.CPU, _C.DispatchKey.AutogradCPU),
        (_C.DispatchKey.CUDA, _C.DispatchKey.AutogradCUDA),
    )
}


class Slots:
    """The places for tensors among an op's arguments, of which the first may be a list."""

    def __init__(self, op: Any) -> None:
        arguments = op._schema.arguments
        self.places = [i for i, argument in enumerate(arguments) if "Tensor" in str(argument.type)]
        self.names = [arguments[place].name for place in self.places]
        self.has_list = isinstance(arguments[0].type, torch.ListType)
        self._pick = operator.itemgetter(*self.places)

    def read(self, args: Sequence[Any]) -> Sequence[Any]:
        values = self._pick(args)
        return (*values[0], *values[1:]) if self.has_list else values

    def filled(self, args: Sequence[Any], values: Sequence[Any]) -> list[Any]:
        if self.has_list:
            length = len(args[0])
            values = list(values[:length]), *values[length:]
        result = list(args)
        for index, place in enumerate(self.places):
            result[place] = values[index]
        return result

    def names_in(self, args: Sequence[Any]) -> list[str]:
        return self.names[:1] * (len(args[0]) - 1) + self.names if self.has_list else self.names


def spread(grads: Sequence[Tensor], needed: Sequence[bool]) -> list[Tensor | None]:
    remaining = iter(grads)
    return [next(remaining) if need else None for need in needed]


def forward_kernel(op: Any, kernel: Kernel, backward_op: Any, slots: Slots) -> Kernel:
    def forward(ctx: Any, keys: Any, args: Sequence[Any], *operands: Tensor | None) -> Any:
        ctx.save_for_backward(*operands)
        ctx.args = slots.filled(args, [None] * len(operands))
        return _run(op, kernel, keys, args)

    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Any, ...]:
        needs = zip(ctx.needs_input_grad[2:], slots.names_in(ctx.args), strict=True)
        needed = [need and name not in CONSTANTS for need, name in needs]
        args = slots.filled(ctx.args, ctx.saved_tensors)
        grads = backward_op(grad_outputs, needed, *args) if any(needed) else []
        return None, None, *spread(grads, needed)

    record = _function(op, forward, backward)

    def differentiable(keys: Any, *args: Any) -> Any:
        if torch.is_grad_enabled() and _C._any_requires_grad(*args):
            return record(keys, args, *slots.read(args))
        return _run(op, kernel, keys, args)

    return differentiable


def backward_kernel(op: Any, kernel: Kernel, name: str, slots: Slots) -> Kernel:
    def forward(_: Any, keys: Any, args: Sequence[Any], *operands: Tensor) -> Any:
        return tuple(_run(op, kernel, keys, args))

    def backward(*_: Any) -> None:
        raise RuntimeError(
            f"fastheads.ops.{name} has no second derivative; fastheads.reference.{name} has"
        )

    record = _function(op, forward, backward)

    def refusing(keys: Any, *args: Any) -> Any:
        if torch.is_grad_enabled() and _C._any_requires_grad(*args):
            return list(record(keys, args, *args[0], *slots.read(args[2:])))
        return _run(op, kernel, keys, args)

    return refusing


def _function(op: Any, forward: Kernel, backward: Kernel) -> Kernel:
    """The `apply` of an autograd function, whose name is what `grad_fn` and the profiler show."""
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(op.name().replace("::", "_"), (torch.autograd.Function,), methods)
    plain_apply = super(torch.autograd.Function, function).apply

    def apply(keys: Any, *args: Any) -> Any:
        """`Function.apply` adds only what `torch.func` needs."""
        return (plain_apply if keys.raw_repr() in _PLAIN_KEYS else function.apply)(keys, *args)

    return apply


def _run(op: Any, kernel: Kernel, keys: Any, args: Sequence[Any]) -> Any:
    if keys.raw_repr() in _PLAIN_KEYS:
        return kernel(*args)
    with _C._AutoDispatchBelowAutograd():
        return op.redispatch(keys & _C._after_autograd_keyset, *args)
