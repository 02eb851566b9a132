"""What a benchmark compares: contenders, each with the variants of which its fastest counts."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

Tensors = dict[str, Any]  # tensors, or lists of them, by argument name
Runner = Callable[[], Sequence[Tensor]]  # gives the outputs, and then any gradients
Shape = TypeVar("Shape")
Role = Literal["ours", "peer", "floor"]


@dataclass(frozen=True)
class Settings:
    device: torch.device
    dtype: torch.dtype
    rounds: int
    backward: bool
    graph: bool = False
    tiny: bool = False
    skip: tuple[str, ...] = ()
    headline: bool = False
    deformops: bool = False

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def shapes(
        self, gpu_headline: list[Shape], gpu_others: list[Shape], cpu: list[Shape]
    ) -> list[Shape]:
        if not self.on_gpu:
            return cpu
        return gpu_headline if self.headline else gpu_headline + gpu_others


@dataclass
class Contender:
    """A variant takes whether to include the backward pass, and prepares a runner."""

    name: str
    role: Role
    variants: dict[str, Callable[[bool], Runner]]
    has_backward: bool = True
    uses_torch_memory: bool = True
    capturable: bool = True


@dataclass
class Workload:
    """`expected` prepares the runner whose results all others are checked against."""

    op: str
    shape: str
    expected: Callable[[bool], Runner] | None
    contenders: list[Contender] = field(default_factory=list)
    tolerance: float | None = None
    passes: Sequence[bool] = (False, True)  # without backward, and with it
    comparable: Callable[[Sequence[Tensor]], Sequence[Tensor]] = list  # applied before comparing


def installed(package: str) -> bool:
    return find_spec(package) is not None


def in_layout(layout: torch.memory_format) -> Callable[[Tensor], Tensor]:
    return lambda tensor: tensor.contiguous(memory_format=layout) if tensor.dim() == 4 else tensor


LAYOUTS = {"channels-last": torch.channels_last, "NCHW": torch.contiguous_format}


def torch_runner(
    function: Callable[..., Any],
    tensors: Tensors,
    backward: bool,
    context: Callable[[], AbstractContextManager[Any]] = nullcontext,
) -> Runner:
    """Runs `function(**tensors)`, and with `backward`, differentiates it by every tensor."""
    tensors = tree_map_only(
        Tensor, lambda tensor: tensor.detach().requires_grad_(backward), tensors
    )
    leaves = tree_leaves(tensors)
    incoming: list[Tensor] = []

    def run() -> Sequence[Tensor]:
        with context(), torch.set_grad_enabled(backward):
            outputs = tree_leaves(function(**tensors))
        if not backward:
            return outputs
        if not incoming:
            incoming.extend(incoming_gradient(output) for output in outputs)
        return [*outputs, *torch.autograd.grad(outputs, leaves, incoming, materialize_grads=True)]

    return run


def incoming_gradient(output: Tensor) -> Tensor:
    """The same for every contender, and small enough for its sums to fit float16."""
    generator = torch.Generator(output.device).manual_seed(0)
    values = torch.randn(output.shape, generator=generator, device=output.device)
    return torch.empty_like(output).copy_((values / 16).bfloat16())


class TorchContenders:
    """Makes contenders that run in PyTorch on one set of tensors.

    `maps` names the tensors whose memory format each contender may choose.
    """

    def __init__(self, tensors: Tensors, maps: str, settings: Settings) -> None:
        self.tensors = tree_map_only(
            Tensor, lambda t: t.to(settings.device, settings.dtype), tensors
        )
        self.maps, self.settings = maps, settings
        has_maps = tree_leaves(tensors[maps])[0].dim() == 4
        self.layouts = LAYOUTS if has_maps else {"": torch.contiguous_format}

    def variant(
        self,
        function: Callable[..., Any],
        layout: torch.memory_format,
        dtype: torch.dtype | None = None,
        context: Callable[[], AbstractContextManager[Any]] = nullcontext,
    ) -> Callable[[bool], Runner]:
        def prepare(backward: bool) -> Runner:
            tensors = tree_map_only(Tensor, lambda tensor: tensor.to(dtype), self.tensors)
            tensors[self.maps] = tree_map_only(Tensor, in_layout(layout), tensors[self.maps])
            return torch_runner(function, tensors, backward, context)

        return prepare

    def expected(self, function: Callable[..., Any]) -> Callable[[bool], Runner]:
        return self.variant(function, torch.contiguous_format, torch.float32)

    def contender(
        self, name: str, role: Role, function: Callable[..., Any], **flags: bool
    ) -> Contender:
        variants = {label: self.variant(function, layout) for label, layout in self.layouts.items()}
        return Contender(name, role, variants, **flags)

    def compiled(self, function: Callable[..., Any]) -> Contender:
        return self.contender("torch.compile", "peer", torch.compile(function, dynamic=False))

    def torchvision(self, function: Callable[..., Any]) -> Contender:
        if self.settings.dtype == torch.float32:
            return self.contender("torchvision", "peer", function)
        if not self.settings.on_gpu:  # where its half precision is twenty times slower
            wide = {
                f"{label}, float32": self.variant(function, layout, torch.float32)
                for label, layout in self.layouts.items()
            }
            return Contender("torchvision", "peer", wide)
        autocast = functools.partial(torch.autocast, self.settings.device.type, self.settings.dtype)
        variants = {}
        for label, layout in self.layouts.items():
            variants[f"{label}, autocast"] = self.variant(function, layout, context=autocast)
            variants[f"{label}, float16"] = self.variant(function, layout, torch.float16)
        return Contender("torchvision", "peer", variants)

    def ours(self, function: Callable[..., Any]) -> list[Contender]:
        """A row for each memory format, the best first."""
        return [
            Contender(
                f"fastheads, {label}" if index else "fastheads",
                "ours",
                {label: self.variant(function, layout)},
            )
            for index, (label, layout) in enumerate(self.layouts.items())
        ]
