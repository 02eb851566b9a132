"""Products in bfloat16, on processors that have them."""

import pytest
import torch

import cases
import targets
from comparison import assert_same, check_against_oracle, convert, evaluate
from fastheads import ops
from fastheads.backends import cpu

CASES = [
    ("deform_conv2d", {"channels": 37, "outs": 45, "size": (9, 13)}),
    ("deform_conv2d", {"channels": 160, "outs": 70, "groups": 2, "kernel": (3, 1), "size": (5, 7)}),
    ("deform_conv2d", {"channels": 32, "outs": 290, "kernel": 1, "padding": 0}),
    ("taconv2d", {"channels": 33, "outs": 40}),
    ("taconv2d", {"channels": 354, "outs": 32, "kernel": (1, 2)}),
    ("roi_align_sr", {"channels": 64, "outs": 33, "count": 30}),
    ("roi_align_sr", {"channels": 35, "outs": 48, "count": 30, "kernel": 3, "stride": 1}),
]
every_case = pytest.mark.parametrize(("name", "options"), CASES)


@pytest.fixture(params=["avx512_bf16"], ids=["cpu-avx512_bf16"])
def target(request, monkeypatch):
    if request.param not in cpu.load().module.instruction_sets:
        pytest.skip("this processor has no AVX512-BF16")
    target = targets.Target("cpu", instruction_set=request.param)
    with target.activate(monkeypatch):
        yield target


@every_case
def test_accuracy_and_the_same_bits_on_any_number_of_threads(
    target, name, options, threads, monkeypatch
):
    arguments = convert(cases.of(name, **options), torch.bfloat16)
    if "input" in arguments and options["channels"] % 2:  # which is then sampled in place
        arguments["input"] = arguments["input"].contiguous(memory_format=torch.channels_last)
    threads(1)
    rounded = check_against_oracle(name, arguments, target)
    threads(3)
    assert_same(evaluate(getattr(ops, name), arguments), rounded, 0)
    monkeypatch.setattr(cpu, "instruction_set", lambda: "avx512")
    exact = check_against_oracle(name, arguments, target)
    assert not torch.equal(exact["weight"], rounded["weight"])


def test_sr_on_features_that_are_all_positive(target):
    """Toom-Cook's sums of such values cancel the most."""
    arguments = cases.roi_align_sr(channels=128, outs=64, count=30)
    arguments["features"] = [maps.relu() + 3 for maps in arguments["features"]]
    check_against_oracle("roi_align_sr", arguments, target, torch.bfloat16)


@pytest.mark.parametrize("name", ["deform_conv2d", "taconv2d"])
def test_a_nan_offset_stays_at_its_position(target, name):
    arguments = convert(cases.of(name, channels=33, outs=40), torch.bfloat16)
    arguments["offset" if "offset" in arguments else "offset_cls"][1, 17, 2, 3] = torch.nan
    lost = evaluate(getattr(ops, name), arguments)["output 0"].isnan()
    assert lost[1, :, 2, 3].all() and lost.sum() == 40
