"""The detectors' core of fixed shapes: it reads nothing back, and its padding changes nothing."""

import copy
import itertools

import pytest
import torch
from tiny_detectors import (
    EVERY_KIND,
    random_target,
    sample_the_first,
    tiny_detector,
    training_results,
)
from torch._subclasses import FakeTensorMode
from torchvision.ops import batched_nms

from fastheads.bench.measure import torch_workspace
from fastheads.models import batch, dense_heads, matching, padding
from fastheads.models.conv_branch import normalise

ABLATIONS = [{"ccr_pool": "batch"}, {"block": "conv3x3"}, {"block": "inverted"}]


@pytest.fixture
def rules_in_the_open(monkeypatch):
    """On fake tensors an op runs only its shape function. This runs the matching rules themselves."""
    for rule in ("max_iou", "fcos", "atss"):
        monkeypatch.setattr(matching, f"_{rule}_op", getattr(matching, f"{rule}_rule"))
    monkeypatch.setattr("fastheads.models.roi_heads.best_overlaps", matching.highest_ious)


@pytest.mark.parametrize("name", EVERY_KIND)
def test_it_runs_on_tensors_that_have_no_values(name, rules_in_the_open):
    model = tiny_detector(name).to("meta")
    pixels, sizes = torch.empty(2, 3, 96, 128, device="meta"), torch.empty(2, 2, device="meta")
    boxes, labels = torch.empty(2, 5, 4, device="meta"), torch.empty(2, 5, device="meta").long()
    sum(model.core(pixels, sizes.long(), boxes, labels).values()).backward()
    assert all(p.grad is not None for p in model.parameters() if p.requires_grad)
    assert model.eval().core(pixels, sizes.long()).boxes.shape == (2, 100, 4)


@pytest.mark.parametrize("name", EVERY_KIND)
def test_it_keeps_to_a_fake_gpu(name, rules_in_the_open):
    model = tiny_detector(name).requires_grad_(False)
    state = model.state_dict()
    with FakeTensorMode():
        on_gpu = {
            key: torch.empty(v.shape, dtype=v.dtype, device="cuda") for key, v in state.items()
        }
        model.load_state_dict(on_gpu, assign=True)
        pixels = torch.empty(2, 3, 96, 128, device="cuda")
        sizes, labels = (torch.empty(2, n, dtype=torch.int64, device="cuda") for n in (2, 5))
        losses = model.core(pixels, sizes, torch.empty(2, 5, 4, device="cuda"), labels)
        found = model.eval().core(pixels, sizes)
    assert all(result.is_cuda for result in (*losses.values(), *found))


@pytest.mark.parametrize(
    ("name", "options"),
    [*((name, {}) for name in EVERY_KIND), *(("faster_rcnn_codh", each) for each in ABLATIONS)],
    ids=str,
)
def test_padding_changes_nothing(name, options, monkeypatch):
    """Eager code on a CPU leaves out the padding that a GPU or a graph keeps."""
    sample_the_first(monkeypatch)
    model = tiny_detector(name, **options).double()
    images = [torch.rand(3, *size, dtype=torch.float64) for size in ((96, 128), (96, 100))]
    targets = [random_target(3), random_target(0)]

    def results():
        twin = copy.deepcopy(model)
        return twin.eval()(images), training_results(twin, images, targets)

    expected, plain = results(), batch.Truth.of
    for module in (padding, matching, dense_heads):
        monkeypatch.setattr(module, "is_free_to_read", lambda tensor: False)
    monkeypatch.setattr(batch.Truth, "of", lambda *arguments: plain(*arguments).with_rows(9))
    torch.testing.assert_close(results(), expected, rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize("momentum", [0.1, None])
def test_a_batch_norm_sees_only_the_real_rows(momentum):
    ours = torch.nn.BatchNorm2d(4, momentum=momentum)
    torch.nn.init.normal_(ours.weight), torch.nn.init.normal_(ours.bias)
    theirs, maps, is_real = copy.deepcopy(ours), torch.randn(6, 4, 3, 3), torch.arange(6) < 4
    maps[4:] = torch.nan
    torch.testing.assert_close(normalise(ours, maps, is_real)[:4], theirs(maps[:4]))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    assert normalise(ours, maps, is_real & False).isfinite().all()
    torch.testing.assert_close(ours.running_var, theirs.running_var)


@pytest.mark.parametrize("threshold", [0.0, 0.05, 0.1])
def test_every_class_over_the_threshold_is_a_candidate(threshold):
    """Nine of 30 classes score just over 0.1, which is as many as can."""
    model = tiny_detector("faster_rcnn", 30, score_threshold=threshold, max_detections=9999).eval()
    (stage,) = model.roi_heads.stages
    with torch.no_grad():
        for parameter in (stage.cls.weight, stage.reg.weight, stage.reg.bias):
            parameter.zero_()
        stage.cls.bias.copy_(torch.where(torch.arange(31) % 3 == 1, 6.0, 0.0))
        stage.cls.bias[1] = 0
        (found,) = model([torch.rand(3, 96, 128)])
    counts = found["labels"].bincount(minlength=30)
    assert torch.equal(counts > 0, stage.cls.bias.softmax(0)[:30] > threshold)
    assert len(counts[counts > 0].unique()) == 1
    assert len(batched_nms(found["boxes"], found["scores"], found["labels"], 0.5)) == counts.sum()


@pytest.mark.parametrize("name", ["faster_rcnn", "fcos", "atss"])
def test_matching_many_boxes_takes_no_more_memory(name):
    model = tiny_detector(name)
    head = model.rpn if name == "faster_rcnn" else model.head
    anchors = head.grid([torch.empty(1, 1, 1024 // s, 1024 // s) for s in head.grid.strides])
    peaks = [
        torch_workspace(
            lambda boxes=boxes: [head.matcher(anchors, boxes, torch.tensor([[1024, 1024]]))],
            torch.device("cpu"),
        )
        for boxes in (10 * random_target(count)["boxes"][None] for count in (400, 800))
    ]
    assert peaks[1] < 1.1 * peaks[0] < 150e6


def test_sizes_round_as_plain_floats_do():
    """Sides of 2 to 1 put the result exactly between two integers."""
    sizes = [
        *((side, 2 * side) for side in range(1, 3000)),
        *itertools.product(range(1, 999, 7), repeat=2),
    ]
    expected = [
        [max(1, int(side * min(800 / min(size), 1333 / max(size)) + 0.5)) for side in size]
        for size in sizes
    ]
    assert batch.resized_size(torch.tensor(sizes), 800, 1333).tolist() == expected


def test_training_canvases_are_few_and_fit_the_usual_photographs():
    shared = {side: batch.shared_side(side, 800, 1333) for side in range(32, 1345, 32)}
    assert all(side <= canvas <= 4 / 3 * side + 32 for side, canvas in shared.items())
    assert {canvas for side, canvas in shared.items() if side > 608} == {800, 1088, 1344}
