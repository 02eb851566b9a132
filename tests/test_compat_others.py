"""The mmcv, mmdet and detectron2 front ends, without those libraries. tests/peers has the real ones."""

import math
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
import torchvision

import cases
import fastheads
import oracles
from fastheads.backends import cpu, native
from fastheads.compat import detectron2, mmcv, mmdet

close = torch.testing.assert_close


def test_mmcv_functions():
    a = cases.deform_conv2d(groups=2, offset_groups=3, stride=2)
    x, offset, mask, weight, bias = (
        a[key] for key in ("input", "offset", "mask", "weight", "bias")
    )
    x = x.contiguous(memory_format=torch.channels_last)
    output = mmcv.modulated_deform_conv2d(x, offset, mask, weight, bias, 2, 1, 1, 2, 3)
    close(output, oracles.deform_conv2d(**a), check_stride=True)
    plain = oracles.deform_conv2d(**a | {"mask": None, "bias": None})
    close(mmcv.deform_conv2d(x, offset, weight, 2, 1, 1, 2, 3, False, 7), plain)
    rois = cases.roi_align()
    close(mmcv.roi_align(*rois.values()), oracles.roi_align(**rois, aligned=True))


def test_mmcv_has_no_gradient_at_minus_one():
    a = cases.deform_conv2d(spread=0, offset_groups=2)
    offset = a["offset"].requires_grad_()
    output = mmcv.modulated_deform_conv2d(
        a["input"], offset, a["mask"], a["weight"], None, 1, 1, 1, 1, 2
    )
    (ours,), (theirs,) = (
        torch.autograd.grad(y.sum(), offset) for y in (output, oracles.deform_conv2d(**a))
    )
    by_tap = theirs.view(2, 2, 3, 3, 2, 6, 7)
    by_tap[:, :, 0, :, :, 0], by_tap[:, :, :, 0, :, :, 0] = 0, 0
    close(ours, theirs)


def test_mmcv_reads_oversized_offsets_flat():
    a, large = cases.deform_conv2d(), cases.deform_conv2d(size=(12, 13))
    a["offset"] = large["offset"].flatten(1)[:, : 18 * 42].reshape(2, 18, 6, 7)
    a["mask"] = large["mask"].flatten(1)[:, : 9 * 42].reshape(2, 9, 6, 7)
    rest = a["weight"], a["bias"], 1, 1
    close(
        mmcv.modulated_deform_conv2d(a["input"], large["offset"], large["mask"], *rest),
        oracles.deform_conv2d(**a),
    )
    with pytest.raises(RuntimeError, match="offset must have at least the size"):
        mmcv.modulated_deform_conv2d(large["input"], a["offset"], a["mask"], *rest)


@pytest.mark.parametrize(
    ("pack", "share"), [(mmcv.DeformConv2dPack, 1), (mmcv.ModulatedDeformConv2dPack, 0.5)]
)
def test_a_pack_starts_as_a_convolution_and_reads_old_checkpoints(pack, share):
    model, x = (
        torch.nn.Sequential(pack(6, 4, 3, padding=1, deformable_groups=2)),
        torch.randn(2, 6, 5, 5),
    )
    close(model(x), share * F.conv2d(x, model[0].weight, padding=1))
    with torch.autocast("cpu"):
        assert model(x).dtype == torch.bfloat16
    old = {
        key.replace(".conv_offset", "_offset"): value + 1
        for key, value in model.state_dict().items()
    }
    model[0]._load_from_state_dict(old, "0.", {}, True, [], [], [])  # as mmcv's loader calls it
    model.load_state_dict(old)
    assert (model[0].conv_offset.bias == 1).all()


def test_what_mmcv_has_and_the_kernels_do_not_is_refused():
    with pytest.raises(ValueError, match="no max kernel"):
        mmcv.RoIAlign(7, pool_mode="max")


def test_the_mmdet_extractor_picks_levels_before_rescaling():
    features, rois, strides, _ = cases.pyramid_roi_align(count=30).values()
    extractor = mmdet.SingleRoIExtractor({"type": "RoIAlign", "output_size": 7}, 8, strides)
    close(extractor(features, rois), oracles.pyramid_roi_align(features, rois, strides))
    grown = rois.clone()
    grown[:, 1:] += (rois[:, 1:] - rois[:, [3, 4, 1, 2]]) / 2
    expected = oracles.pyramid_roi_align(
        features, grown, strides, levels=extractor.map_roi_levels(rois, 3)
    )
    close(extractor(features, rois, 2.0), expected)
    assert extractor.num_inputs == 3 and extractor.roi_layers[0].output_size == (7, 7)


