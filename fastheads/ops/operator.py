"""An op's kernels: check a call, allocate its results, and hand both to a back end."""

import functools
from collections.abc import Callable, Sequence
from operator import itemgetter
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from fastheads import backends, families
from fastheads.core.layout import memory_format_of
from fastheads.families import Family, Role

select_backend = functools.cache(backends.select)


class Operator:
    """`args` are always those of the schema, of which the last is the back end's name.

    Its "operands" are its tensor arguments in order, None included. The first may be a list, which
    counts as its items.
    """

    def __init__(
        self,
        name: str,
        public_name: str,
        family: Family,
        arguments: str,
        to_call: Callable[..., families.Call],
        allocate: Callable[[Any], list[Tensor]],
        check_values: Callable[[Any], None] | None,
    ) -> None:
        self.name, self.public_name, self.family = name, public_name, family
        self.to_call, self.allocate, self.check_values = to_call, allocate, check_values
        self.op = getattr(torch.ops.fastheads, name).default
        self.types = [argument.split()[0] for argument in arguments.split(",")]
        self._places = [i for i, kind in enumerate(self.types) if kind.startswith("Tensor")]
        self._has_list = self.types[0] == "Tensor[]"
        self._pick = itemgetter(*self._places)
        self.settings = itemgetter(*set(range(len(self.types) + 1)) - set(self._places))
        self._fields: dict[int, list[str]] = {}

    @functools.cached_property
    def backward_op(self) -> Any:
        return getattr(torch.ops.fastheads, f"{self.name}_backward").default

    def operands(self, args: Sequence[Any]) -> Sequence[Any]:
        values = self._pick(args)
        return (*values[0], *values[1:]) if self._has_list else values

    def with_operands(self, args: Sequence[Any], values: Sequence[Any]) -> list[Any]:
        if self._has_list:
            length = len(args[0])
            values = list(values[:length]), *values[length:]
        result = list(args)
        for index, place in enumerate(self._places):
            result[place] = values[index]
        return result

    def fields(self, args: Sequence[Any]) -> list[str]:
        """The field of the call that each operand goes to, found by sending its number there."""
        length = len(args[0]) if self._has_list else 1
        if length not in self._fields:
            numbers = range(length + len(self._places) - 1)
            found = dict(families.operands(self.to_call(*self.with_operands(args[:-1], numbers))))
            self._fields[length] = [found[number] for number in numbers]
        return self._fields[length]

    def gradient_format(self, operand: Tensor, field: str) -> torch.memory_format:
        keeps_format = self.family.roles[field] is Role.FEATURE_MAPS
        return memory_format_of(operand) if keeps_format else torch.contiguous_format

    def fake_forward(self, *args: Any) -> Any:
        outputs = self.allocate(self.to_call(*args[:-1]))
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def forward(self, *args: Any) -> Any:
        call = self.to_call(*args[:-1])
        outputs = self.allocate(call)
        return self.fill_outputs(
            call, outputs, select_backend(args[-1], self.family, outputs[0].device)
        )

    def fill_outputs(self, call: families.Call, outputs: list[Tensor], backend: ModuleType) -> Any:
        if self.check_values:
            self.check_values(call)
        if outputs[0].numel() > 0:
            backend.forward(call, outputs)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def fake_backward(
        self, _: Sequence[Tensor], needed: Sequence[bool], *args: Any
    ) -> list[Tensor]:
        return [
            torch.empty_like(operand, memory_format=self.gradient_format(operand, field))
            for operand, field, need in zip(
                self.operands(args), self.fields(args), needed, strict=True
            )
            if need
        ]

    def backward(self, grad_outputs: list[Tensor], needed: list[bool], *args: Any) -> list[Tensor]:
        grads = self.fake_backward(grad_outputs, needed, *args)
        backend = select_backend(args[-1], self.family, grad_outputs[0].device)
        self.fill_gradients(args, grad_outputs, spread(grads, needed), backend)
        return grads

    def fill_gradients(
        self,
        args: Sequence[Any],
        grad_outputs: Sequence[Tensor],
        grads: Sequence[Tensor | None],
        backend: ModuleType,
    ) -> None:
        if grad_outputs[0].numel() > 0:
            args = args[:-1]
            to_fill = self.to_call(*self.with_operands(args, grads))
            backend.backward(self.to_call(*args), grad_outputs, to_fill)
            return
        for grad in grads:
            if grad is not None:
                backends.cpu.on_huge_pages(grad).zero_()


def spread(grads: Sequence[Tensor], needed: Sequence[bool]) -> list[Tensor | None]:
    remaining = iter(grads)
    return [next(remaining) if need else None for need in needed]
