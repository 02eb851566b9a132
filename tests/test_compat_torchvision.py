import copy
import inspect

import onnxruntime
import pytest
import torch
import torchvision
from torchvision.models import detection

import cases
import fastheads
from comparison import relative_error
from fastheads.compat import torchvision as compat
from fastheads.compat.torchvision_codh import use_codh_head

close = torch.testing.assert_close


def pooler_inputs(strides=(4, 8, 16, 32)):
    maps = {
        str(i): torch.randn(2, 6, 320 // stride, 448 // stride) for i, stride in enumerate(strides)
    }
    boxes = [cases.random_rois(count, 1, 640, 896)[:, 1:] for count in (20, 0)]
    return (
        dict(reversed([("pool", torch.randn(2, 6, 5, 7)), *reversed(maps.items())])),
        boxes,
        [(300, 400), (320, 410)],
    )


def module_cases():
    deform, rois = cases.deform_conv2d(groups=2), cases.roi_align()
    return {
        "DeformConv2d": (
            (6, 4, 3, 1, 1, 1, 2),
            (deform["input"], deform["offset"], deform["mask"]),
        ),
        "RoIAlign": ((3, 0.5, 2), (rois["input"], rois["boxes"])),
        "RoIAlign list": (((3, 2), 0.5, 0, True), (rois["input"], [rois["boxes"][:, 1:]] * 2)),
        "MultiScaleRoIAlign": ((["0", "1", "2", "3"], 7, 2), pooler_inputs()),
        "MultiScaleRoIAlign one level": ((["2"], (3, 5), 0), pooler_inputs()),
        "MultiScaleRoIAlign gap": ((["0", "1"], 7, 2), pooler_inputs((4, 32))),
    }


@pytest.mark.parametrize("name", compat.__all__)
def test_signatures_are_torchvisions(name):
    ours, theirs = (
        inspect.signature(getattr(module, name)) for module in (compat, torchvision.ops)
    )
    assert [(p.name, p.default) for p in ours.parameters.values()] == [
        (p.name, p.default) for p in theirs.parameters.values()
    ]


@pytest.mark.parametrize(
    "transform",
    [lambda m: m, torch.jit.script, torch.fx.symbolic_trace],
    ids=["eager", "script", "fx"],
)
@pytest.mark.parametrize("swapped", [False, True], ids=["built", "accelerated"])
@pytest.mark.parametrize("case", module_cases())
def test_modules(case, swapped, transform):
    (options, arguments), name = module_cases()[case], case.split()[0]
    theirs = getattr(torchvision.ops, name)(*options)
    ours = (
        fastheads.accelerate(copy.deepcopy(theirs)) if swapped else getattr(compat, name)(*options)
    )
    ours.load_state_dict(theirs.state_dict())
    assert isinstance(ours, type(theirs))
    with torch.profiler.profile() as profile:
        actual = transform(ours)(*arguments)
    assert any(event.name.startswith("fastheads::") for event in profile.events())
    close(actual, theirs(*arguments), rtol=1e-5, atol=3e-5)


def test_functions_can_be_scripted():
    deform, rois = (
        cases.deform_conv2d(stride=(1, 1), padding=(1, 1), dilation=(1, 1)),
        cases.roi_align(),
    )
    close(torch.jit.script(compat.deform_conv2d)(**deform), torchvision.ops.deform_conv2d(**deform))
    close(torch.jit.script(compat.roi_align)(**rois), torchvision.ops.roi_align(**rois))


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("deform_conv2d", torch.float32), ("roi_align", torch.float32), ("roi_align", torch.bfloat16)],
)
def test_dtype_and_layout_under_autocast(name, dtype):
    arguments = cases.of(name)
    arguments["input"] = arguments["input"].to(dtype, memory_format=torch.channels_last)
    with torch.autocast("cpu"):
        ours, theirs = (getattr(module, name)(**arguments) for module in (compat, torchvision.ops))
    assert (ours.dtype, ours.stride()) == (theirs.dtype, theirs.stride())
    assert relative_error(ours, theirs) < 2e-2


