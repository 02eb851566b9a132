import itertools

import pytest
import torch

import cases
import oracles
from comparison import DTYPES, assert_same, check_against_oracle, convert, evaluate
from fastheads import ops
from fastheads.backends import cuda, triton
from fastheads.backends.cuda import products
from fastheads.compat import mmcv

BOTH = ["deform_conv2d", "taconv2d"]
PROJECTED = {"channels": 32, "outs": 20}  # enough channels for TaConv to project first


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", BOTH)
def test_matches_torchvision(target, name, dtype):
    check_against_oracle(name, cases.of(name, **PROJECTED), target, dtype)


@pytest.mark.parametrize("name", BOTH)
@pytest.mark.parametrize(
    "options",
    [
        {"channels": 6, "groups": 2, "offset_groups": 3},
        {"channels": 8, "outs": 8, "groups": 8, "kernel": 2},
        {"kernel": (3, 2), "stride": (2, 1), "padding": (0, 2), "dilation": (1, 3)},
        {"kernel": (1, 3), "padding": (0, 2), "dilation": (3, 2), "size": (5, 9), **PROJECTED},
        {"kernel": 1, "padding": 0, "size": (1, 1), "mask": False, "bias": False},
        {"channels": 80, "outs": 72, "kernel": (1, 2), "batch": 1},
    ],
    ids=[
        "crossed groups",
        "depthwise",
        "unequal",
        "unequal projected",
        "one pixel",
        "several tiles",
    ],
)
def test_geometry(target, name, options):
    check_against_oracle(name, cases.of(name, **options), target)


@pytest.mark.parametrize("name", BOTH)
@pytest.mark.parametrize(
    "options",
    [
        {"batch": 1, "channels": 160, "outs": 80, "size": (9, 11)},
        {"batch": 1, "channels": 288, "outs": 6, "groups": 3, "offset_groups": 2},
        {"batch": 2, "channels": 32, "outs": 16, "size": (30, 150), "kernel": (2, 1), "spread": 6},
        {"batch": 80, "channels": 32, "outs": 16, "size": (8, 7), "kernel": (1, 2)},
    ],
    ids=["slices", "grouped slices", "bands", "batch of 80"],
)
def test_inputs_that_span_chunks(target, name, options, monkeypatch):
    monkeypatch.setattr(cuda, "SCRATCH_BYTES", 600_000)
    check_against_oracle(name, cases.of(name, **options), target)


def test_a_batch_of_128_equals_its_images_one_by_one(target):
    arguments = convert(
        cases.deform_conv2d(batch=128, size=(2, 3), kernel=(1, 2)), device=target.device
    )
    whole = ops.deform_conv2d(**arguments)
    for image in (0, 63, 64, 127):
        part = {key: arguments[key][image : image + 1] for key in ("input", "offset", "mask")}
        torch.testing.assert_close(ops.deform_conv2d(**arguments | part)[0], whole[image])


def test_zero_offsets_have_torchvisions_gradient_at_the_border(target):
    arguments = cases.deform_conv2d(spread=0)
    results = check_against_oracle("deform_conv2d", arguments, target)
    assert results["offset"][:, 0, 0].abs().sum() > 0  # these samples are at exactly -1


def test_one_task_may_go_without_a_mask(target):
    check_against_oracle("taconv2d", cases.taconv2d(**PROJECTED) | {"mask_cls": None}, target)


@pytest.mark.parametrize("options", [{}, PROJECTED], ids=["sampled", "projected"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf, 1e30, -3e9])
def test_a_wild_offset_affects_only_its_own_sample(target, value, options):
    arguments = cases.taconv2d(**options)
    outside = convert(arguments, torch.float64)
    arguments["offset_reg"][1, 7, 2, 3], outside["offset_reg"][1, 7, 2, 3] = value, 1000

    actual = evaluate(ops.taconv2d, convert(arguments, device=target.device))
    expected = evaluate(oracles.taconv2d, outside)
    if value != value:
        assert actual["output 1"][1, :, 2, 3].isnan().all()
        actual["output 1"][1, :, 2, 3] = expected["output 1"][1, :, 2, 3]
    assert_same(actual, expected, 1e-5)