STRIDES = (8, 16, 32)
SCALES = [1 / stride for stride in STRIDES]
eager_and_scripted = pytest.mark.parametrize(
    "wrap", [lambda module: module, torch.jit.script], ids=["eager", "script"]
)


def detectron2_case(aligned=True):
    """A pooler's two arguments, and what it must give for an output size of 7."""
    features, rois, _, _ = cases.pyramid_roi_align(strides=STRIDES, count=30).values()
    rois = rois[rois[:, 0].argsort(stable=True)]
    sizes = [math.sqrt((x2 - x1) * (y2 - y1)) for _, x1, y1, x2, y2 in rois.tolist()]
    levels = torch.tensor(
        [min(max(math.floor(4 + math.log2(size / 224)), 3), 5) - 3 for size in sizes]
    )
    boxes = [SimpleNamespace(tensor=rois[rois[:, 0] == image, 1:]) for image in (0, 1)]
    return (
        features,
        boxes,
        oracles.pyramid_roi_align(features, rois, STRIDES, 7, 0, aligned, levels),
    )


@eager_and_scripted
@pytest.mark.parametrize(("kind", "sampling_ratio"), [("ROIAlign", 0), ("ROIAlignV2", 0.0)])
def test_the_detectron2_pooler(kind, sampling_ratio, wrap):
    features, boxes, expected = detectron2_case(kind == "ROIAlignV2")
    pooler = wrap(detectron2.ROIPooler(7, SCALES, sampling_ratio, kind))
    close(pooler(features, boxes), expected, rtol=0, atol=5e-5)
    assert pooler([maps[:0] for maps in features], []).shape == (0, 8, 7, 7)


def test_detectron2_convolutions_apply_their_norm_and_activation():
    a, norm = cases.deform_conv2d(), torch.nn.GroupNorm(2, 4)
    for kind, mask in ((detectron2.ModulatedDeformConv, [a["mask"]]), (detectron2.DeformConv, [])):
        module = kind(6, 4, 3, padding=1, norm=norm, activation=F.relu)
        plain = oracles.deform_conv2d(
            a["input"], a["offset"], module.weight, module.bias, 1, 1, 1, *mask
        )
        close(module(a["input"], a["offset"], *mask), norm(plain).relu())
        assert "norm.weight" in module.state_dict()


class ROIAlign(torch.nn.Module):
    """This and the next have the names, library and attributes by which detectron2's are known."""

    def __init__(self, scale, sampling_ratio):
        super().__init__()
        self.output_size, self.spatial_scale = (7, 7), scale
        self.sampling_ratio, self.aligned = sampling_ratio, True

    def forward(self, input, rois):
        return torchvision.ops.roi_align(input, rois, (7, 7), self.spatial_scale, 0, True)


class ROIPooler(torch.nn.Module):
    def __init__(self, layer, sampling_ratio=0):
        super().__init__()
        self.level_poolers = torch.nn.ModuleList(layer(scale, sampling_ratio) for scale in SCALES)
        self.min_level, self.max_level, self.canonical_level, self.canonical_box_size = 3, 5, 4, 224

    def forward(self, x: list[torch.Tensor], box_lists: list[detectron2.Boxes]):
        return torch.tensor(-1)


ROIAlign.__module__ = ROIPooler.__module__ = "detectron2.layers"


@eager_and_scripted
@pytest.mark.parametrize("sampling_ratio", [0, 0.0], ids=repr)
def test_accelerate_knows_detectron2s_pooler(sampling_ratio, wrap, monkeypatch):
    features, boxes, expected = detectron2_case()
    pooler = wrap(fastheads.accelerate(ROIPooler(ROIAlign, sampling_ratio)))
    close(pooler(features, boxes), expected, rtol=0, atol=5e-5)
    layer, rois = next(pooler.level_poolers.children()), cases.random_rois(5, 2, 400, 560)
    expected = oracles.roi_align(features[0], rois, 7, SCALES[0], 0, True)
    close(layer(features[0], rois), expected, rtol=0, atol=5e-5)
    monkeypatch.setattr(cpu, "load", lambda: native.Loaded(None, "libgomp is missing"))
    assert pooler(features, boxes) == -1


def test_accelerate_leaves_detectron2s_rotated_pooler(caplog):
    members = {
        "__module__": "detectron2.layers",
        "__init__": lambda self, *_: torch.nn.Module.__init__(self),
    }
    fastheads.accelerate(ROIPooler(type("ROIAlignRotated", (torch.nn.Module,), members)))
    assert "left the model (ROIPooler): rotated boxes" in caplog.messages
