import pytest
import torch

import cases
import oracles
from comparison import DTYPES, check_against_oracle, convert, evaluate, relative_error
from fastheads import ops

BOTH = ["afe", "ccr"]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", BOTH)
def test_matches_the_papers_form(pointwise_target, name, dtype):
    pointwise_target.skip_unless_runs(dtype)
    results = check_against_oracle(
        name, cases.of(name, width=25, units=16), pointwise_target, dtype
    )
    assert results["output 0"].is_contiguous()


@pytest.mark.parametrize(
    ("name", "options"),
    [("afe", {"rows": 2, "width": 2500}), ("ccr", {"counts": (1300, 1), "width": 3})],
)
def test_pools_longer_than_a_tile(pointwise_target, name, options):
    check_against_oracle(name, cases.of(name, **options), pointwise_target)


@pytest.mark.parametrize("name", BOTH)
def test_units_with_zero_or_tiny_weights(pointwise_target, name):
    arguments = cases.of(name, units=7)
    arguments["w1"] = torch.tensor([0, 0, 0, 1e-30, -1e-12, 1e-6, -2])
    arguments["b1"] = torch.tensor([0.5, -0.5, 0, 0.3, 0.7, -0.9, 0])
    check_against_oracle(name, arguments, pointwise_target)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32], ids=str)
def test_counts_may_be_a_tensor(pointwise_target, dtype):
    arguments = cases.ccr(counts=(0, 3, 0, 0, 1, 5, 0))
    arguments["counts"] = torch.tensor(arguments["counts"], dtype=dtype)
    check_against_oracle("ccr", arguments, pointwise_target)


@pytest.mark.parametrize("counts", [(2, 3), (4, 3), (7, -1), ()])
def test_wrong_counts_on_the_host_are_refused(pointwise_target, counts):
    arguments = convert(cases.ccr(), device=pointwise_target.device)
    with pytest.raises(RuntimeError, match="counts must be non-negative and sum to the 6 rows"):
        ops.ccr(**arguments | {"counts": counts})


@pytest.mark.parametrize("counts", [(2, 3), (4, 3), (7, -1), ()])
def test_wrong_counts_on_a_gpu_make_every_row_nan(triton_target, counts):
    from fastheads.backends import triton
    from fastheads.families.gated_pointwise import GatedPointwiseCall

    arguments = cases.ccr() | {"counts": torch.tensor(counts, dtype=torch.int64)}
    call = GatedPointwiseCall(**convert(arguments, device=triton_target.device), pool_dim=0)
    output = torch.zeros_like(call.x)
    triton.forward(call, [output])
    assert output.isnan().all()


@pytest.mark.parametrize("nan", [torch.nan, -torch.nan])
def test_a_nan_spreads_only_through_its_own_pool(pointwise_target, nan):
    arguments = convert(cases.afe(), device=pointwise_target.device)
    arguments["x"][3, 5] = nan
    along_row, down_column = torch.zeros(2, 6, 16, dtype=torch.bool)
    along_row[3], down_column[2:, 5] = True, True
    assert torch.equal(ops.afe(**arguments).isnan().cpu(), along_row)
    assert torch.equal(ops.ccr(**arguments, counts=[2, 4]).isnan().cpu(), down_column)


@pytest.mark.parametrize("parameter", ["w1", "b1", "eca", "w2", "b2"])
def test_a_nan_parameter_reaches_the_output(pointwise_target, parameter):
    arguments = convert(cases.afe(), device=pointwise_target.device)
    arguments[parameter][0] = torch.nan
    assert ops.afe(**arguments).isnan().all()


def test_a_dead_unit_gets_exactly_zero_gradients(pointwise_target):
    arguments = convert(cases.afe(), device=pointwise_target.device)
    arguments["b1"][1] = -100
    results = evaluate(ops.afe, arguments)
    assert [results[key][1] for key in ("w1", "b1", "w2")] == [0, 0, 0]


@pytest.mark.parametrize(
    "change",
    [
        {"b1": [-6e4, 1, -3e4, 0]},
        {"w1": [-6e4, 1, 2, 3], "eca": [9, -9, 9]},
        {"w2": [6e4, 0, 0, 0], "b1": [-99, 0, 0, 0]},
    ],
    ids=["bias", "weight", "gain"],
)
def test_large_units_that_are_off_cost_half_rows_no_accuracy(pointwise_target, change):
    arguments = cases.afe(width=25) | {
        key: torch.tensor(value).float() for key, value in change.items()
    }
    arguments["x"] = arguments["x"].abs()
    arguments = convert(arguments, torch.float16)
    actual = ops.afe(**convert(arguments, device=pointwise_target.device))
    assert relative_error(actual, oracles.afe(**convert(arguments, torch.float64))) < 1e-3


@pytest.mark.parametrize(
    "options", [{"taps": 0, "bias": False}, {"taps": 5, "units": 2}, {"width": 1}]
)
def test_half_rows_of_any_layer(pointwise_target, options):
    check_against_oracle("afe", cases.afe(**options), pointwise_target, torch.float16)


def test_an_infinity_in_a_half_row_that_switches_every_unit_off(triton_target):
    arguments = convert(cases.afe(), torch.float16)
    arguments["w1"], arguments["x"][2, 3] = arguments["w1"].abs(), -torch.inf
    actual = ops.afe(**convert(arguments, device=triton_target.device))
    expected = oracles.afe(**convert(arguments, torch.float64))
    torch.testing.assert_close(actual.cpu().double(), expected, rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("name", BOTH)
def test_a_large_unit_that_is_off_costs_float32_no_accuracy(cpu_target, name):
    arguments = cases.of(name, width=300)
    arguments["b1"][0], arguments["w2"][0] = -3000, 50
    check_against_oracle(name, arguments, cpu_target)
