"""What autograd.py does, for a fraction of the host's time. It needs `torch_private.dispatch`.

A call is "plain" if its tensors are ordinary, and no mode, transform, tracer or profiler has to see
it. The first plain call of each kind goes through the dispatcher and the checks, and leaves a plan.
Later ones follow the plan straight to the back end, and so do their backward passes.
"""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.overrides import has_torch_function

from fastheads.core.torch_private import Dispatch
from fastheads.ops.autograd import Tape, refuse, refuse_tangents
from fastheads.ops.operator import Operator, select_backend

MOST_PLANS = 4096
ORDINARY = (Tensor, torch.nn.Parameter)
Kernel = Callable[..., Any]


class Plan:
    """What follows from the sizes, strides, dtypes and settings of a call that passed its checks."""

    def __init__(self, operator: Operator, args: Sequence[Any]) -> None:
        outputs = operator.allocate(operator.to_call(*args[:-1]))
        self.operator, self.device = operator, outputs[0].device
        self.outputs = [(output.shape, output.stride()) for output in outputs]
        self.dtype = outputs[0].dtype
        self.backend: ModuleType = select_backend(args[-1], operator.family, self.device)
        self.tapes: dict[tuple[bool, ...], tuple[Tape, list[Any]]] = {}

    def forward(self, args: Sequence[Any], primary: Tensor) -> Any:
        outputs = [primary.new_empty_strided(*layout, dtype=self.dtype) for layout in self.outputs]
        return self.operator.fill_outputs(self.operator.to_call(*args[:-1]), outputs, self.backend)

    def record(self, ctx: Any, args: Sequence[Any], operands: Sequence[Tensor | None]) -> None:
        needs = ctx.needs_input_grad
        if needs not in self.tapes:
            tape = Tape(self.operator, args, needs[2:])
            models = [
                tape.allocate(i, torch.device("meta")) if need else None
                for i, need in enumerate(tape.needed)
            ]
            layouts = [
                None if model is None else (model.shape, model.stride(), model.dtype)
                for model in models
            ]
            self.tapes[needs] = tape, layouts
        tape, ctx.layouts = self.tapes[needs]
        tape.save(ctx, operands)

    def backward(self, ctx: Any, grad_outputs: Sequence[Tensor]) -> list[Tensor | None]:
        tape, new = ctx.tape, grad_outputs[0].new_empty_strided
        grads = [layout and new(layout[0], layout[1], dtype=layout[2]) for layout in ctx.layouts]
        operands = list(ctx.saved_tensors)
        for index in tape.unread:  # its gradient has the same size and layout
            operands[index] = (
                tape.stand_in(index, self.device) if grads[index] is None else grads[index]
            )
        if any(tape.needed):
            args = self.operator.with_operands(tape.settings, operands)
            self.operator.fill_gradients(args, grad_outputs, grads, self.backend)
        return grads


_plans: dict[tuple[Any, ...], Plan] = {}


def forget_plans() -> None:
    """For when the back ends that can run have changed."""
    _plans.clear()
    select_backend.cache_clear()


def _kind_of(operator: Operator, args: Sequence[Any], operands: Sequence[Any]) -> tuple[Any, ...]:
    return (
        operator,
        repr(operator.settings(args)),
        *[
            t if t is None else (type(t), t.shape, t.stride(), t.dtype, t.device, t.is_neg())
            for t in operands
        ],
    )


def _function(op: Any, forward: Kernel, backward: Kernel) -> Any:
    """An autograd function, whose name is what `grad_fn` and the profiler show."""
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type(op.name().replace("::", "_"), (torch.autograd.Function,), methods)


def register(library: torch.library.Library, operator: Operator, dispatch: Dispatch) -> Kernel:
    """Returns what to call the op by."""
    op = operator.op

    def run_without_autograd(plan: Plan, args: Sequence[Any], operands: Sequence[Any]) -> Any:
        return plan.forward(args, operands[0])

    is_differentiable = operator.family.is_differentiable
    run_plan = (
        _register_autograd(library, operator, dispatch)
        if is_differentiable
        else run_without_autograd
    )

    def call(*args: Any) -> Any:
        if is_compiling() or not dispatch.is_unwatched():
            return op(*args)
        operands = operator.operands(args)
        try:
            plan = (
                None
                if has_torch_function(operands)
                else _plans.get(_kind_of(operator, args, operands))
            )
        except (AttributeError, RuntimeError):  # not dense tensors: the op says what is wrong
            plan = None
        return op(*args) if plan is None else run_plan(plan, args, operands)

    for key in (
        "CPU",
        "CUDA",
    ):  # for the calls that no Autograd kernel serves, as in inference mode
        library.impl(op, lambda *args: _run_below_autograd(operator, args), key)
    return call


