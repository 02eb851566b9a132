import pytest
import torch

import cases
import oracles
from comparison import DTYPES, assert_same, check_against_oracle, convert, evaluate
from fastheads import ops
from fastheads.backends import cuda


@pytest.fixture(params=["pyramid_roi_align", "roi_align_sr"])
def name(request):
    return request.param


def channels_last(arguments):
    maps = [level.contiguous(memory_format=torch.channels_last) for level in arguments["features"]]
    return arguments | {"features": maps}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("layout", [dict, channels_last], ids=["nchw", "channels_last"])
def test_matches_torchvision(target, name, layout, dtype):
    results = check_against_oracle(name, layout(cases.of(name, channels=24)), target, dtype)
    assert results["output 0"].is_contiguous()


@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("sampling_ratio", [-1, 2, 11])
def test_awkward_boxes(target, sampling_ratio, aligned):
    arguments = cases.roi_align(sampling_ratio=sampling_ratio, aligned=aligned)
    arguments["boxes"] = torch.tensor(
        [
            [0, 4.2, 5.1, 4.5, 5.3],  # smaller than a cell
            [1, 7, 7, 7, 7],  # a point
            [0, 30.3, 20.1, 6.2, 3.4],  # inverted
            [1, 3.1, 22.2, 33.3, 4.4],  # inverted in y alone
            [0, -40.5, -30.5, -10.5, -9.5],  # outside
            [1, -301.3, -207.7, 399.1, 256.3],  # far larger than the map
            [0, 0, 0, 36, 26],  # the whole map
        ]
    )
    if aligned and sampling_ratio < 0:  # torchvision fails on the box inverted in y alone
        inverted = convert(arguments | {"boxes": arguments["boxes"][2:4]}, device=target.device)
        assert not ops.roi_align(**inverted).any()
        arguments["boxes"] = arguments["boxes"][[0, 1, 2, 4, 5, 6]]
    check_against_oracle("roi_align", arguments, target)


def test_boxes_may_come_as_a_list(target):
    arguments = cases.roi_align(batch=3)
    boxes = arguments["boxes"][:, 1:]
    check_against_oracle(
        "roi_align", arguments | {"boxes": [boxes[:2], boxes[:0], boxes[2:]]}, target
    )


def test_one_channel_mask_targets(target):
    arguments = cases.roi_align(channels=1, size=(90, 130), output_size=28)
    check_against_oracle("roi_align", arguments, target)


def test_the_sample_count_is_rounded_as_torchvision_rounds_it(target):
    corners = 3 * torch.rand(40, 2)
    boxes = torch.cat([torch.zeros(40, 1), corners, corners + 14], 1)
    arguments = cases.roi_align(size=(20, 20), output_size=7) | {
        "boxes": boxes,
        "spatial_scale": 1.0,
    }
    actual = ops.roi_align(**convert(arguments, device=target.device))
    torch.testing.assert_close(actual.cpu(), oracles.roi_align(**arguments), rtol=0, atol=2e-5)


@pytest.mark.parametrize(("stride", "padding"), [(2, 2), (3, 1), (5, 0), (12, 0), (2, 0)])
def test_each_reduction_of_the_paper(target, stride, padding):
    arguments = cases.roi_align_sr(stride=stride, padding=padding, channels=40, outs=20, count=5)
    check_against_oracle("roi_align_sr", arguments, target)


def test_rois_that_span_chunks(target, name, monkeypatch):
    monkeypatch.setattr(cuda, "SCRATCH_BYTES", 150_000)
    check_against_oracle(name, cases.of(name, count=130), target)


def test_the_level_rule_and_its_override(target, name):
    sides = torch.tensor([10.0, 111.9, 112, 223.9, 224, 5000, -300])
    arguments = cases.of(name, count=7, sampling_ratio=2)
    arguments["rois"][:, 3:] = sides[:, None]
    arguments["rois"][:, 1:3] = 0
    levels = torch.tensor([0, 0, 1, 1, 2, 2, 0], dtype=torch.int32)
    expected = evaluate(getattr(oracles, name), arguments | {"levels": levels})
    for given in ({}, {"levels": levels}):
        actual = evaluate(getattr(ops, name), convert(arguments | given, device=target.device))
        assert_same(actual, expected, 2e-5)


def test_an_unused_level_gets_a_zero_gradient(target, name):
    arguments = cases.of(name, levels=torch.ones(7, dtype=torch.int64))
    results = check_against_oracle(name, arguments, target)
    assert not results["features[0]"].any() and not results["features[2]"].any()


def check_lost_row(target, name, arguments, row):
    """The row is NaN. With its gradient as zero or as NaN, all else is as if it were absent."""
    kept = torch.arange(len(arguments["rois"])) != row
    without = arguments | {
        key: arguments[key][kept] for key in ("rois", "levels") if key in arguments
    }
    expected = evaluate(
        getattr(oracles, name), without, gradient=lambda out, _: torch.ones_like(out)
    )
    on_device = convert(arguments, device=target.device)
    for fill, names in ((0, expected), (torch.nan, ["features[0]", "features[1]", "gate"])):
        actual = evaluate(
            getattr(ops, name),
            on_device,
            gradient=lambda out, _, fill=fill: torch.where(out.isnan(), fill, 1).to(out),
        )
        assert actual["output 0"][row].isnan().all()
        actual["output 0"] = actual["output 0"][kept]
        assert_same(
            {key: actual[key] for key in names}, {key: expected[key] for key in names}, 2e-5
        )


