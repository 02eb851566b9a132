"""The rules that hold for every op, on every back end."""

import pytest
import torch

import cases
import oracles
import targets
from comparison import (
    as_tuple,
    assert_same,
    check_against_oracle,
    convert,
    evaluate,
    incoming_gradient,
    with_leaves,
)
from fastheads import ops, reference
from fastheads.ops.library import OPERATORS

EVERYWHERE = [
    pytest.param(name, target, id=f"{name}-{target}")
    for name in cases.OPS
    for target in targets.available(["cpu", "reference", "cuda", "triton"])
    if target.backend in ("reference", *OPERATORS[name].family.backends)
]


@pytest.fixture
def where(request, monkeypatch):
    with request.param.activate(monkeypatch):
        yield request.param


everywhere = pytest.mark.parametrize(("name", "where"), EVERYWHERE, indirect=["where"])


@everywhere
@pytest.mark.parametrize("seed", range(24))
def test_odd_shapes_and_strides(name, where, seed):
    if where.is_slow and seed >= 4:
        pytest.skip("slow emulation takes the first seeds only")
    arguments, rng = cases.draw(name, seed, small=where.backend == "triton")
    check_against_oracle(name, arguments, where)
    check_against_oracle(name, arguments, where, restride=lambda value: cases.restride(value, rng))


@everywhere
def test_an_expanded_incoming_gradient(name, where):
    def expanded(output, index):
        return output.new_ones(()).expand_as(output)

    arguments = cases.of(name)
    actual = evaluate(
        getattr(ops, name), convert(arguments, device=where.device), gradient=expanded
    )
    assert_same(actual, evaluate(getattr(oracles, name), arguments, gradient=expanded), 2e-5)


@everywhere
def test_each_gradient_can_be_asked_for_alone(name, where):
    arguments = cases.of(name, **{"channels": 32, "outs": 16} if name == "taconv2d" else {})
    for leaf in with_leaves(arguments)[1]:
        check_against_oracle(name, arguments, where, only=[leaf])


@everywhere
def test_gradcheck(name, where):
    arguments = convert(cases.of(name), torch.float64, where.device)
    arguments, leaves = with_leaves(arguments)
    assert torch.autograd.gradcheck(
        lambda *tensors: getattr(ops, name)(**substitute(arguments, leaves, tensors)),
        list(leaves.values()),
        fast_mode=True,
        nondet_tol=1e-12 if where.device == "cuda" and name == "roi_align_sr" else 0,  # cuDNN
    )


def substitute(arguments, leaves, tensors):
    by_identity = {id(leaf): tensor for leaf, tensor in zip(leaves.values(), tensors, strict=True)}
    return torch.utils._pytree.tree_map(lambda value: by_identity.get(id(value), value), arguments)


@everywhere
def test_no_rois_or_an_empty_batch(name, where):
    options = {"afe": {"rows": 0}, "ccr": {"counts": (0, 0)}}.get(name, {"batch": 0})
    variants = [options] if "roi" not in name else [{"count": 0}, {"count": 0, "batch": 0}]
    for variant in variants:
        results = evaluate(
            getattr(ops, name), convert(cases.of(name, **variant), device=where.device)
        )
        assert len(results["output 0"]) == 0
        assert not any(value.any() for value in results.values())


@everywhere
@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_a_non_finite_gradient_stays_non_finite(name, where, value):
    if where.is_slow and value != value:
        pytest.skip("the interpreter takes only the infinity")

    def spoiled(output, index):
        gradient = incoming_gradient(output, index)
        gradient[(0, 0, *[size // 2 for size in output.shape[2:]])] = value
        return gradient

    arguments = cases.of(name, **{"spread": 0.3} if "conv" in name else {})
    if "roi" in name:
        arguments["boxes" if name == "roi_align" else "rois"][0, 1:] = torch.tensor([2, 2, 20, 20])
    results = evaluate(
        getattr(ops, name), convert(arguments, device=where.device), gradient=spoiled
    )
    for key in {"input", "features[0]", "x", "weight", "bias", "gate", "w2"} & results.keys():
        assert not results[key].isfinite().all(), key


@everywhere
@pytest.mark.parametrize("scale", [1e-20, 1, 1e20])
def test_gradients_are_right_and_repeatable(name, where, scale, deterministic):
    if where == targets.Target("reference", "cuda"):
        pytest.skip("that depends on torch's own kernels")
    if where.is_slow and scale != 1:
        pytest.skip("the interpreter takes one scale")

    def scaled(output, index):
        return scale * incoming_gradient(output, index)

    arguments = cases.of(name, **{"channels": 32} if name == "taconv2d" else {})
    on_device = convert(arguments, device=where.device)
    first, second = (evaluate(getattr(ops, name), on_device, gradient=scaled) for _ in range(2))
    assert_same(first, second, 0)
    exact = convert(arguments, torch.float64, boxes_too=True)
    assert_same(first, evaluate(getattr(oracles, name), exact, gradient=scaled), 1e-5)


@everywhere
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast_narrows_the_features_alone(name, where, dtype):
    where.skip_unless_runs(dtype)
    arguments = convert(cases.of(name), device=where.device)
    lead = next(key for key in ("input", "features", "x") if key in arguments)
    expected = as_tuple(getattr(ops, name)(**arguments | convert({lead: arguments[lead]}, dtype)))
    with torch.autocast(where.device, dtype):
        actual = evaluate(getattr(ops, name), arguments)
        plain = as_tuple(getattr(reference, name)(**arguments))
    assert actual["output 0"].dtype == plain[0].dtype == dtype
    assert torch.equal(actual["output 0"], expected[0])
    assert all(value.dtype == torch.float32 for key, value in actual.items() if "output" not in key)


@pytest.mark.parametrize("name", cases.OPS)
@pytest.mark.parametrize("seed", range(4))
def test_the_reference_functions_themselves(name, seed):
    arguments = convert(cases.draw(name, seed)[0], torch.float64, boxes_too=True)
    actual = evaluate(getattr(reference, name), arguments)
    assert_same(actual, evaluate(getattr(oracles, name), arguments), 1e-10)
