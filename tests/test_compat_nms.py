"""NMS in the front ends, against torchvision's."""

import math

import numpy as np
import pytest
import torch
import torchvision

import cases
from fastheads.compat import detectron2, mmcv
from fastheads.compat import torchvision as compat

close = torch.testing.assert_close


def scene(count=120):
    """Some coordinates are negative, where moving each label's boxes apart would go wrong."""
    boxes = cases.random_rois(count, 1, 100, 100)[:, 1:] - 80
    return boxes, torch.randperm(count) / count - 0.2, torch.randint(4, (count,))


def label_by_label(boxes, scores, labels, threshold):
    groups = [torch.where(labels == label)[0] for label in labels.unique()]
    kept = torch.cat([at[torchvision.ops.nms(boxes[at], scores[at], threshold)] for at in groups])
    return kept[scores[kept].argsort(descending=True)]


@pytest.mark.parametrize("wrap", [lambda f: f, torch.jit.script], ids=["eager", "script"])
@pytest.mark.parametrize("library", [compat, detectron2], ids=["torchvision", "detectron2"])
def test_torchvision_and_detectron2(library, wrap):
    (boxes, scores, labels), nms, batched = scene(), wrap(library.nms), wrap(library.batched_nms)
    scores[3], scores[5], scores[7] = math.inf, math.nan, -math.inf
    boxes[7] += 1000  # so that it survives
    with torch.profiler.profile() as profile:
        kept = nms(boxes, scores, 0.4)
    assert "fastheads::nms" in {event.name for event in profile.events()}
    close(kept, torchvision.ops.nms(boxes, scores, 0.4))
    assert (kept[0], kept[-1]) == (5, 7)
    for given in (labels, labels.int(), labels / 8):
        close(batched(boxes, scores, given, 0.4), label_by_label(boxes, scores, labels, 0.4))
    close(batched(boxes[:0], scores[:0], labels[:0], 0.4), kept[:0])
    with pytest.raises(RuntimeError):
        nms(boxes, scores[1:], 0.4)


def test_torchvisions_compiles_traces_and_takes_quantised_boxes():
    boxes, scores, labels = scene()
    expected = label_by_label(boxes, scores, labels, 0.4)
    compiled = torch.compile(compat.batched_nms, fullgraph=True, backend="aot_eager")
    for function in (compiled, torch.fx.symbolic_trace(compat.batched_nms)):
        close(function(boxes, scores, labels, 0.4), expected)
    pair = [torch.quantize_per_tensor(t, 1, 0, torch.quint8) for t in (boxes + 150, scores * 200)]
    close(compat.nms(*pair, 0.4), torchvision.ops.nms(*pair, 0.4))


def test_detectron2_widens_half_boxes_and_asserts_their_shape():
    boxes, scores, labels = scene()
    expected = label_by_label(boxes.half().float(), scores, labels, 0.4)
    close(detectron2.batched_nms(boxes.half(), scores, labels, 0.4), expected)
    with pytest.raises(AssertionError, match="boxes must have shape"):
        detectron2.batched_nms(boxes[:, :3], scores, labels, 0.4)


@pytest.mark.parametrize(
    "options", [{}, {"offset": 1}, {"score_threshold": 0.3}, {"max_num": 5}, {"max_num": 10**9}]
)
def test_mmcv(options):
    boxes, scores, labels = scene()
    grown = boxes + options.get("offset", 0) * torch.tensor([0, 0, 1, 1])

    def expected(groups):
        kept = label_by_label(grown, scores, groups, 0.375)
        kept = kept[scores[kept] > options.get("score_threshold", -1)][: options.get("max_num")]
        return torch.column_stack([boxes[kept], scores[kept]]), kept

    config, as_one = {"type": "nms", "iou_threshold": 0.375, **options}, expected(labels * 0)
    close(mmcv.nms(boxes, scores, 0.375, **options), as_one)
    arrays = mmcv.nms(boxes.numpy(), scores.numpy(), iou_thr=0.375, **options)
    assert all(isinstance(array, np.ndarray) for array in arrays)
    close(tuple(map(torch.from_numpy, arrays)), as_one)
    close(mmcv.batched_nms(boxes, scores, labels, config), expected(labels))
    close(mmcv.batched_nms(boxes, scores, labels, config, True), as_one)
    close(mmcv.batched_nms(boxes, scores, labels, config | {"class_agnostic": True}), as_one)
    split = config | {"split_thr": 100}
    close(mmcv.batched_nms(boxes, scores, labels, split, True), expected(labels))
    assert config["type"] == "nms"


def test_mmcv_compares_in_float32_and_can_skip_nms():
    boxes, scores = torch.tensor([[0, 0, 3, 1.0], [0, 0, 10, 1]]), torch.tensor([0.5, 1])
    assert mmcv.nms(boxes, scores, 0.3)[1].tolist() == [1, 0]
    assert mmcv.nms(boxes, scores, 0.29)[1].tolist() == [1]
    rows, order = mmcv.batched_nms(boxes, scores, torch.zeros(2), None)
    assert order.tolist() == [1, 0] and rows[:, 4].tolist() == [1, 0.5]
    assert mmcv.nms(boxes[:0], scores[:0], 0.3, max_num=3)[0].shape == (0, 5)


def test_mmcv_refuses_bad_arguments():
    boxes, scores, labels = scene(5)
    for arguments in (
        (boxes.tolist(), scores, 0.5),
        (boxes[:, :3], scores, 0.5),
        (boxes, scores[1:], 0.5),
        (boxes, scores, 0.5, 2),
    ):
        with pytest.raises(AssertionError, match=r"boxes|offset"):
            mmcv.nms(*arguments)
    with pytest.raises(ValueError, match="'soft_nms': it has no kernel"):
        mmcv.batched_nms(boxes, scores, labels, {"type": "soft_nms", "iou_threshold": 0.5})