def test_the_pooler_compiles_once():
    torch.compiler.reset()
    pooler = compat.MultiScaleRoIAlign(["0", "1", "2", "3"], 7, 2)
    compiled = torch.compile(pooler, fullgraph=True, dynamic=True, backend="aot_eager")
    maps, _, shapes = pooler_inputs()
    for stance, counts in (("default", (17, 9)), ("fail_on_recompile", (3, 40))):
        boxes = [cases.random_rois(count, 1, 320, 448)[:, 1:].clone() for count in counts]
        with torch.compiler.set_stance(stance):
            actual = compiled(maps, boxes, shapes)
        expected = torchvision.ops.MultiScaleRoIAlign(["0", "1", "2", "3"], 7, 2)(
            maps, boxes, shapes
        )
        close(actual, expected, rtol=1e-5, atol=3e-5)


def small_detector(kind, **options):
    backbone = detection.backbone_utils.resnet_fpn_backbone(
        backbone_name="resnet18", weights=None, norm_layer=torch.nn.BatchNorm2d
    )
    sizes = {
        "min_size": 128,
        "max_size": 160,
        "rpn_post_nms_top_n_test": 30,
        "box_batch_size_per_image": 8,
    }
    return getattr(detection, kind)(backbone, 3, box_detections_per_img=4, **sizes, **options)


@pytest.mark.parametrize("kind", ["FasterRCNN", "MaskRCNN", "KeypointRCNN"])
def test_detectors_are_unchanged_by_accelerate(kind):
    """In float64, so that rounding cannot flip a ReLU or reorder two detections."""
    theirs = small_detector(kind).double()
    ours = fastheads.accelerate(copy.deepcopy(theirs))
    ours.load_state_dict(theirs.state_dict())
    theirs.load_state_dict(ours.state_dict())
    images = [torch.rand(3, 128, 150).double()]
    target = {
        "boxes": torch.tensor([[10, 20, 90, 110.0], [60, 30, 140, 70]]).double(),
        "labels": torch.tensor([1, 2]),
        "masks": torch.rand(2, 128, 150) > 0.5,
        "keypoints": torch.cat(
            [torch.rand(2, 17, 2) * 30 + torch.tensor([60, 35]), torch.ones(2, 17, 1)], 2
        ),
    }
    results = []
    for model in (ours, theirs):
        torch.manual_seed(0)
        losses = model.train()(images, [target])
        grads = torch.autograd.grad(
            sum(losses.values()), [p for p in model.parameters() if p.requires_grad]
        )
        with torch.no_grad():
            results.append((losses, grads, model.eval()(images)))
    assert len(results[0][2][0]["boxes"]) > 0
    close(*results, rtol=1e-6, atol=1e-8)


def test_an_accelerated_detector_scripts_and_exports(tmp_path):
    model = fastheads.accelerate(small_detector("FasterRCNN")).eval()
    image = torch.rand(3, 128, 160)
    with torch.no_grad():
        (expected,) = model([image])
        close(torch.jit.script(model)([image])[1][0], expected)
    fastheads.onnx.export(
        model, ([image],), tmp_path / "model.onnx", dynamo=False, input_names=["image"]
    )
    outputs = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(
        None, {"image": image.numpy()}
    )
    close(list(map(torch.from_numpy, outputs)), list(expected.values()), rtol=1e-3, atol=1e-3)


def test_a_codh_head_inside_faster_rcnn():
    model = use_codh_head(small_detector("FasterRCNN"), alpha=4)
    images = [torch.rand(3, 128, 150), torch.rand(3, 90, 60)]
    target = {"boxes": torch.tensor([[10, 20, 50, 80.0]]), "labels": torch.tensor([1])}
    sum(model(images, [target] * 2).values()).backward()
    assert all(parameter.grad.any() for parameter in model.roi_heads.parameters())
    assert [len(found["boxes"]) for found in model.eval()(images)] == [4, 4]
