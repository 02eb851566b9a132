"""Builds a case's tensors, our call through its interface, and the peers' calls."""

import functools
import itertools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor
from torch.nn import Module, Parameter

import fastheads
from fastheads import nn, ops
from fastheads.bench.gated_pointwise import looped_form, papers_form
from fastheads.bench.roi import torchvision_pooler
from fastheads.bench.suppression import proposals
from fastheads.bench.sweep.shapes import Case
from fastheads.compat import torchvision as compat
from fastheads.ops.library import OPERATORS

Call = Callable[[], Any]


class Contest(NamedTuple):
    ours: Call
    peers: list[Call]  # the fastest counts
    leaves: list[Tensor]
    around_ours: Callable[[], AbstractContextManager[Any]] = nullcontext


class _Operands:
    """Makes the tensors that a case differentiates by, which both sides share."""

    def __init__(self, case: Case, device: torch.device) -> None:
        self.case, self.device, self.dtype = case, device, getattr(torch, case.dtype)
        self.leaves: list[Tensor] = []

    def leaf(self, values: Tensor) -> Any:
        self.leaves.append(Parameter(values.to(self.device, self.dtype), self.case.backward))
        return self.leaves[-1]

    def maps(self, values: Tensor) -> Any:
        layout = torch.channels_last if self.case.channels_last else torch.contiguous_format
        return self.leaf(values.contiguous(memory_format=layout))

    def weights(self, *size: int) -> tuple[Any, Any]:
        weight = self.leaf(torch.randn(size) * (size[0] / torch.Size(size).numel()) ** 0.5)
        return weight, self.leaf(torch.randn(size[0])) if self.case.shape["bias"] else None

    def peer(self, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """torchvision has no bfloat16 kernels, so peers compute in float32, as under autocast."""
        if self.dtype == torch.float32:
            return function
        return lambda *arguments: function(*map(_widened, arguments)).to(self.dtype)


def _widened(value: Any) -> Any:
    if isinstance(value, list):
        return [_widened(item) for item in value]
    if isinstance(value, dict):
        return {key: _widened(item) for key, item in value.items()}
    return value.float() if isinstance(value, Tensor) else value


def _holding(module: Module, **parameters: Tensor | None) -> Any:
    for name, parameter in parameters.items():
        setattr(module, name, parameter)
    return module


def _module(case: Case, name: str, *arguments: Any) -> Module:
    if case.interface == "patch":
        return getattr(torchvision.ops, name)(*arguments)
    if case.interface == "accelerate":
        return fastheads.accelerate(getattr(torchvision.ops, name)(*arguments))
    return getattr(nn if case.interface == "nn" else compat, name)(*arguments)


def _offsets(spread: float, *size: int) -> Tensor:
    """In steps that torchvision's float32 positions hold exactly."""
    return (64 * spread * torch.randn(size)).round() / 64


def _deform(case: Case, make: _Operands) -> Contest:
    s = case.shape
    batch, channels, groups = s["batch"], s["channels"], s["groups"]
    input = make.maps(torch.randn(batch, channels, *s["size"]))
    weight, bias = make.weights(s["outs"], channels // groups, *s["kernel"])
    geometry = tuple(s["stride"]), tuple(s["padding"]), tuple(s["dilation"])
    layer = channels, s["outs"], tuple(s["kernel"]), *geometry, groups
    samples = s["offset_groups"] * s["kernel"][0] * s["kernel"][1]
    theirs = make.peer(torchvision.ops.deform_conv2d)

    def peer(offset: Tensor, mask: Tensor | None) -> Tensor:
        return theirs(input, offset, weight, bias, *geometry, mask)

    def task() -> tuple[Tensor, Tensor | None]:
        offset = make.maps(_offsets(s["spread"], batch, 2 * samples, *s["out_size"]))
        return offset, make.maps(torch.rand(batch, samples, *s["out_size"])) if s["mask"] else None

    if case.op == "deform_conv2d":
        offset, mask = task()
        if case.interface in ("ops", "compat"):
            function = (ops if case.interface == "ops" else compat).deform_conv2d
            ours = functools.partial(function, input, offset, weight, bias, *geometry, mask)
        else:
            module = _holding(_module(case, "DeformConv2d", *layer), weight=weight, bias=bias)
            ours = functools.partial(module, input, offset, mask)
        return Contest(ours, [lambda: peer(offset, mask)], make.leaves)

    if case.interface == "ops":
        cls, reg = task(), task()
        ours = functools.partial(ops.taconv2d, input, *cls, *reg, weight, bias, *geometry)
        return Contest(ours, [lambda: (peer(*cls), peer(*reg))], make.leaves)
    module = _holding(nn.TaConv(*layer, s["offset_groups"]), weight=weight, bias=bias)
    predictor = _holding(
        module.conv_offset,
        weight=make.maps(module.conv_offset.weight.detach()),
        bias=make.leaf(_offsets(s["spread"], 6 * samples)),
    )

    def both_tasks() -> tuple[Tensor, Tensor]:
        parts = predictor(input).split([2 * samples, samples] * 2, dim=1)
        return peer(parts[0], parts[1].sigmoid()), peer(parts[2], parts[3].sigmoid())

    return Contest(functools.partial(module, input), [both_tasks], make.leaves)


def _boxes(count: int, batch: int, image_size: list[int], largest: float) -> Tensor:
    """`[R, 5]`, in the order of their images, inside the image."""
    extent = torch.tensor(image_size[::-1], dtype=torch.float32)
    sides = extent * largest * 2 ** (-4 * torch.rand(count, 1) - torch.rand(count, 2))
    corners = torch.rand(count, 2) * (extent - sides)
    return torch.cat([torch.randint(batch, (count, 1)).sort(0).values, corners, corners + sides], 1)


def _roi(case: Case, make: _Operands) -> Contest:
    s = case.shape
    batch, channels, (height, width) = s["batch"], s["channels"], s["size"]
    strides, image_size = [4 << level for level in range(s["levels"])], [4 * height, 4 * width]
    features = [
        make.maps(torch.randn(batch, channels, *(-(-side // stride) for side in image_size)))
        for stride in strides
    ]
    rois = _boxes(s["rois"], batch, image_size, s["largest"]).to(make.device)
    size, ratio, aligned = tuple(s["output_size"]), s["sampling_ratio"], s["aligned"]
    per_image = [rois[rois[:, 0] == image, 1:] for image in range(batch)]
    arguments: tuple[Any, ...]
    ours: Callable[..., Any]

    if case.op == "roi_align":
        settings = size, 1 / strides[0], ratio, aligned
        arguments = features[0], rois if case.number % 2 else per_image
        if case.interface in ("ops", "compat"):
            function = (ops if case.interface == "ops" else compat).roi_align
            ours = functools.partial(function, *arguments, *settings)
        else:
            ours = functools.partial(_module(case, "RoIAlign", *settings), *arguments)
        theirs = make.peer(torchvision.ops.roi_align)
        return Contest(ours, [lambda: theirs(*arguments, *settings)], make.leaves)

    if case.interface in ("compat", "accelerate", "patch"):
        names = [str(stride) for stride in strides]
        arguments = dict(zip(names, features, strict=True)), per_image, [tuple(image_size)] * batch
        ours = functools.partial(
            _module(case, "MultiScaleRoIAlign", names, size, ratio), *arguments
        )
        theirs = make.peer(torchvision.ops.MultiScaleRoIAlign(names, size, ratio))
        return Contest(ours, [functools.partial(theirs, *arguments)], make.leaves)

    def pool(maps: list[Tensor]) -> Tensor:
        return torchvision_pooler(maps, rois, strides, None, size, ratio, aligned)

    pooling: dict[str, Any] = {"output_size": size, "sampling_ratio": ratio, "aligned": aligned}
    if case.op == "pyramid_roi_align":
        function = functools.partial(ops.pyramid_roi_align, strides=strides, **pooling)
        ours = function if case.interface == "ops" else nn.PyramidRoIAlign(strides, **pooling)
        peer = functools.partial(make.peer(pool), features)
        return Contest(functools.partial(ours, features, rois), [peer], make.leaves)

    gate = make.leaf(torch.rand(batch, channels))
    weight, bias = make.weights(s["outs"], channels, s["kernel"])
    stride, padding = s["stride"], s["kernel"] // 2
    pooling |= {"strides": strides, "stride": stride, "padding": padding}

    def reduce(maps: list[Tensor], gate: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        gated = pool(maps).flatten(2) * gate[rois[:, 0].long(), :, None]
        return F.conv1d(gated, weight, bias, stride, padding)

    if case.interface == "ops":
        ours = functools.partial(ops.roi_align_sr, weight=weight, bias=bias, **pooling)
    else:
        module = nn.RoIAlignSR(channels, s["outs"], kernel_size=s["kernel"], **pooling)
        ours = _holding(module, weight=weight, bias=bias)
    peer = functools.partial(make.peer(reduce), features, gate, weight, bias)
    return Contest(functools.partial(ours, features, rois, gate=gate), [peer], make.leaves)


def _gated_pointwise(case: Case, make: _Operands) -> Contest:
    s = case.shape
    x = make.leaf(torch.randn(s["rows"], s["width"]))
    sizes = {"w1": s["units"], "b1": s["units"], "eca": s["eca"], "w2": s["units"], "b2": 1}
    parameters = {name: make.leaf(torch.randn(size)) for name, size in sizes.items()}
    cuts = sorted(torch.randint(s["rows"] + 1, (s.get("batch", 1) - 1,)).tolist())
    counts = [end - begin for begin, end in itertools.pairwise([0, *cuts, s["rows"]])]
    pools = {"counts": counts} if case.op == "ccr" else {}

    def peer(form: Callable[..., Tensor], x: Tensor, *parameters: Tensor) -> Tensor:
        if len(counts) == 1:
            return form(int(case.op == "afe"), x, *parameters)
        return torch.cat([form(0, rows, *parameters) for rows in x.split(counts) if len(rows)])

    if case.interface == "ops":
        ours = functools.partial(getattr(ops, case.op), **parameters)
    else:
        ours = _holding(getattr(nn, case.op.upper())(s["units"], s["eca"]), **parameters)
    peers: list[Call] = [
        functools.partial(make.peer(peer), form, x, *parameters.values())
        for form in (papers_form, looped_form)
    ]
    return Contest(functools.partial(ours, x, **pools), peers, make.leaves)


def _nms(case: Case, make: _Operands) -> Contest:
    s = case.shape
    boxes, scores = (
        values.to(make.device) for values in proposals(s["lists"], s["length"], [s["extent"]] * 2)
    )
    # Whole numbers stay exact when torchvision moves each label's boxes apart.
    boxes, labels = (
        boxes.round(),
        torch.randint(max(1, s["labels"]), scores.shape, device=make.device),
    )
    lists = list(zip(boxes, scores, *[labels] * (s["labels"] > 0), strict=True))

    def each_list(library: Any) -> Call:
        function = library.batched_nms if s["labels"] else library.nms
        return lambda: tuple(function(*one, s["threshold"]) for one in lists)

    ours = each_list(compat if case.interface == "compat" else torchvision.ops)
    if case.interface == "ops":
        ours = functools.partial(
            ops.nms, boxes, scores, s["threshold"], labels=labels if s["labels"] else None
        )
    return Contest(ours, [each_list(torchvision.ops)], [])


_BUILDERS = {
    "deform": _deform,
    "roi": _roi,
    "gated_pointwise": _gated_pointwise,
    "suppression": _nms,
}


def build(case: Case, device: torch.device) -> Contest:
    contest = _BUILDERS[OPERATORS[case.op].family.name](case, _Operands(case, device))
    if case.interface == "patch":
        contest = contest._replace(around_ours=fastheads.patch_torchvision)
    if not case.compiled:
        return contest
    # A lone torchvision op is compiled too, so that both sides pay for entering a compiled graph.
    alike = case.op in ("deform_conv2d", "roi_align") or case.interface == "patch"
    return contest._replace(
        ours=_compiled(contest.ours),
        peers=[*map(_compiled, contest.peers)] if alike else contest.peers,
    )


def _compiled(call: Call) -> Call:
    return torch.compile(lambda: call(), dynamic=False)
