"""What programs do with the original libraries, beyond calling an op: the front ends allow it too."""

import copy
import io
import runpy
import sys
import types

import onnxruntime
import pytest
import torch
import torchvision
from torch import nn
from torch.nn.utils import parametrize

import cases
import fastheads
import oracles
from comparison import relative_error
from fastheads.compat import dcn_v2, detectron2, mmcv, mmdet
from fastheads.compat import torchvision as compat

close = torch.testing.assert_close

CONVOLUTIONS = {
    "torchvision": lambda: compat.DeformConv2d(6, 4, 3, padding=1),
    "detectron2": lambda: detectron2.ModulatedDeformConv(6, 4, 3, padding=1),
    "dcn_v2": lambda: dcn_v2.DCNv2(6, 4, 3, 1, 1),
}


@pytest.mark.parametrize("library", CONVOLUTIONS)
def test_float32_input_is_not_narrowed_by_autocast(library):
    module, a = CONVOLUTIONS[library](), cases.deform_conv2d()
    x, offset, mask = 1e6 * a["input"], a["offset"].half(), a["mask"].half()
    expected = oracles.deform_conv2d(
        x, offset.float(), module.weight, module.bias, 1, 1, 1, mask.float()
    )
    with torch.autocast("cpu", torch.float16):
        actual = module(x, offset, mask)
        assert module(a["input"].half(), offset, mask).dtype == torch.float16
    assert actual.dtype == torch.float32 and relative_error(actual, expected) < 1e-5


def test_a_weight_that_autocast_made_half_is_taken():
    a = cases.deform_conv2d()
    halves = {key: a[key].bfloat16() for key in ("weight", "bias")}
    with torch.autocast("cpu"):
        actual = compat.deform_conv2d(**a | halves)
    close(actual, oracles.deform_conv2d(**a | {key: t.float() for key, t in halves.items()}))


LAYER = {"type": "RoIAlign", "output_size": 2, "aligned": False}
POOLERS = {
    "torchvision": lambda maps, rois: compat.roi_align(maps[0], rois, 2, 1 / 16),
    "mmcv": lambda maps, rois: mmcv.roi_align(maps[0], rois, 2, 1 / 16, aligned=False),
    "detectron2": lambda maps, rois: detectron2.ROIAlign(2, 1 / 16, 0, False)(maps[0], rois),
    "torchvision pyramid": lambda maps, rois: compat.MultiScaleRoIAlign(["0", "1"], 2, 0)(
        dict(zip("01", maps, strict=True)), [rois[:, 1:]], [(64, 64)]
    ),
    "mmdet pyramid": lambda maps, rois: mmdet.SingleRoIExtractor(LAYER, 2, [16, 32])(maps, rois),
    "detectron2 pyramid": lambda maps, rois: detectron2.ROIPooler(
        2, [1 / 16, 1 / 32], 0, "ROIAlign"
    )(list(maps), [detectron2.Boxes(rois[:, 1:])]),
}


@pytest.mark.parametrize("name", POOLERS)
def test_poolers_allow_in_place_edits_jacobians_and_vmap(name):
    """The RoIs are small, so every level rule picks the first map."""
    maps, rois = (torch.randn(1, 2, 4, 4), torch.randn(1, 2, 2, 2)), cases.random_rois(3, 1, 64, 64)

    def ours(*leaves):
        levels = [leaf * 1 for leaf in leaves]
        pooled = POOLERS[name](levels, rois)
        for level in levels:
            level.relu_()
        return pooled

    def theirs(fine, coarse):
        return oracles.roi_align(fine, rois, 2, 1 / 16)

    jacobian = torch.autograd.functional.jacobian
    close(jacobian(ours, maps, vectorize=True)[0], jacobian(theirs, maps)[0])
    batch = [torch.stack([level, 2 * level]) for level in maps]
    close(torch.func.vmap(ours)(*batch)[1], 2 * theirs(*maps))


@pytest.mark.parametrize("name", POOLERS)
def test_boxes_of_the_wrong_shape_fail_an_assertion(name):
    with pytest.raises(AssertionError, match=r"must have shape \[N, [45]\]"):
        POOLERS[name]([torch.ones(1, 2, 4, 4), torch.ones(1, 2, 2, 2)], torch.ones(3, 6))


def convolve(module, channels=6, size=5, offset=(18, 5, 5), mask=(9, 5, 5)):
    maps = [torch.ones(1, *shape) for shape in ((channels, size, size), offset, mask) if shape]
    return module(*maps)


