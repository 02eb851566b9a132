"""What the layers know about each op family.

A family's module has a `Family`, and a tuple of the operands that its kernels take: its "call". The
native modules read a call's fields by name. A backward pass gets a second call of the same type,
with the gradients to fill in place of the tensors, and None for those that nobody wants.
"""

import dataclasses
import enum
from collections.abc import Iterator, Mapping
from typing import Any, Protocol, Self

from torch import Tensor


class Role(enum.Enum):
    FEATURE_MAPS = "has a gradient, in its own memory format"
    VARIABLE = "has a contiguous gradient"
    CONSTANT = "has no gradient"


@dataclasses.dataclass(frozen=True, eq=False)
class Family:
    name: str  # of its module in each layer, and of its native kernels
    roles: Mapping[str, Role]  # by field of the call, for those that hold tensors
    backends: tuple[str, ...]  # that have kernels for it
    # Fields whose values the backward pass reads only for the gradients of certain others.
    read_only_for: Mapping[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)

    @property
    def is_differentiable(self) -> bool:
        return any(role is not Role.CONSTANT for role in self.roles.values())


class Call(Protocol):
    @property
    def family(self) -> Family: ...

    @property
    def primary(self) -> Tensor:
        """The operand that decides the device and the dtype of the work."""

    def prepared(self, backend: str) -> Self:
        """The call in the dtypes and layouts that the back end's kernels need."""


def operands(call: Call) -> Iterator[tuple[Any, str]]:
    """What stands in each of the call's places for a tensor, lists unpacked, and its field."""
    for field in call.family.roles:
        value = getattr(call, field)
        for operand in value if isinstance(value, list) else [value]:
            yield operand, field


def with_operands(call: Any, values: Iterator[Any]) -> Call:
    """The reverse of `operands`."""
    fields = {field: getattr(call, field) for field in call.family.roles}
    return call._replace(
        **{
            field: [next(values) for _ in old] if isinstance(old, list) else next(values)
            for field, old in fields.items()
        }
    )
