"""NMS at an IoU of 0.7 on lists of proposals, of which every fourth lies near another."""

import functools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from fastheads import ops, reference
from fastheads.bench import runtimes
from fastheads.bench.features import IMAGE_SIZE, Features
from fastheads.bench.roi import random_rois
from fastheads.bench.workload import Contender, Runner, Settings, Workload, installed

OPS = ["nms"]
THRESHOLD = 0.7


def proposals(
    lists: int, length: int, image_size: Sequence[int] = IMAGE_SIZE
) -> tuple[Tensor, Tensor]:
    """Boxes, and scores with no ties, on which libraries differ."""
    boxes = random_rois(lists * length, 1, image_size)[:, 1:].view(lists, length, 4)
    near = boxes[:, torch.randint(max(1, length // 50), (length,))]
    near = near + 0.1 * (near[..., 2:] - near[..., :2]).repeat(1, 1, 2) * torch.rand(
        lists, length, 4
    )
    boxes[:, ::4] = near[:, ::4]
    return boxes, (torch.rand(lists, length).argsort() + 1) / (length + 1)


def workloads(op: str, settings: Settings, source: Features) -> Iterator[Workload]:
    for lists, length in (
        [(2, 70)] if settings.tiny else settings.shapes([(10, 2000)], [(1, 10_000)], [(10, 2000)])
    ):
        yield _workload(lists, length, settings)


def _workload(lists: int, length: int, settings: Settings) -> Workload:
    host = proposals(lists, length)
    boxes, scores = (values.to(settings.device) for values in host)

    def fused(backward: bool) -> Runner:
        return lambda: [ops.nms(boxes, scores, THRESHOLD)]

    def torchvision_lists(backward: bool) -> Runner:
        from torchvision.ops import nms

        return lambda: [nms(*one, THRESHOLD) for one in zip(boxes, scores, strict=True)]

    contenders = [Contender("fastheads", "ours", {"": fused})]
    if installed("torchvision"):
        contenders.append(
            Contender("torchvision", "peer", {"": torchvision_lists}, capturable=False)
        )
    contenders += runtimes.contenders(
        functools.partial(_graph, *host), settings, has_maps=False, openvino=False
    )
    expected = reference.nms(*host, THRESHOLD).to(settings.device)
    return Workload(
        "nms",
        f"{lists}x{length}",
        lambda _: lambda: [expected],
        contenders,
        1e-9,
        [False],
        survivors,
    )


def survivors(results: Sequence[Tensor]) -> list[Tensor]:
    """The indices of all lists in a row, from any library's form of them."""
    indices = torch.cat([result.flatten() for result in results])
    return [indices[indices >= 0].float()]


def _graph(boxes: Tensor, scores: Tensor, graph: runtimes.Graph) -> list[str]:
    limits = graph.constant([scores.shape[1]]), graph.constant(torch.tensor([THRESHOLD]))
    selected = graph.node(
        "NonMaxSuppression", graph.input(boxes), graph.input(scores[:, None]), *limits
    )
    return [graph.node("Cast", graph.node("Gather", selected, graph.constant([2]), axis=1), to=1)]