def _register_autograd(
    library: torch.library.Library, operator: Operator, dispatch: Dispatch
) -> Kernel:
    """Returns the function that runs a plan, and records the call for a backward pass."""
    op = operator.op

    def planned_forward(ctx: Any, plan: Plan, args: Sequence[Any], *operands: Any) -> Any:
        ctx.plan = plan
        plan.record(ctx, args, operands)
        return plan.forward(args, operands[0])

    def planned_backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Any, ...]:
        if (
            not torch.is_grad_enabled()
            and dispatch.is_unwatched()
            and dispatch.are_plain(grad_outputs)
        ):
            return None, None, *ctx.plan.backward(ctx, grad_outputs)
        return None, None, *ctx.tape.backward(ctx, grad_outputs)

    apply_planned = dispatch.bare_apply(_function(op, planned_forward, planned_backward))

    def run_plan(plan: Plan, args: Sequence[Any], operands: Sequence[Any]) -> Any:
        if torch.is_grad_enabled() and dispatch.any_requires_grad(*operands):
            return apply_planned(plan, args, *operands)
        return plan.forward(args, operands[0])

    def watched_forward(ctx: Any, keys: Any, args: Sequence[Any], *operands: Any) -> Any:
        Tape(operator, args, ctx.needs_input_grad[2:]).save(ctx, operands)
        return dispatch.redispatch(op, keys, args)

    watched = _function(
        op, watched_forward, lambda ctx, *grads: (None, None, *ctx.tape.backward(ctx, grads))
    )

    def autograd_kernel(keys: Any, *args: Any) -> Any:
        operands = operator.operands(args)
        if dispatch.in_forward_mode():
            refuse_tangents(operator, operands)
        if dispatch.is_plain(keys):
            return run_plan(plan_for(operator, args, operands), args, operands)
        if torch.is_grad_enabled() and dispatch.any_requires_grad(*operands):
            return watched.apply(keys, args, *operands)
        return dispatch.redispatch(op, keys, args)

    library.impl(op, autograd_kernel, "Autograd", with_keyset=True)
    _register_backward(library, operator, dispatch)
    return run_plan


def plan_for(operator: Operator, args: Sequence[Any], operands: Sequence[Any]) -> Plan:
    kind = _kind_of(operator, args, operands)
    plan = _plans.get(kind)
    if plan is None:
        plan = Plan(operator, args)
        if len(_plans) >= MOST_PLANS:
            _plans.clear()
        if all(operand is None or type(operand) in ORDINARY for operand in operands):
            _plans[kind] = plan
    return plan


def _run_below_autograd(operator: Operator, args: Sequence[Any]) -> Any:
    operands = operator.operands(args)
    return plan_for(operator, args, operands).forward(args, operands[0])


def _register_backward(
    library: torch.library.Library, operator: Operator, dispatch: Dispatch
) -> None:
    op = operator.backward_op
    refusing = _function(
        op,
        lambda _, keys, args, *operands: tuple(dispatch.redispatch(op, keys, args)),
        lambda *_: refuse(operator, "second derivative"),
    )

    def autograd_kernel(keys: Any, *args: Any) -> Any:
        operands = *args[0], *operator.operands(args[2:])
        if dispatch.in_forward_mode():
            refuse_tangents(operator, operands)
        if torch.is_grad_enabled() and dispatch.any_requires_grad(*operands):
            return list(refusing.apply(keys, args, *operands))
        return (
            operator.backward(*args)
            if dispatch.is_plain(keys)
            else dispatch.redispatch(op, keys, args)
        )

    library.impl(op, autograd_kernel, "Autograd", with_keyset=True)