@pytest.mark.parametrize(
    ("column", "value"), [(1, torch.nan), (4, torch.inf), (2, -torch.inf), (0, torch.nan)]
)
def test_a_non_finite_box_makes_only_its_own_row_nan(target, name, column, value):
    arguments = cases.of(name, count=4)
    arguments["rois"][2, column] = value
    check_lost_row(target, name, arguments, 2)


@pytest.mark.parametrize("sampling_ratio", [0, 2])
@pytest.mark.parametrize("size", [1e9, 1e13, 1e30, 3e38])
def test_an_enormous_box_is_quick_and_nearly_zero(target, size, sampling_ratio):
    arguments = cases.roi_align(sampling_ratio=sampling_ratio, count=2) | {"spatial_scale": 1.0}
    arguments["boxes"][:, 1:] = torch.tensor([[-size, -size, size, size], [1, 2, size, size]])
    for value in evaluate(ops.roi_align, convert(arguments, device=target.device)).values():
        assert value.abs().max() < 1e-6


@pytest.mark.parametrize(("image", "level"), [(2, 0), (-1, 0), (1e20, 0), (0, 3), (0, -1)])
def test_an_image_or_level_out_of_range(target, name, image, level):
    arguments = cases.of(name, count=4, levels=torch.tensor([0, level, 1, 2]))
    arguments["rois"][1, 0] = image
    if target.acts_as_gpu:
        check_lost_row(target, name, arguments, 1)
    else:
        message = r"rois\[1\] has an image index outside" if image else r"levels\[1\] is outside"
        with pytest.raises(RuntimeError, match=message):
            getattr(ops, name)(**arguments)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_features_do_not_narrow_float32_boxes(target, name, dtype):
    arguments = cases.of(name, image=(3, 2200), strides=(1,), count=2)
    arguments["rois"][:, 1:] = torch.tensor([2100.7, 0.2, 2105.4, 2.5])
    arguments["features"] = [arguments["features"][0].to(dtype)]
    assert check_against_oracle(name, arguments, target)["output 0"].dtype == dtype


def test_float64_boxes_beside_float32_features(target):
    arguments = cases.roi_align()
    arguments["boxes"] = arguments["boxes"].double()
    actual = evaluate(ops.roi_align, convert(arguments, device=target.device))
    assert_same(actual, evaluate(oracles.roi_align, convert(arguments, torch.float64)), 1e-5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_every_half_value_is_read_exactly(cpu_target, dtype, layout):
    values = torch.arange(-(2**15), 2**15).short().view(dtype)
    maps = values.view(1, -1, 1, 1).expand(1, -1, 2, 17).contiguous(memory_format=layout)
    pooled = ops.roi_align(maps, torch.tensor([[0.0, 3, 0, 4, 1]]), 1, aligned=True)
    torch.testing.assert_close(pooled.flatten(), values, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("channels", [1, 3, 7, 19])
@pytest.mark.parametrize("width", [1, 3, 40])
@pytest.mark.parametrize("layout", [dict, channels_last], ids=["nchw", "channels_last"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_few_rois_and_channels(cpu_target, channels, width, layout, dtype):
    options = {"batch": 5, "image": (900, 4 * width), "strides": (4,), "output_size": (19, 3)}
    arguments = cases.pyramid_roi_align(channels=channels, count=3, **options)
    check_against_oracle("pyramid_roi_align", layout(arguments), cpu_target, dtype)


@pytest.mark.parametrize("count", [2, 40])
@pytest.mark.parametrize("transposed", [False, True])
def test_sr_with_wide_weights_in_any_layout(cpu_target, count, transposed):
    arguments = cases.roi_align_sr(channels=70, outs=35, count=count)
    if transposed:
        arguments["weight"] = arguments["weight"].mT.contiguous().mT
    check_against_oracle("roi_align_sr", arguments, cpu_target)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float64], ids=str)
@pytest.mark.parametrize(("size", "ratio"), [((1, 1), 1), ((2, 3), 2), ((2, 1), 0)])
def test_many_rois_of_few_samples(cpu_target, dtype, size, ratio, threads):
    threads(2)
    options = {"output_size": size, "sampling_ratio": ratio, "strides": (128, 200), "gate": False}
    arguments = cases.pyramid_roi_align(channels=3, count=900, **options)
    check_against_oracle(
        "pyramid_roi_align", convert(arguments, dtype, boxes_too=dtype == torch.float64), cpu_target
    )
    arguments["rois"][700, 3] = torch.nan
    assert ops.pyramid_roi_align(**arguments).isnan().flatten(1).all(1).nonzero().tolist() == [
        [700]
    ]
    arguments["rois"][[600, 800], 0] = 2
    with pytest.raises(RuntimeError, match=r"rois\[600\] has an image index outside"):
        ops.pyramid_roi_align(**arguments)
