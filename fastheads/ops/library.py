"""Registers an op and its backward op with torch.library: kernel, fake and autograd."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastheads import backends
from fastheads.core import torch_private
from fastheads.families import Call, Family, roi
from fastheads.ops import autograd, batching, fast_path
from fastheads.ops.operator import Operator

library = torch.library.Library("fastheads", "DEF")
TAGS = (torch.Tag.pt2_compliant_tag,)
OPERATORS: dict[str, Operator] = {}
CALLS: dict[str, Callable[..., Any]] = {}  # for Python, in place of `torch.ops.fastheads`


def define(
    name: str,
    family: Family,
    arguments: str,
    to_call: Callable[..., Call],
    allocate: Callable[[Any], list[Tensor]],
    returns: str = "Tensor",
    check_values: Callable[[Any], None] | None = None,
    public_name: str | None = None,
) -> Any:
    """Defines `torch.ops.fastheads.<name>` and, if it is differentiable, `<name>_backward`.

    `arguments` is the schema's argument list, and `to_call` turns those arguments into a call.
    `allocate` checks a call and returns its uninitialised outputs, so it is the fake as well.
    `check_values` holds the checks that need real data.
    """
    library.define(f"{name}({arguments}, str backend) -> {returns}", tags=TAGS)
    operator = Operator(
        name, public_name or name, family, arguments, to_call, allocate, check_values
    )
    OPERATORS[name] = operator
    library.impl(operator.op, operator.forward, "CompositeExplicitAutograd")
    torch.library.register_fake(operator.op, operator.fake_forward, lib=library)
    batching.register_vmap(library, operator.op)
    if family.is_differentiable:
        _define_backward(operator, arguments)
    else:
        library.impl(operator.op, torch.library.fallthrough_kernel, "Autograd")
    if torch_private.dispatch is not None:
        CALLS[name] = fast_path.register(library, operator, torch_private.dispatch)
    else:
        CALLS[name] = (
            autograd.register(library, operator) if family.is_differentiable else operator.op
        )
    return CALLS[name]


def _define_backward(operator: Operator, arguments: str) -> None:
    library.define(
        f"{operator.name}_backward(Tensor[] grad_outputs, bool[] needed, {arguments}, str backend)"
        " -> Tensor[]",
        tags=TAGS,
    )
    library.impl(operator.backward_op, operator.backward, "CompositeExplicitAutograd")
    torch.library.register_fake(operator.backward_op, operator.fake_backward, lib=library)
    batching.register_vmap(library, operator.backward_op)
    batching.register_batched_gradients(library, operator.backward_op)


def has_kernels(device: torch.device) -> bool:
    """For the front ends, whose ops all have the same back ends. It is an op so that scripts can ask."""
    instead = "the original library's ops"
    return device.type == "meta" or backends.find_native(roi.FAMILY, device, instead) is not None


library.define("has_kernels(Device device) -> bool")
library.impl("has_kernels", has_kernels, "CompositeExplicitAutograd")
