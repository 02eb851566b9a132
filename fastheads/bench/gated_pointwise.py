"""AFE and CCR, with r = 16 and an ECA kernel of 3."""

import functools
import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from fastheads import ops, reference
from fastheads.bench import runtimes
from fastheads.bench.features import Features
from fastheads.bench.workload import Settings, Tensors, TorchContenders, Workload

OPS = ["afe", "ccr"]


def papers_form(
    dim: int, x: Tensor, w1: Tensor, b1: Tensor, eca: Tensor, w2: Tensor, b2: Tensor
) -> Tensor:
    """As the paper writes it: each pool becomes an image, for two 1x1 convolutions around ECA."""
    pools = x if dim == 1 else x.T
    side = math.isqrt(pools.shape[1])
    size = (side, side) if side * side == pools.shape[1] else (1, pools.shape[1])
    hidden = F.relu(F.conv2d(pools.reshape(-1, 1, *size), w1.view(-1, 1, 1, 1), b1))
    gate = F.conv1d(hidden.mean((2, 3))[:, None], eca.view(1, 1, -1), padding="same").sigmoid()
    y = F.conv2d(hidden * gate[:, 0, :, None, None], w2.view(1, -1, 1, 1), b2).flatten(1)
    return x + (y if dim == 1 else y.T)


def looped_form(
    dim: int, x: Tensor, w1: Tensor, b1: Tensor, eca: Tensor, w2: Tensor, b2: Tensor
) -> Tensor:
    """The fastest plain form found, eager or compiled: no transpose, and a Python loop over r."""
    hidden = [torch.relu(x * w + b) for w, b in zip(w1.unbind(), b1.unbind(), strict=True)]
    means = torch.stack([h.mean(dim) for h in hidden], 1)
    gains = F.conv1d(means[:, None], eca.view(1, 1, -1), padding=len(eca) // 2)[:, 0].sigmoid() * w2
    y = x + b2
    for h, gain in zip(hidden, gains.T.contiguous().unbind(), strict=True):
        y = y + h * gain.unsqueeze(dim)
    return y


def workloads(op: str, settings: Settings, source: Features) -> Iterator[Workload]:
    dim, units = int(op == "afe"), 2 if settings.tiny else 16
    shapes = settings.shapes([(1024, 1024)], [(4096, 1024)], [(1024, 1024)])
    for rows, width in [(16, 64)] if settings.tiny else shapes:
        tensors = {
            "x": source.rows(rows, width),
            "w1": torch.randn(units),
            "b1": torch.randn(units),
        }
        tensors |= {"eca": torch.randn(3), "w2": torch.randn(units) / 4, "b2": torch.randn(1)}
        make = TorchContenders(tensors, "x", settings)
        contenders = [
            *make.ours(getattr(ops, op)),
            make.contender("eager PyTorch", "peer", functools.partial(papers_form, dim)),
            make.contender("eager PyTorch, looped", "peer", functools.partial(looped_form, dim)),
            make.compiled(functools.partial(looped_form, dim)),
            *runtimes.contenders(functools.partial(_graph, dim, tensors), settings, has_maps=False),
            make.contender("a copy", "floor", lambda x, **parameters: x * 1),
        ]
        yield Workload(op, f"{rows}x{width}", make.expected(getattr(reference, op)), contenders)


def _graph(dim: int, tensors: Tensors, graph: runtimes.Graph) -> list[str]:
    """The looped form."""
    x, w1, b1, eca, w2, b2 = tensors.values()
    node, constant, input = graph.node, graph.constant, graph.input(x)
    hidden = [
        node("Relu", node("Add", node("Mul", input, constant(w)), constant(b)))
        for w, b in zip(w1, b1, strict=True)
    ]
    means = [node("ReduceMean", h, constant([dim])) for h in hidden]
    y = node("Add", input, constant(b2))
    for j, h in enumerate(hidden):
        near = [(means[j + tap - 1], eca[tap]) for tap in range(3) if 0 <= j + tap - 1 < len(means)]
        logit = node("Sum", *(node("Mul", mean, constant(weight)) for mean, weight in near))
        y = node("Add", y, node("Mul", h, node("Mul", node("Sigmoid", logit), constant(w2[j]))))
    return [y]
