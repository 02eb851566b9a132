"""`patch_torchvision`. The oracle is torchvision itself, with the patch off."""

import gc
import math
import threading
import warnings

import pytest
import torch
import torchvision
from torch import nn
from torchvision.models import detection
from torchvision.ops import deform_conv2d  # by name, before any patch

import cases
import fastheads
from comparison import assert_same, convert, evaluate
from fastheads import backends
from fastheads.backends import cpu, native

close = torch.testing.assert_close


class ByName(nn.Module):
    """As in BiRefNet: a function imported by name, with the weight of an ordinary convolution."""

    def __init__(self, offset_groups: int = 1):
        super().__init__()
        self.conv, self.predictor = nn.Conv2d(16, 8, 3), nn.Conv2d(16, 27 * offset_groups, 3, 1, 1)

    def forward(self, x):
        first, second, logits = self.predictor(x).chunk(3, 1)
        offset, mask = 5 * torch.cat([first, second], 1), 2 * logits.sigmoid()
        return deform_conv2d(x, offset, self.conv.weight, self.conv.bias, (1, 1), (1, 1), mask=mask)


class OwnForward(torchvision.ops.DeformConv2d):
    def __init__(self):
        super().__init__(16, 32, 3, stride=2, padding=1, groups=2, bias=False)
        self.predictor = nn.Conv2d(16, 18, 3, 2, 1)

    def forward(self, x):
        offset = 3 * self.predictor(x).tanh()
        return torchvision.ops.deform_conv2d(x, offset, self.weight, None, (2, 2), (1, 1))


STYLES = {"by name": ByName, "own forward": OwnForward, "16 offset groups": lambda: ByName(16)}
RUNNERS = {
    "eager": lambda model: model,
    "script": torch.jit.script,
    "compiled": lambda model: torch.compile(model, fullgraph=True, backend="aot_eager"),
}


def output_and_gradients(forward, model, x):
    output = forward(x)
    return output, torch.autograd.grad(output.sin().sum(), [x, *model.parameters()])


@pytest.fixture
def kernel_runs(monkeypatch):
    """What reached the CPU back end, as a witness beside the handle's own counts."""
    runs = []
    for name in ("forward", "backward"):

        def record(call, *rest, name=name, run=getattr(cpu, name)):  # noqa: B008
            runs.append(f"{call.family.name} {name}")
            run(call, *rest)

        monkeypatch.setattr(cpu, name, record)
    return runs


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize("style", STYLES)
def test_models_of_each_style_run_fused(style, runner, kernel_runs):
    torch.compiler.reset()
    model, x = STYLES[style]().double(), torch.randn(2, 16, 7, 9).double().requires_grad_()
    forward = RUNNERS[runner](model)
    expected = output_and_gradients(forward, model, x)  # so it is compiled before the patch
    assert not kernel_runs
    with fastheads.patch_torchvision() as patch:
        close(output_and_gradients(forward, model, x), expected)
    assert kernel_runs == ["deform forward", "deform backward"]
    assert patch.served == {"deform_conv2d": 1, "deform_conv2d_backward": 1}


def test_inductor_gets_the_layouts_that_it_was_promised():
    def function(input, offset, weight, boxes):
        return torchvision.ops.roi_align(deform_conv2d(input, offset, weight, padding=1), boxes, 2)

    arguments = {key: cases.deform_conv2d()[key] for key in ("input", "offset", "weight")}
    arguments["input"] = arguments["input"].contiguous(memory_format=torch.channels_last)
    arguments["boxes"] = cases.random_rois(4, 2, 6, 7)
    expected = evaluate(function, arguments)
    with fastheads.patch_torchvision() as patch:
        assert_same(evaluate(torch.compile(function, fullgraph=True), arguments), expected, 1e-5)
    assert patch.served.total() == 4


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_mask_rcnn_with_its_mask_targets(compiled):
    """In float64, so that rounding cannot flip a ReLU or reorder two proposals."""
    torch.compiler.reset()
    backbone = nn.Conv2d(3, 4, 8, 8)
    backbone.out_channels = 4
    model = detection.MaskRCNN(
        backbone,
        min_size=64,
        max_size=64,
        rpn_anchor_generator=detection.rpn.AnchorGenerator(((16, 32),), ((1.0,),)),
        box_head=detection.faster_rcnn.TwoMLPHead(4 * 49, 8),
        box_predictor=detection.faster_rcnn.FastRCNNPredictor(8, 3),
        mask_head=nn.Identity(),
        mask_predictor=nn.Conv2d(4, 3, 1),
    ).double()
    target = {
        "boxes": torch.tensor([[5, 10, 45, 55.0], [30, 15, 60, 35]]).double(),
        "labels": torch.tensor([1, 2]),
        "masks": torch.rand(2, 64, 64) > 0.5,
    }
    images = [torch.rand(3, 64, 64).double()]

    def step(forward):
        torch.manual_seed(0)
        losses = forward(images, [target])
        return losses, torch.autograd.grad(sum(losses.values()), list(model.parameters()))

    expected = step(model)
    with fastheads.patch_torchvision() as patch:
        close(step(torch.compile(model, backend="eager") if compiled else model), expected)
    # The box head, the mask head and the mask targets each pool once.
    assert patch.served == {"nms": 1, "roi_align": 3, "roi_align_backward": 2}
    assert not patch.declined


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("deform_conv2d", {"groups": 2, "offset_groups": 3, "kernel": (3, 2), "stride": (2, 1)}),
        ("deform_conv2d", {"outs": 8, "padding": (2, 0), "dilation": (2, 1), "mask": False}),
        ("deform_conv2d", {"spread": 0, "bias": False}),
        ("deform_conv2d", {"batch": 0}),
        ("roi_align", {"sampling_ratio": 2, "aligned": True}),
        ("roi_align", {"count": 0}),
    ],
)
def test_values_gradients_and_layouts(name, options, layout, target):
    arguments = convert(cases.of(name, **options), torch.float64, target.device, boxes_too=True)
    arguments["input"] = arguments["input"].contiguous(memory_format=layout)
    expected = evaluate(getattr(torchvision.ops, name), arguments)
    with fastheads.patch_torchvision() as patch:
        actual = evaluate(getattr(torchvision.ops, name), arguments)
    close(actual, expected)
    assert actual["output 0"].is_contiguous() and actual["input"].is_contiguous()
    assert patch.served == {name: 1, f"{name}_backward": 1}


