"""An op's two passes without its autograd, to serve as the kernels of another library's op.

`args` are those of the op's schema, less the back end. A call that the op's checks refuse is not an
error here: the other library may take it, and has its own words for it if not.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fastheads.backends import choice
from fastheads.ops.fast_path import Plan, plan_for
from fastheads.ops.library import OPERATORS
from fastheads.ops.operator import select_backend


def forward(name: str, args: Sequence[Any]) -> Tensor | None:
    """The op's output, or None if it refuses the call."""
    args = *args, choice.name
    plan = _plan(name, args)
    return None if plan is None else plan.forward(args, args[0])


def backward(
    name: str, args: Sequence[Any], grad_output: Tensor, grads: Sequence[Tensor | None]
) -> bool:
    """Fills `grads`, which has a tensor or None for each operand. False if the op refuses the call."""
    args = *args, choice.name
    plan = _plan(name, args)
    given = grad_output.shape, grad_output.dtype, grad_output.device
    if plan is None or given != (plan.outputs[0][0], args[0].dtype, plan.device):
        return False
    plan.operator.fill_gradients(args, [grad_output], grads, plan.backend)
    return True


def _plan(name: str, args: Sequence[Any]) -> Plan | None:
    operator = OPERATORS[name]
    select_backend(args[-1], operator.family, args[0].device)  # a forced one that cannot run raises
    try:
        return plan_for(operator, args, operator.operands(args))
    except RuntimeError:
        return None