def test_a_nan_offset_spares_the_groups_that_do_not_use_it(target):
    arguments = cases.deform_conv2d(groups=2, offset_groups=2)
    arguments["offset"][0, 18, 1, 1] = torch.nan
    lost = ops.deform_conv2d(**convert(arguments, device=target.device)).isnan()
    assert lost.nonzero().tolist() == [[0, 2, 1, 1], [0, 3, 1, 1]]


@pytest.mark.parametrize("options", [{}, PROJECTED], ids=["sampled", "projected"])
def test_samples_off_the_map_do_not_read_it(target, options):
    arguments = cases.taconv2d(**options, bias=False)
    arguments["input"].fill_(torch.inf)
    arguments["offset_cls"][:, 1::2] += 50
    assert (ops.taconv2d(**convert(arguments, device=target.device))[0] == 0).all()


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("name", BOTH)
def test_output_and_gradient_keep_the_memory_format(target, name, layout):
    arguments = cases.of(name, **PROJECTED)
    arguments["input"] = arguments["input"].contiguous(memory_format=layout)
    results = check_against_oracle(name, arguments, target)
    assert results["output 0"].is_contiguous(memory_format=layout)
    assert results["input"].is_contiguous(memory_format=layout)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_features_do_not_narrow_float32_offsets(target, dtype):
    arguments = cases.deform_conv2d(batch=1, size=(1, 300), kernel=1, padding=0)
    arguments["input"] = arguments["input"].to(dtype)
    arguments["offset"][:, 0] = 0
    arguments["offset"][:, 1] = 290.3 - torch.arange(300)  # half precision would move these
    results = check_against_oracle("deform_conv2d", arguments, target)
    assert results["output 0"].dtype == dtype
    assert results["offset"].dtype == results["weight"].dtype == torch.float32


@pytest.mark.parametrize("name", ["deform_conv2d", "taconv2d"])
@pytest.mark.parametrize(("size", "groups", "bias"), [((1, 1), 1, True), ((1, 5), 2, False)])
def test_a_large_weight_at_few_positions(cpu_target, name, size, groups, bias):
    options = {"channels": 462, "outs": 22, "offset_groups": 3, "spread": 0.7}
    arguments = cases.of(name, size=size, groups=groups, bias=bias, **options)
    check_against_oracle(name, arguments, cpu_target)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_mmcvs_gradient_is_zero_at_minus_one_and_nowhere_else(target, dtype):
    arguments = convert(cases.deform_conv2d(channels=8), dtype)
    arguments["offset"] = torch.where(
        torch.rand(2, 18, 6, 7) < 0.7, arguments["offset"].round(), 0.3
    )
    arguments["offset"] = arguments["offset"].to(dtype)
    expected = evaluate(oracles.deform_conv2d, arguments)
    for tap, y, x in itertools.product(range(9), range(6), range(7)):
        for channel, start in ((2 * tap, y + tap // 3 - 1), (2 * tap + 1, x + tap % 3 - 1)):
            expected["offset"][:, channel, y, x] *= (
                arguments["offset"][:, channel, y, x] + start != -1
            )
    actual = evaluate(mmcv.modulated_deform_conv2d, convert(arguments, device=target.device))
    assert_same(actual, expected, 1e-5)


@pytest.mark.parametrize("name", BOTH)
def test_the_triton_product(cuda_target, name, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(products, "LEAST_TF32X3_TERMS", 0)
    kernels, shapes = triton.part("products"), []
    multiply = kernels.multiply
    monkeypatch.setattr(
        kernels, "multiply", lambda a, *rest: shapes.append(a.shape) or multiply(a, *rest)
    )
    check_against_oracle(name, cases.of(name, **PROJECTED), cuda_target)
    # Every product but the weight's gradient.
    assert shapes == (
        [(84, 32), (84, 32), (84, 180)] if name == "taconv2d" else [(84, 288), (84, 20)]
    )


@pytest.mark.parametrize(
    "options",
    [
        {"channels": 2},
        {"channels": 75, "offset_groups": 3},
        {"channels": 64, "outs": 8, "size": (1, 2)},
    ],
)
@pytest.mark.parametrize("only", [None, ["weight"]])
def test_channels_last_bfloat16_is_sampled_in_place(cpu_target, options, only):
    arguments = cases.deform_conv2d(**options)
    arguments["input"] = arguments["input"].contiguous(memory_format=torch.channels_last)
    check_against_oracle("deform_conv2d", arguments, cpu_target, torch.bfloat16, only)