@pytest.mark.parametrize(
    ("error", "message", "action"),
    [
        (AssertionError, "in_channels", lambda: mmcv.DeformConv2d(3, 2, 3, groups=2)),
        (AssertionError, "out_channels", lambda: detectron2.DeformConv(2, 3, 3, groups=2)),
        (AssertionError, "bias", lambda: mmcv.DeformConv2d(4, 4, 3, bias=True)),
        (AssertionError, "bias", lambda: detectron2.DeformConv(4, 4, 3, bias=True)),
        (AssertionError, "pool_mode", lambda: mmcv.RoIAlign(7, pool_mode="mean")),
        (AssertionError, "scales", lambda: detectron2.ROIPooler(7, [1 / 4, 1 / 16], 0, "ROIAlign")),
        (AssertionError, "levels", lambda: detectron2.ROIPooler(7, [1], 0, "ROIAlign")([], [])),
        (AssertionError, "boxes must be", lambda: compat.roi_align(torch.ones(1, 1, 2, 2), 3, 2)),
        (ValueError, "in_channels", lambda: compat.DeformConv2d(3, 2, 3, groups=2)),
        (ValueError, "too small", lambda: convolve(mmcv.ModulatedDeformConv2d(6, 4, 3), size=2)),
        (ValueError, "too small", lambda: convolve(detectron2.DeformConv(6, 4, 3), 6, 2, mask=())),
        (RuntimeError, "too small", lambda: convolve(CONVOLUTIONS["detectron2"](), size=0)),
        (RuntimeError, "groups=4", lambda: convolve(mmcv.ModulatedDeformConv2d(6, 4, 3, groups=4))),
        (RuntimeError, "mask", lambda: convolve(CONVOLUTIONS["detectron2"](), mask=(18, 5, 5))),
        (RuntimeError, "mask", lambda: convolve(CONVOLUTIONS["detectron2"](), mask=(9, 6, 6))),
        (RuntimeError, "offset", lambda: convolve(CONVOLUTIONS["detectron2"](), offset=(36, 5, 5))),
    ],
)
def test_errors_have_the_librarys_own_type(error, message, action):
    with pytest.raises(error, match=message):
        action()


@pytest.mark.parametrize(
    ("change", "message"),
    [({"offset": (2, 5, 5)}, "the shape of the offset"), ({"mask": (2, 5, 5)}, r"mask.shape\[1\]")],
)
def test_a_wrong_shape_is_reported_before_a_wrong_dtype(change, message):
    for library in (torchvision.ops, compat):
        with pytest.raises(RuntimeError, match=message):
            convolve(library.DeformConv2d(6, 4, 3, padding=1).double(), **change)


def test_torchvisions_names_can_be_rebound_to_ours(monkeypatch):
    maps, rois = torch.rand(1, 2, 8, 8), torch.tensor([[0, 1.0, 1, 6, 5]])
    quantised = [torch.quantize_per_tensor(t, 1 / 32, 0, torch.quint8) for t in (maps, rois)]
    calls = [(maps, rois, 2), (*quantised, 2)]
    expected = [torchvision.ops.roi_align(*arguments).dequantize() for arguments in calls]
    monkeypatch.setattr(torchvision.ops, "roi_align", compat.roi_align)
    monkeypatch.setattr(torchvision.ops.poolers, "roi_align", compat.roi_align)
    close(torch.jit.script(torchvision.ops.roi_align)(*calls[0]), expected[0])
    close(torchvision.ops.roi_align(*calls[1]).dequantize(), expected[1])


class Pooling(nn.Module):
    def __init__(self):
        super().__init__()
        self.align = torchvision.ops.RoIAlign(2, 1 / 8, 2)
        self.pyramid = torchvision.ops.MultiScaleRoIAlign(["0", "1"], 2, 2)

    def forward(self, maps, rois):
        levels = {"0": maps, "1": maps[..., ::2, ::2]}
        return self.align(maps, rois) + self.pyramid(levels, [rois[:, 1:]], [(256, 256)])


def run_onnx(file, *arguments):
    session = onnxruntime.InferenceSession(file)
    names = [input.name for input in session.get_inputs()]
    feed = dict(zip(names, (tensor.numpy() for tensor in arguments), strict=True))
    return torch.from_numpy(session.run(None, feed)[0])


@pytest.mark.parametrize(("dynamo", "opset"), [(False, 11), (False, None), (True, None)])
def test_plain_onnx_export_after_accelerate(dynamo, opset, tmp_path):
    example, other = ((torch.rand(1, 2, 32, 32), cases.random_rois(9, 1, 256, 256)) for _ in "12")
    # torchvision's own pyramid pooler needs the TorchScript exporter.
    original = (Pooling().align if dynamo else Pooling()).eval()
    model, path = fastheads.accelerate(copy.deepcopy(original)), tmp_path / "model.onnx"
    torch.onnx.export(model, example, path, dynamo=dynamo, opset_version=opset)
    close(run_onnx(path, *other), original(*other), rtol=0, atol=1e-4)


