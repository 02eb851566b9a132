"""RoIAlign, 7x7, aligned and adaptive, on P2 to P5; with SR, also the gate."""

import functools
import math
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastheads import ops, reference
from fastheads.bench import runtimes
from fastheads.bench.features import IMAGE_SIZE, Features
from fastheads.bench.workload import (
    Contender,
    Settings,
    TorchContenders,
    Workload,
    installed,
    torch_runner,
)
from fastheads.core.rois import levels_by_size

OPS = ["roi_align", "pyramid_roi_align", "roi_align_sr"]
STRIDES = [4, 8, 16, 32]


def random_rois(count: int, batch: int, image_size: Sequence[int]) -> Tensor:
    """Sizes log-uniform from 24 to 600 pixels, aspect ratios to 2, clipped to the image."""
    extent = torch.tensor(image_size[::-1], dtype=torch.float32)
    size = torch.empty(count).uniform_(math.log(24), math.log(600)).exp()
    stretch = 2 ** torch.empty(count).uniform_(-0.5, 0.5)
    half, centre = (
        torch.stack([size * stretch, size / stretch], 1) / 2,
        torch.rand(count, 2) * extent,
    )
    images = torch.randint(batch, (count, 1))
    return torch.cat([images, (centre - half).clamp(min=0), (centre + half).minimum(extent)], 1)


def workloads(op: str, settings: Settings, source: Features) -> Iterator[Workload]:
    shapes = settings.shapes([(2, 1024)], [(8, 4096)], [(1, 1000)])
    for batch, count in [(1, 20)] if settings.tiny else shapes:
        yield _workload(op, batch, count, settings, source)


def _workload(op: str, batch: int, count: int, settings: Settings, source: Features) -> Workload:
    channels, image_size = (32, (256, 320)) if settings.tiny else (256, IMAGE_SIZE)
    strides = [16] if op == "roi_align" else STRIDES
    rois = random_rois(count, batch, image_size)
    # In level order, so that a peer without a pooler can skip putting its outputs back in order.
    rois = rois[levels_by_size(rois, len(strides)).argsort(stable=True)]
    tensors: dict[str, Any] = {
        "features": [
            source.maps(batch, channels, *(side // s for side in image_size)) for s in strides
        ]
    }
    if op == "roi_align_sr":
        tensors["gate"] = torch.rand(batch, channels)
        tensors["weight"] = torch.randn(channels, channels, 5) / (5 * channels) ** 0.5
    make = TorchContenders(tensors, "features", settings)
    on_device = rois.to(settings.device)
    fused, plain = (
        functools.partial(_pool, module, on_device, strides) for module in (ops, reference)
    )
    size = "x".join(str(side // 16) for side in image_size) if op == "roi_align" else "P2-P5"
    workload = Workload(op, f"{count} RoIs, {batch}x{channels}x{size}", make.expected(plain))
    add = workload.contenders.extend
    add(make.ours(fused))
    if installed("torchvision"):
        chosen = _by_level(on_device, strides) if settings.graph else None  # a graph cannot sync
        add([make.torchvision(functools.partial(_torchvision, on_device, strides, chosen))])
    if not settings.on_gpu:
        add([make.contender("eager PyTorch", "peer", plain)])
    add(
        runtimes.contenders(
            functools.partial(_graph, rois=rois, strides=strides, **tensors), settings
        )
    )
    pooled = torch.randn(count, channels, 49).to(settings.device, settings.dtype)
    if op == "roi_align_sr":
        name, floor = "conv1d alone", lambda pooled, weight: F.conv1d(pooled, weight, None, 2, 2)
        operands = {"pooled": pooled, "weight": make.tensors["weight"]}
    else:
        name, floor, operands = "a copy of the output", _copy, {"pooled": pooled}  # type: ignore[assignment]
    add([Contender(name, "floor", {"": functools.partial(torch_runner, floor, operands)})])
    return workload


def _copy(pooled: Tensor) -> Tensor:
    return pooled * 1


def _pool(
    module: ModuleType, rois: Tensor, strides: list[int], features: list[Tensor], **sr: Tensor
) -> Tensor:
    if sr:
        return module.roi_align_sr(features, rois, strides, **sr)
    if len(strides) == 1:
        return module.roi_align(features[0], rois, 7, 1 / strides[0], 0, True)
    return module.pyramid_roi_align(features, rois, strides)


def _by_level(rois: Tensor, strides: Sequence[int]) -> list[Tensor]:
    levels = levels_by_size(rois, len(strides))
    return [(levels == level).nonzero()[:, 0] for level in range(len(strides))]


def torchvision_pooler(
    features: Sequence[Tensor],
    rois: Tensor,
    strides: Sequence[int],
    chosen: Sequence[Tensor] | None = None,
    output_size: Any = 7,
    sampling_ratio: int = 0,
    aligned: bool = True,
) -> Tensor:
    """What torchvision's MultiScaleRoIAlign does, but with `aligned` and mmdetection's level rule."""
    from torchvision.ops import roi_align

    def pool(maps: Tensor, boxes: Tensor, stride: int) -> Tensor:
        autocast = torch.is_autocast_enabled(maps.device.type)
        boxes = boxes if autocast else boxes.to(maps.dtype)
        return roi_align(maps, boxes, output_size, 1 / stride, sampling_ratio, aligned)

    if len(features) == 1:
        return pool(features[0], rois, strides[0])
    size = (output_size,) * 2 if isinstance(output_size, int) else output_size
    pooled = features[0].new_zeros(len(rois), features[0].shape[1], *size)
    for maps, stride, indices in zip(
        features, strides, chosen or _by_level(rois, strides), strict=True
    ):
        pooled[indices] = pool(maps, rois[indices], stride).to(pooled.dtype)
    return pooled


def _torchvision(
    rois: Tensor,
    strides: list[int],
    chosen: list[Tensor] | None,
    features: list[Tensor],
    **sr: Tensor,
) -> Tensor:
    pooled = torchvision_pooler(features, rois, strides, chosen)
    if not sr:
        return pooled
    return F.conv1d(
        pooled.flatten(2) * sr["gate"][rois[:, 0].long(), :, None], sr["weight"], None, 2, 2
    )


def _graph(
    graph: runtimes.Graph, rois: Tensor, strides: list[int], features: list[Tensor], **sr: Tensor
) -> list[str]:
    """One output for each level: these peers are spared sorting the RoIs and joining the results."""
    outputs = []
    for maps, stride, indices in zip(features, strides, _by_level(rois, strides), strict=True):
        if len(indices) == 0:
            continue
        operands = (
            graph.input(maps),
            graph.input(rois[indices, 1:]),
            graph.input(rois[indices, 0].long()),
        )
        pooled = graph.node(
            "RoiAlign",
            *operands,
            output_height=7,
            output_width=7,
            spatial_scale=1 / stride,
            sampling_ratio=0,
        )
        if sr:
            flat = graph.node("Reshape", pooled, graph.constant([0, 0, 49]))
            gated = graph.node("Mul", flat, graph.input(sr["gate"][:, :, None]))
            pooled = graph.node(
                "Conv", gated, graph.constant(sr["weight"]), strides=[2], pads=[2, 2]
            )
        outputs.append(pooled)
    return outputs
