"""The oracle is torchvision's NMS on a CPU, one list and one label at a time."""

import math
import random

import pytest
import torch
import torchvision

import cases
import fastheads
import targets
from comparison import DTYPES
from fastheads import ops
from fastheads.backends import cuda
from fastheads.bench.measure import torch_workspace


def oracle(boxes, scores, threshold, labels=None, max_kept=None):
    width = scores.shape[1] if max_kept is None else max_kept
    dtype = torch.promote_types(boxes.dtype, torch.float32)
    rows = []
    for row, values in enumerate(scores.double()):
        own = torch.zeros(len(values)) if labels is None else labels[row]
        ranked = sorted(
            (i for i, value in enumerate(values.tolist()) if value > -math.inf),
            key=lambda i: -values[i].item(),
        )
        kept = set()
        for label in set(own.tolist()):
            members = torch.tensor([i for i in ranked if own[i] == label], dtype=torch.int64)
            falling = -torch.arange(len(members), dtype=dtype)
            kept |= set(
                members[
                    torchvision.ops.nms(boxes[row, members].to(dtype), falling, threshold)
                ].tolist()
            )
        rows.append(([i for i in ranked if i in kept] + [-1] * width)[:width])
    return torch.tensor(rows, dtype=torch.int64).view(len(scores), width)


def draw(batch, length, extent=200):
    corners = extent * torch.rand(batch, length, 2)
    return torch.cat([corners, corners + 5 + 40 * torch.rand(batch, length, 2)], 2), torch.randn(
        batch, length
    )


def check(target, boxes, scores, threshold, labels=None, max_kept=None, restride=lambda t: t):
    given = [t if t is None else restride(t.to(target.device)) for t in (boxes, scores, labels)]
    actual = ops.nms(*given[:2], threshold, labels=given[2], max_kept=max_kept)
    assert torch.equal(actual.cpu(), oracle(boxes, scores, threshold, labels, max_kept))
    return actual


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("max_kept", [None, 20])
def test_matches_torchvision(target, dtype, max_kept):
    boxes, scores = draw(2, 600)
    kept = check(target, boxes.to(dtype), scores.to(dtype), 0.4, max_kept=max_kept)
    assert max_kept or 100 < (kept[0] >= 0).sum() < 500


