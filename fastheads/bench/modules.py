"""The papers' modules and detectors, and torchvision's Faster R-CNN after `accelerate`."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

import fastheads
from fastheads import models, ops
from fastheads.bench import gated_pointwise, roi
from fastheads.bench.features import IMAGE_SIZE, Features
from fastheads.bench.workload import LAYOUTS, Contender, Runner, Settings, Workload, in_layout
from fastheads.nn import FFAD, CODHHead

Context = Callable[[], AbstractContextManager[Any]]
Prepare = Callable[[bool], Runner]
# A network amplifies rounding where it flips a ReLU, so gradients agree less well than an op's.
TOLERANCE = 3e-2


@contextmanager
def on_plain_ops(pointwise: Callable[..., Tensor]) -> Iterator[None]:
    """Makes `fastheads.nn` run on torchvision's ops and on one eager form of AFE and CCR."""
    deform = torchvision.ops.deform_conv2d

    def taconv2d(input: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
        return deform(input, rest[0], *rest[4:], mask=rest[1]), deform(
            input, rest[2], *rest[4:], mask=rest[3]
        )

    def roi_align_sr(
        features: Any, rois: Tensor, strides: Any, weight: Tensor, bias: Any, **named: Any
    ) -> Tensor:
        pooled = roi.torchvision_pooler(features, rois, strides).flatten(2)
        gated = pooled * named["gate"][rois[:, 0].long(), :, None]
        return F.conv1d(gated, weight, bias, named["stride"], named["padding"])

    plain = {
        "deform_conv2d": deform,
        "taconv2d": taconv2d,
        "roi_align_sr": roi_align_sr,
        "afe": functools.partial(pointwise, 1),
        "ccr": lambda *operands, counts: pointwise(0, *operands),  # these batches have one image
    }
    fused = {name: getattr(ops, name) for name in plain}
    vars(ops).update(plain)
    try:
        yield
    finally:
        vars(ops).update(fused)


def module_runner(
    module: nn.Module,
    call: Callable[[nn.Module, bool], Any],
    settings: Settings,
    inputs: Sequence[Tensor] = (),
    context: Context = nullcontext,
) -> Prepare:
    """`call(module, training)` gives the outputs. Training adds all the gradients."""

    def prepare(training: bool) -> Runner:
        leaves = [
            *inputs,
            *(parameter for parameter in module.parameters() if parameter.requires_grad),
        ]

        def run() -> Sequence[Tensor]:
            torch.manual_seed(0)
            module.train(training)
            autocast = torch.autocast(
                settings.device.type, settings.dtype, settings.dtype != torch.float32
            )
            with context(), autocast, torch.set_grad_enabled(training):
                outputs = tree_leaves(call(module, training))
            if not training:
                return outputs
            loss = torch.stack(
                [output.float().square().mean() if output.dim() else output for output in outputs]
            ).sum()
            return [*outputs, *torch.autograd.grad(loss, leaves)]

        return run

    return prepare


def _part(
    name: str,
    shape: str,
    module: nn.Module,
    maps: list[Tensor],
    rest: tuple[Any, ...],
    settings: Settings,
) -> Workload:
    def variant(layout: torch.memory_format, context: Context = nullcontext) -> Prepare:
        features = [in_layout(layout)(level.to(settings.device)).requires_grad_() for level in maps]
        twin = copy.deepcopy(module).to(settings.device).to(memory_format=layout)
        return module_runner(
            twin, lambda part, _: part(features, *rest), settings, features, context
        )

    forms = {"torchvision + eager": gated_pointwise.papers_form}
    if isinstance(module, CODHHead):
        forms["torchvision + eager, looped"] = gated_pointwise.looped_form
    contenders = [Contender("fastheads", "ours", {"channels-last": variant(torch.channels_last)})]
    for label, form in forms.items():
        plain = functools.partial(on_plain_ops, form)
        contenders.append(
            Contender(
                label, "peer", {key: variant(layout, plain) for key, layout in LAYOUTS.items()}
            )
        )
    expected = variant(torch.channels_last, functools.partial(fastheads.backend, "reference"))
    return Workload(name, shape, expected, contenders, TOLERANCE)


class Scene:
    """One image with eight boxes."""

    def __init__(self, settings: Settings) -> None:
        self.size = (64, 96) if settings.tiny else (800, 1333)
        self.label = "x".join(map(str, self.size))
        self.image = torch.rand(3, *self.size, device=settings.device)
        self.boxes = roi.random_rois(8, 1, self.size)[:, 1:].to(settings.device)
        self.labels = torch.arange(1, 9, device=settings.device)

    def run(self, detector: nn.Module, training: bool) -> Any:
        return detector(
            [self.image], [{"boxes": self.boxes, "labels": self.labels}] if training else None
        )


def versus(
    name: str,
    shape: str,
    ours: Prepare,
    peer: str,
    theirs: dict[str, Prepare],
    passes: Sequence[bool] = (False, True),
) -> Workload:
    """Unchecked, since two different models have different results."""
    contenders = [Contender("fastheads", "ours", {"": ours}), Contender(peer, "peer", theirs)]
    return Workload(name, shape, None, contenders, passes=passes)


def paper_workloads(settings: Settings, source: Features) -> Iterator[Workload]:
    size, count, channels = ((64, 96), 16, 32) if settings.tiny else (IMAGE_SIZE, 1000, 256)
    pyramid = [source.maps(1, channels, size[0] // s, size[1] // s) for s in roi.STRIDES]
    rois = roi.random_rois(count, 1, size).to(settings.device)
    yield _part(
        "CODHHead",
        f"{count} RoIs",
        CODHHead(channels, width=4 * channels),
        pyramid,
        (rois,),
        settings,
    )

    widths = [2 * channels, 4 * channels, 8 * channels]
    stages = [
        source.maps(1, width, size[0] // s, size[1] // s)
        for width, s in zip(widths, roi.STRIDES[1:], strict=True)
    ]
    neck = FFAD(widths, channels)
    _spread_offsets(neck)
    yield _part("FFAD", "C3-C5 of " + "x".join(map(str, size)), neck, stages, (), settings)

    scene = Scene(settings)
    sizes: dict[str, Any] = {"min_size": scene.size[0], "max_size": scene.size[1]}
    fcos = models.create_model("fcos_ffad", freeze_backbone=True, **sizes).to(settings.device)
    _spread_offsets(fcos)
    plain = module_runner(
        fcos, scene.run, settings, (), functools.partial(on_plain_ops, gated_pointwise.papers_form)
    )
    yield versus(
        "fcos_ffad",
        scene.label,
        module_runner(fcos, scene.run, settings),
        "torchvision + eager",
        {"": plain},
        [True],
    )

    codh = models.create_model("faster_rcnn_codh", freeze_backbone=True, **sizes).to(
        settings.device
    )
    stock = stock_detector("fasterrcnn_resnet50_fpn", scene, settings)
    layouts = {
        key: module_runner(copy.deepcopy(stock).to(memory_format=layout), scene.run, settings)
        for key, layout in LAYOUTS.items()
    }
    yield versus(
        "faster_rcnn_codh",
        scene.label,
        module_runner(codh, scene.run, settings),
        "fasterrcnn_resnet50_fpn",
        layouts,
        [False],
    )


def _spread_offsets(module: nn.Module) -> None:
    """Offsets of zero would read the cache in perfect order, as a trained model's do not."""
    for name, parameter in module.named_parameters():
        if name.endswith("conv_offset.bias"):
            nn.init.normal_(parameter, std=2)


def stock_detector(name: str, scene: Scene, settings: Settings, classes: int | None = None) -> Any:
    """One of torchvision's on ResNet-50, with random weights."""
    detector = getattr(torchvision.models.detection, name)(
        weights_backbone=None, num_classes=classes, min_size=scene.size[0], max_size=scene.size[1]
    )
    # As it is with pretrained weights: frozen norms, and nothing trained before the second stage.
    stages = [int(layer.removeprefix("layer")) for layer in detector.backbone.body.return_layers]
    detector.backbone.body = torchvision.models.detection.backbone_utils.resnet_fpn_backbone(
        backbone_name="resnet50", weights=None, returned_layers=stages
    ).body
    for key, buffer in detector.backbone.named_buffers():
        if key.endswith("bn3.weight"):
            buffer.fill_(0.2)  # or untrained residual blocks would blow the features up
    return detector.to(settings.device)


def drop_in_workloads(settings: Settings, source: Features) -> Iterator[Workload]:
    scene = Scene(settings)
    stock = stock_detector("fasterrcnn_resnet50_fpn", scene, settings)
    fused = fastheads.accelerate(copy.deepcopy(stock))
    with torch.no_grad():
        maps = stock.backbone(
            stock.transform([scene.image])[0].tensors
        )  # NCHW, as the model has them
    levels = [maps[name].requires_grad_() for name in stock.roi_heads.box_roi_pool.featmap_names]
    boxes = roi.random_rois(16 if settings.tiny else 1000, 1, scene.size)[:, 1:].to(settings.device)
    ours, theirs = (
        module_runner(
            model.roi_heads.box_roi_pool,
            lambda pool, _: pool(maps, [boxes], [scene.size]),
            settings,
            levels,
        )
        for model in (fused, stock)
    )
    pooler = versus("box pooler", f"{len(boxes)} RoIs, NCHW", ours, "torchvision", {"": theirs})
    yield dataclasses.replace(pooler, expected=theirs)
    ours, theirs = (module_runner(model, scene.run, settings) for model in (fused, stock))
    whole = versus("fasterrcnn_resnet50_fpn", scene.label, ours, "torchvision", {"": theirs})
    yield dataclasses.replace(
        whole, expected=theirs, tolerance=TOLERANCE, comparable=_scores_or_losses
    )


def _scores_or_losses(results: Sequence[Tensor]) -> list[Tensor]:
    """An untrained model's boxes score so nearly alike that rounding decides their order."""
    return [result for result in results if result.is_floating_point() and result.dim() < 2][:4]
