"""Deformable 3x3 convolution and TaConv, with masks and offsets drawn from N(0, 2)."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fastheads import ops, reference
from fastheads.bench import runtimes
from fastheads.bench.features import Features
from fastheads.bench.workload import Settings, TorchContenders, Workload, installed

OPS = ["deform_conv2d", "taconv2d"]
P3_TO_P7 = [(100, 168), (50, 84), (25, 42), (13, 21), (7, 11)]


def grid_sample_conv(
    input: Tensor, offset: Tensor, weight: Tensor, padding: int, mask: Tensor
) -> Tensor:
    """The fastest plain form found: `grid_sample` for all taps, then one product."""
    batch, _, height, width = input.shape
    taps = torch.arange(9, device=input.device)[:, None, None]
    rows = torch.arange(height, device=input.device)[:, None] + taps // 3 - padding
    columns = torch.arange(width, device=input.device) + taps % 3 - padding
    y, x = rows + offset[:, 0::2].float(), columns + offset[:, 1::2].float()
    grid = torch.stack([(2 * x + 1) / width - 1, (2 * y + 1) / height - 1], -1).to(input.dtype)
    samples = F.grid_sample(input, grid.flatten(1, 2), align_corners=False)
    samples = samples * mask.reshape(batch, 1, -1, width)
    return (weight.flatten(1) @ samples.reshape(batch, -1, height * width)).unflatten(
        2, (height, width)
    )


def workloads(op: str, settings: Settings, source: Features) -> Iterator[Workload]:
    p3, narrow = P3_TO_P7[:1], [(1, 64, [(128, 128)])] if op == "deform_conv2d" else []
    shapes = settings.shapes(
        [(2, 256, p3), (2, 256, P3_TO_P7)], [(8, 256, P3_TO_P7)], [(1, 256, p3), *narrow]
    )
    for batch, channels, sizes in [(1, 32, [(5, 7)])] if settings.tiny else shapes:
        yield _workload(op, batch, channels, sizes, settings, source)


def _workload(
    op: str,
    batch: int,
    channels: int,
    sizes: Sequence[tuple[int, int]],
    settings: Settings,
    source: Features,
) -> Workload:
    tasks = range(2 if op == "taconv2d" else 1)
    tensors: dict[str, Any] = {
        "inputs": [source.maps(batch, channels, *size) for size in sizes],
        "offsets": [[2 * torch.randn(batch, 18, *size) for _ in tasks] for size in sizes],
        "masks": [[torch.rand(batch, 9, *size) for _ in tasks] for size in sizes],
        "weight": torch.randn(channels, channels, 3, 3) / (9 * channels) ** 0.5,
    }
    make = TorchContenders(tensors, "inputs", settings)
    size = "x".join(map(str, sizes[0])) if len(sizes) == 1 else "P3-P7"
    workload = Workload(
        op, f"{batch}x{channels}x{size}", make.expected(_each_task(_lean_reference))
    )
    add = workload.contenders.extend
    add(make.ours(_both_tasks if op == "taconv2d" else _each_task(ops.deform_conv2d)))
    if installed("torchvision"):
        import torchvision

        add([make.torchvision(_each_task(torchvision.ops.deform_conv2d))])
    if settings.deformops:
        from deformops.integrations.torchvision import deform_conv2d

        add([make.contender("deformops", "peer", _each_task(deform_conv2d))])
    add([make.contender("eager PyTorch", "peer", _each_task(grid_sample_conv))])
    if not settings.headline:  # each shape takes long to compile
        add([make.compiled(_each_task(grid_sample_conv))])
    add(runtimes.contenders(functools.partial(_graph, **tensors), settings))
    add([make.contender("one dense conv", "floor", _dense)])
    return workload


def _each_task(function: Callable[..., Tensor]) -> Callable[..., list[Tensor]]:
    def run(inputs: Any, offsets: Any, masks: Any, weight: Tensor) -> list[Tensor]:
        return [
            function(input, offset, weight, padding=1, mask=mask)
            for input, *tasks in zip(inputs, offsets, masks, strict=True)
            for offset, mask in zip(*tasks, strict=True)
        ]

    return run


def _lean_reference(
    input: Tensor, offset: Tensor, weight: Tensor, padding: int, mask: Tensor
) -> Tensor:
    """An image at a time, recomputed in backward: the reference keeps many copies of its columns."""
    plain = functools.partial(
        checkpoint, reference.deform_conv2d, padding=padding, use_reentrant=False
    )
    images = zip(input.split(1), offset.split(1), mask.split(1), strict=True)
    return torch.cat(
        [plain(image, offsets, weight, mask=masks) for image, offsets, masks in images]
    )


def _both_tasks(
    inputs: Any, offsets: Any, masks: Any, weight: Tensor
) -> list[tuple[Tensor, Tensor]]:
    return [
        ops.taconv2d(input, offset[0], mask[0], offset[1], mask[1], weight)
        for input, offset, mask in zip(inputs, offsets, masks, strict=True)
    ]


def _dense(inputs: Any, offsets: Any, masks: Any, weight: Tensor) -> list[Tensor]:
    return [F.conv2d(input, weight, padding=1) for input in inputs]


def _graph(
    graph: runtimes.Graph, inputs: Any, offsets: Any, masks: Any, weight: Tensor
) -> list[str]:
    input, kernel = graph.input(inputs[0]), graph.constant(weight)
    bias = graph.constant(torch.zeros(len(weight)))
    return [
        graph.node(
            "DeformConv", input, kernel, graph.input(offset), bias, graph.input(mask), pads=[1] * 4
        )
        for offset, mask in zip(offsets[0], masks[0], strict=True)
    ]