@pytest.mark.parametrize("seed", range(30))
def test_hostile_lists(target, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    batch, length = rng.choice([0, 1, 1, 3]), rng.choice([0, 1, 63, 64, 65, 130, 200])
    boxes, scores = draw(batch, length, rng.choice([0, 30, 200]))
    boxes, scores = (boxes / 8).round(), (2 * scores).round()  # ties, and IoUs at the threshold
    odd = torch.tensor([math.nan, math.inf, -math.inf, 0.0, -0.0, 3e38, -1])
    for values, share in ((boxes, 0.03), (scores, rng.choice([0.1, 0.9]))):
        values.copy_(
            torch.where(
                torch.rand(values.shape) < share, odd[torch.randint(7, values.shape)], values
            )
        )
    labels = rng.choice([None, 1, 1, -(2**61)])
    labels = labels and labels * torch.randint(-1, 3, scores.shape)
    boxes, scores = boxes.to(rng.choice(DTYPES)), scores.to(rng.choice(DTYPES))
    threshold, max_kept = (
        rng.choice([0.5, 0.2, 1 / 3, 0, 1, -1]),
        rng.choice([None, 0, 7, 600, 600]),
    )
    check(target, boxes, scores, threshold, labels, max_kept, lambda t: cases.restride(t, rng))


def test_an_iou_within_rounding_of_the_threshold(target):
    corners = 100 * torch.rand(300, 1, 2)
    sides = 10 + 50 * torch.rand(300, 1, 2)
    shifted = torch.cat([corners, corners + sides * torch.tensor([0.25, 0])], 1)  # an IoU of 0.6
    boxes, scores = (
        torch.cat([shifted, shifted + sides], 2),
        torch.tensor([[2.0, 1]]).expand(300, 2),
    )
    assert 50 < (check(target, boxes, scores, 0.6)[:, 1] < 0).sum() < 250


@pytest.mark.parametrize("labels", [0, 2])
def test_threads_share_one_long_list(cpu_target, threads, labels):
    threads(3)
    boxes, scores = draw(1, 6000, 1200)
    check(
        cpu_target,
        boxes,
        scores,
        0.3,
        torch.randint(labels, (1, 6000), dtype=torch.int32) if labels else None,
    )


@pytest.mark.parametrize(("limit", "max_kept"), [(1, None), (80_000, None), (80_000, 513)])
def test_a_table_that_is_made_in_slices(cuda_target, limit, max_kept, monkeypatch):
    monkeypatch.setattr(cuda, "SCRATCH_BYTES", limit)
    check(cuda_target, *draw(2, 900, 700), 0.3, max_kept=max_kept)


@pytest.mark.skipif(targets.HAS_GPU, reason="reads the emulator's controls")
@pytest.mark.parametrize("max_kept", [100, 600])
def test_any_order_of_threads(cuda_target, max_kept, monkeypatch):
    monkeypatch.setattr(targets.emulator_controls(), "seed", 3)
    check(cuda_target, *draw(2, 300), 0.3, max_kept=max_kept)


def test_memory_stays_bounded_at_100_000_boxes(cuda_target, monkeypatch):
    if cuda_target.emulated:
        monkeypatch.setattr(targets.emulator_controls(), "skips_kernels", 1)
    boxes, scores = (values.to(cuda_target.device) for values in draw(1, 100_000))
    assert (
        torch_workspace(lambda: [ops.nms(boxes, scores, 0.5)], boxes.device)
        < cuda.SCRATCH_BYTES + 4e6
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"boxes": torch.zeros(5, 4)}, r"boxes must have shape \[B, N, 4\]"),
        ({"scores": torch.zeros(1, 4)}, r"scores must have shape \[1, 5\]"),
        ({"labels": torch.zeros(1, 5)}, "labels must have dtype"),
        ({"iou_threshold": math.nan}, "iou_threshold must be a number"),
        ({"max_kept": -1}, "max_kept must be from 0"),
    ],
)
def test_a_bad_argument_is_named(change, message):
    boxes, scores = draw(1, 5)
    with pytest.raises(RuntimeError, match=message):
        ops.nms(**{"boxes": boxes, "scores": scores, "iou_threshold": 0.5} | change)


def test_opcheck():
    boxes, scores = draw(2, 30)
    torch.library.opcheck(
        torch.ops.fastheads.nms, (boxes.requires_grad_(), scores, 0.5, None, 9, "auto")
    )


class Suppress(torch.nn.Module):
    def forward(self, boxes, scores, labels):
        return ops.nms(boxes, scores, 0.3), ops.nms(boxes, scores, 0.1, labels=labels, max_kept=40)


@pytest.mark.parametrize("dynamo", [True, False])
def test_onnx_takes_other_sizes(dynamo, tmp_path):
    onnx, onnxruntime = map(pytest.importorskip, ("onnx", "onnxruntime"))

    def inputs(batch, length):
        boxes, scores = draw(batch, length, 60)
        scores[:, ::3], scores[:, 1::7] = -math.inf, math.nan
        return boxes, scores.round(), torch.randint(-1, 3, scores.shape)

    names, free = ["boxes", "scores", "labels"], torch.export.Dim.DYNAMIC
    dynamic = (
        {"dynamic_shapes": [{0: free, 1: free}] * 3}
        if dynamo
        else {"dynamic_axes": {name: [0, 1] for name in names}}
    )
    path = tmp_path / "nms.onnx"
    fastheads.onnx.export(
        Suppress().eval(), inputs(2, 50), path, input_names=names, dynamo=dynamo, **dynamic
    )
    onnx.checker.check_model(path, full_check=True)
    for arguments in (inputs(3, 200), inputs(1, 9), inputs(1, 1)):
        feed = {name: value.numpy() for name, value in zip(names, arguments, strict=True)}
        plain, labelled = map(torch.from_numpy, onnxruntime.InferenceSession(path).run(None, feed))
        assert torch.equal(plain, oracle(*arguments[:2], 0.3))
        assert torch.equal(labelled, oracle(*arguments[:2], 0.1, arguments[2], 40))
