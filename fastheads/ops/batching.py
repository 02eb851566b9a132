"""Runs the ops under `vmap`, one sample at a time.

torch has such a loop of its own, but not for an op that takes or returns a list of tensors, as the
pyramid ops and every backward op do.
"""

import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

MOST_GRADIENTS = 11  # of one call: a pyramid's levels, the gate, and SR's weight and bias

_running = threading.local()


def register_vmap(library: torch.library.Library, op: Any) -> None:
    """For `torch.func.vmap`."""

    def rule(info: Any, dims: Sequence[Any], *args: Any) -> tuple[Any, Any]:
        results = [op(*_sample(args, dims, index)) for index in range(info.batch_size)]
        if isinstance(results[0], Tensor):
            return torch.stack(results), 0
        kind = type(results[0])
        return kind(map(torch.stack, zip(*results, strict=True))), kind([0] * len(results[0]))

    torch.library.register_vmap(op, rule, lib=library)


def _sample(value: Any, dim: Any, index: int) -> Any:
    if dim is None:
        return value
    if isinstance(value, Tensor):
        return value.select(dim, index)
    return [_sample(item, its_dim, index) for item, its_dim in zip(value, dim, strict=True)]


def register_batched_gradients(library: torch.library.Library, backward_op: Any) -> None:
    """For `is_grads_batched` and `jacobian(vectorize=True)`, which use torch's older `vmap`.

    That has no public way to take a batch apart. So the incoming gradients, of which there are one
    or two, go through an op without lists, which torch loops over by itself.
    """

    def kernel(grad_outputs: list[Tensor], needed: list[bool], *args: Any) -> list[Tensor]:
        _running.backward = lambda *grads: backward_op(grads[: len(grad_outputs)], needed, *args)
        try:
            padded = torch.ops.fastheads.backward_of_sample(grad_outputs[0], grad_outputs[-1])
        finally:
            del _running.backward
        return list(padded[: sum(needed)])

    library.impl(backward_op, kernel, "Batched")


def _backward_of_sample(first: Tensor, last: Tensor) -> tuple[Tensor, ...]:
    grads = _running.backward(first, last)
    return *grads, *[first.new_empty(0)] * (MOST_GRADIENTS - len(grads))


_library = torch.library.Library("fastheads", "FRAGMENT")
_library.define(
    f"backward_of_sample(Tensor first, Tensor last) -> ({', '.join(['Tensor'] * MOST_GRADIENTS)})"
)
_library.impl("backward_of_sample", _backward_of_sample, "CompositeImplicitAutograd")
