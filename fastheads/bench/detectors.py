"""Whole detectors' predictions and training steps, eager and compiled, beside torchvision's."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from fastheads import models
from fastheads.bench.features import Features
from fastheads.bench.modules import Prepare, Scene, stock_detector
from fastheads.bench.workload import LAYOUTS, Contender, Runner, Settings, Workload

PEERS = {"faster_rcnn_codh": "fasterrcnn_resnet50_fpn", "fcos_ffad": "fcos_resnet50_fpn"}
CLASSES = 80
TRAINING_BATCH = 2
# A compiled model compiles in its first call, and records its CUDA graphs in the second.
WARM_UP_CALLS = 2


def workloads(settings: Settings, source: Features) -> Iterator[Workload]:
    """Without backward, a prediction on one image. With it, a whole step of SGD on two."""
    scenes = [Scene(settings) for _ in range(TRAINING_BATCH)]
    for name, peer in PEERS.items():
        contenders = _contenders(name, peer, scenes, settings)
        yield Workload(name, scenes[0].label, None, contenders)  # two models have no common result


def _contenders(name: str, peer: str, scenes: list[Scene], settings: Settings) -> list[Contender]:
    mode = "reduce-overhead" if settings.on_gpu else None

    def ours(compiled: bool) -> nn.Module:
        height, width = scenes[0].size
        model = models.create_model(
            name, CLASSES, freeze_backbone=True, min_size=height, max_size=width
        ).to(settings.device)
        if compiled:
            model.compile(mode=mode)
        return model

    def theirs(layout: torch.memory_format, compiled: bool) -> nn.Module:
        model = stock_detector(peer, scenes[0], settings, CLASSES + 1).to(memory_format=layout)
        if compiled:
            model.backbone.compile(dynamic=False, mode=mode)
        return model

    def variant(build: Callable[..., nn.Module], *arguments: Any) -> Prepare:
        # A loader gives targets on the CPU, where fastheads takes them. torchvision's are moved first.
        home = torch.device("cpu") if build is ours else settings.device
        return functools.partial(_runner, lambda: build(*arguments), scenes, home, settings)

    plain = {label: variant(theirs, layout, False) for label, layout in LAYOUTS.items()}
    with_graph = {"channels-last": variant(theirs, torch.channels_last, True)}
    contenders = [
        Contender("fastheads, eager", "ours", {"": variant(ours, False)}),
        Contender("torchvision", "peer", plain),
        Contender("torch.compile, its backbone", "peer", with_graph),
    ]
    if "torch.compile".startswith(tuple(name.lower() for name in settings.skip)):
        return contenders
    return [Contender("fastheads, compiled", "ours", {"": variant(ours, True)}), *contenders]


def _runner(
    build: Callable[[], nn.Module],
    scenes: list[Scene],
    targets_device: torch.device,
    settings: Settings,
    training: bool,
) -> Runner:
    torch.manual_seed(0)
    model = build().train(training)
    images = [scene.image for scene in scenes]
    targets = [
        {"boxes": scene.boxes.to(targets_device), "labels": scene.labels.to(targets_device)}
        for scene in scenes
    ]
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    # A rate of zero costs as much as any, and gives every round the same weights.
    optimizer = torch.optim.SGD(trained, lr=0, momentum=0.9, fused=True)
    autocast = functools.partial(
        torch.autocast, settings.device.type, settings.dtype, settings.dtype != torch.float32
    )

    def step() -> Sequence[Tensor]:
        with autocast():
            losses = list(model(images, targets).values())
        torch.stack(losses).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        return losses

    def predict() -> Sequence[Tensor]:
        with torch.no_grad(), autocast():
            return tree_leaves(model(images[:1]))

    run = step if training else predict
    if settings.on_gpu:
        for _ in range(WARM_UP_CALLS):
            run()
    return run