@pytest.mark.parametrize("dynamo", [False, True])
def test_our_export_writes_an_accelerated_convolution(dynamo, tmp_path):
    original, a = torchvision.ops.DeformConv2d(6, 4, 3, padding=1).eval(), cases.deform_conv2d()
    example, path = (a["input"], a["offset"]), tmp_path / "model.onnx"
    model = fastheads.accelerate(copy.deepcopy(original))
    fastheads.onnx.export(model, example, path, dynamo=dynamo)
    close(run_onnx(path, *example), original(*example))


def test_plain_onnx_export_of_a_front_end_that_has_no_library(tmp_path):
    fastheads.onnx.register_for_torchscript()
    for name in fastheads.onnx.TRANSLATIONS:  # as in a process that has exported nothing yet
        torch.onnx.unregister_custom_op_symbolic(f"fastheads::{name}", fastheads.onnx.LEAST_OPSET)
    fastheads.onnx.register_for_torchscript.cache_clear()
    model, x = dcn_v2.DCN(6, 4, 3, 1, 1), torch.randn(1, 6, 5, 5)
    torch.onnx.export(model, (x,), tmp_path / "model.onnx", dynamo=False)
    close(run_onnx(tmp_path / "model.onnx", x), torch.conv2d(x, model.weight, padding=1) / 2)


@pytest.mark.parametrize("accelerate_first", [False, True])
def test_parametrizations_can_be_removed(accelerate_first):
    module, a = torchvision.ops.DeformConv2d(6, 4, 3, padding=1), cases.deform_conv2d()
    expected = oracles.deform_conv2d(
        a["input"], a["offset"], module.weight.tanh(), module.bias, 1, 1
    )
    steps = [
        fastheads.accelerate,
        lambda m: parametrize.register_parametrization(m, "weight", nn.Tanh()),
    ]
    for step in steps if accelerate_first else steps[::-1]:
        step(module)
    close(copy.deepcopy(module)(a["input"], a["offset"]), expected)
    parametrize.remove_parametrizations(module, "weight")
    torch.save(module, saved := io.BytesIO())
    module = torch.load(io.BytesIO(saved.getvalue()), weights_only=False)
    assert module.forward.__module__.startswith("fastheads.")
    assert sorted(module.state_dict()) == ["bias", "weight"]
    close(module(a["input"], a["offset"]), expected)


@pytest.mark.parametrize("base", [mmcv.ModulatedDeformConv2d, mmcv.ModulatedDeformConv2dPack])
def test_mmcvs_init_weights_leaves_a_subclasss_layers(base):
    class Aligned(base):
        def __init__(self):
            super().__init__(6, 4, 3)
            self.network = nn.Sequential(nn.Conv2d(6, 6, 1), nn.ReLU(), nn.Conv2d(6, 27, 1))

    module = Aligned()
    for parameter in module.parameters():
        nn.init.ones_(parameter)
    module.init_weights()
    for name, value in module.state_dict().items():
        if name != "weight":
            assert (value == name.startswith("network")).all(), name
    assert 0 < module.weight.abs().max() <= 54**-0.5


def test_mmcvs_constructors_call_a_subclasss_initialisers():
    class Identity(mmcv.ModulatedDeformConv2d):
        def init_weights(self):
            nn.init.constant_(self.weight, self.deform_groups)

    class Shifted(mmcv.DeformConv2dPack):
        def init_offset(self):
            nn.init.ones_(self.conv_offset.bias)

    assert (Identity(6, 4, 3, deform_groups=2).weight == 2).all()
    assert (Shifted(6, 4, 3).conv_offset.bias == 1).all()


def test_mmcvs_unmodulated_convolution_has_no_bias():
    module = mmcv.DeformConv2dPack(6, 4, 3)
    assert not hasattr(module, "bias") and "bias=False" in repr(module)


def test_the_convolutions_are_mmcvs_where_it_is_installed(monkeypatch):
    """mmengine's optimizer finds them by `isinstance`. tests/peers checks the rates that it gives."""
    ops = types.ModuleType("mmcv.ops")
    monkeypatch.setitem(sys.modules, "mmcv.ops", ops)
    for name in ("DeformConv2d", "ModulatedDeformConv2d"):
        base = type(name, (nn.Module,), {"__init__": lambda self, in_channels: None})
        vars(ops).update({name: base, f"{name}Pack": type(f"{name}Pack", (base,), {})})
    front_end, x = runpy.run_path(mmcv.__file__), torch.randn(1, 6, 5, 5)
    for name, share in (("DeformConv2dPack", 1), ("ModulatedDeformConv2dPack", 0.5)):
        module = front_end[name](6, 4, 3)
        assert isinstance(module, getattr(ops, name))
        close(module(x), share * torch.conv2d(x, module.weight))