def test_autocast_is_still_torchvisions():
    arguments = convert(cases.roi_align(), torch.bfloat16)
    with torch.autocast("cpu"):
        expected = torchvision.ops.roi_align(**arguments)
        with fastheads.patch_torchvision() as patch:
            close(torchvision.ops.roi_align(**arguments), expected)
    assert patch.served == {"roi_align": 1}


def test_it_lasts_until_the_last_handle_is_removed(kernel_runs):
    def is_patched():
        kernel_runs.clear()
        thread = threading.Thread(target=torchvision.ops.roi_align, kwargs=cases.roi_align())
        thread.start()
        thread.join()
        return bool(kernel_runs)

    with warnings.catch_warnings(action="error"):
        remove = fastheads.patch_torchvision().remove
    try:
        with fastheads.patch_torchvision() as inner:
            assert is_patched()
        inner.remove()
        assert is_patched() and inner.served == {"roi_align": 1}
    finally:
        remove()
    assert not is_patched()


def test_a_handle_need_not_be_kept(kernel_runs):
    fastheads.patch_torchvision()
    gc.collect()
    torchvision.ops.roi_align(**cases.roi_align())
    (handle,) = fastheads.compat.patch._handles
    handle.remove()
    assert kernel_runs == ["roi forward"]


@pytest.mark.parametrize("change", [{"sampling_ratio": 1025}, {"spatial_scale": 0.0}], ids=str)
def test_a_call_beyond_our_limits_stays_with_torchvision(change):
    arguments = cases.roi_align(channels=1, count=1, output_size=1) | change
    expected = evaluate(torchvision.ops.roi_align, arguments)
    with fastheads.patch_torchvision() as patch:
        assert_same(evaluate(torchvision.ops.roi_align, arguments), expected, 0)
    assert patch.declined == {"roi_align": 1, "roi_align_backward": 1} and not patch.served


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("deform_conv2d", cases.deform_conv2d() | {"mask": torch.zeros(2, 8, 6, 7)}),
        ("deform_conv2d", cases.deform_conv2d() | {"offset": torch.zeros(2, 18, 6, 6)}),
        ("nms", {"boxes": torch.zeros(3, 5), "scores": torch.zeros(3), "iou_threshold": 0.5}),
    ],
)
def test_a_bad_call_gets_torchvisions_own_error(name, arguments):
    with pytest.raises(RuntimeError) as original:
        getattr(torchvision.ops, name)(**arguments)
    with fastheads.patch_torchvision(), pytest.raises(RuntimeError) as patched:
        getattr(torchvision.ops, name)(**arguments)
    assert str(patched.value).splitlines()[0] == str(original.value).splitlines()[0]


def test_an_image_index_out_of_range_is_not_handed_on():
    """torchvision's kernel would read outside the map."""
    with fastheads.patch_torchvision(), pytest.raises(RuntimeError, match="image"):
        torchvision.ops.roi_align(torch.ones(1, 1, 4, 4), torch.tensor([[1, 0, 0, 2, 2.0]]), 2)


def test_a_forced_back_end_that_cannot_run_says_so():
    with (
        fastheads.patch_torchvision(),
        fastheads.backend("cuda"),
        pytest.raises(RuntimeError, match="cuda back end"),
    ):
        torchvision.ops.roi_align(**cases.roi_align())


@pytest.mark.parametrize("name", ["deform_conv2d", "roi_align"])
def test_a_device_without_kernels_is_left_alone(name, monkeypatch):
    arguments = cases.of(name)
    expected = evaluate(getattr(torchvision.ops, name), arguments)
    monkeypatch.setattr(cpu, "load", lambda: native.Loaded(None, "libgomp is missing"))
    monkeypatch.setattr(backends, "_reported", set())
    with fastheads.patch_torchvision() as patch, pytest.warns(match="libgomp is missing"):
        assert_same(evaluate(getattr(torchvision.ops, name), arguments), expected, 0)
    assert not patch.served


def test_nms(target):
    boxes = cases.random_rois(200, 1, 100, 100)[:, 1:].to(target.device)
    scores = torch.rand(200, device=target.device)
    scores[3], scores[5], scores[7] = math.nan, math.inf, -math.inf
    expected = torchvision.ops.nms(boxes.cpu(), scores.cpu(), 0.5)
    with fastheads.patch_torchvision() as patch, torch.inference_mode():
        assert torchvision.ops.nms(boxes, scores, 0.5).tolist() == expected.tolist()
        assert torchvision.ops.nms(boxes[:0], scores[:0], 0.5).shape == (0,)
    assert patch.served == {"nms": 2}
