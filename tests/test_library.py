"""The ops as torch.library ops, and the errors that they raise."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

import cases
import targets
from comparison import assert_same, convert, evaluate, incoming_gradient, with_leaves
from fastheads import ops
from fastheads.core import torch_private

DEVICES = ["cpu", pytest.param("cuda", marks=targets.needs_gpu)]
every_op = pytest.mark.parametrize("name", cases.OPS)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "fastheads":
            self.calls.append((op, args))
        return op(*args, **(kwargs or {}))


@every_op
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_opcheck(name, device, layout):
    arguments = torch.utils._pytree.tree_map_only(
        torch.Tensor,
        lambda t: t.contiguous(memory_format=layout) if t.dim() == 4 else t,
        convert(cases.of(name), device=device),
    )
    with Recorder() as recorder:
        evaluate(getattr(ops, name), arguments)
    (forward, forward_args), (backward, backward_args) = recorder.calls
    assert (forward.name(), backward.name()) == (
        f"fastheads::{name}",
        f"fastheads::{name}_backward",
    )
    torch.library.opcheck(forward, forward_args)
    detached = torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, backward_args)
    torch.library.opcheck(backward, detached)


@every_op
def test_meta_tensors_give_shapes(name):
    arguments = cases.of(name)
    real, meta = (
        evaluate(getattr(ops, name), convert(arguments, device=d)) for d in ("cpu", "meta")
    )
    assert {key: value.shape for key, value in meta.items()} == {
        k: v.shape for k, v in real.items()
    }


@every_op
def test_a_second_derivative_fails_by_name(name):
    arguments, leaves = with_leaves(cases.of(name))
    output = getattr(ops, name)(**arguments)[0]
    (grad,) = torch.autograd.grad(
        output.square().sum(), next(iter(leaves.values())), create_graph=True
    )
    with pytest.raises(RuntimeError, match=f"{name} has no second derivative"):
        grad.sum().backward()


def test_boxes_that_require_a_gradient_get_none():
    arguments = cases.roi_align()
    arguments["boxes"].requires_grad_()
    ops.roi_align(**arguments).sum().backward()
    assert arguments["boxes"].grad is None


@every_op
def test_inputs_are_left_unchanged(name):
    arguments, leaves = with_leaves(cases.of(name))
    before = {key: leaf.detach().clone() for key, leaf in leaves.items()}
    evaluate(getattr(ops, name), arguments)
    assert_same({key: leaf.detach() for key, leaf in leaves.items()}, before, 0)


def tensor_arguments():
    for name in cases.OPS:
        arguments = cases.of(name) | ({"levels": torch.zeros(7).long()} if "sr" in name else {})
        for key, value in arguments.items():
            if torch.is_tensor(value):
                yield pytest.param(name, arguments, key, id=f"{name}-{key}")


@pytest.mark.parametrize(("name", "arguments", "key"), list(tensor_arguments()))
def test_a_bad_tensor_is_named(name, arguments, key):
    value = arguments[key]
    wrong_dtype = value.float() if key == "levels" else value.long()
    faults = [(value[None], "must have shape"), (wrong_dtype, "must have dtype")]
    faults.append((value.to_sparse(), "must be a dense tensor"))
    if key not in ("input", "x"):
        faults.append((value.to("cuda" if targets.HAS_GPU else "meta"), "is on (meta|cuda)"))
    for bad, message in faults:
        with pytest.raises(RuntimeError, match=f"^{key} {message}"):
            getattr(ops, name)(**arguments | {key: bad})


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("deform_conv2d", {"offset": torch.zeros(2, 17, 6, 7)}, "the shape of the offset"),
        ("deform_conv2d", {"offset": torch.zeros(2, 72, 6, 7)}, "the shape of the offset"),
        ("deform_conv2d", {"offset": torch.zeros(2, 18, 6, 6)}, r"offset must have shape .*6, 7\]"),
        ("deform_conv2d", {"offset": torch.zeros(2, 18, 6, 7).double()}, "offset must have dtype"),
        ("deform_conv2d", {"mask": torch.zeros(2, 8, 6, 7)}, r"mask.shape\[1\] is not valid"),
        ("deform_conv2d", {"weight": torch.zeros(4, 4, 3, 3)}, r"weight.shape\[1\] is 4"),
        ("deform_conv2d", {"weight": torch.zeros(4, 2, 3, 3)}, r"weight.shape\[0\] is 4"),
        ("deform_conv2d", {"weight": torch.zeros(4, 6, 3, 3).half()}, "weight must have dtype"),
        ("deform_conv2d", {"stride": 0}, "stride must be from 1"),
        ("deform_conv2d", {"padding": (1, -1)}, "padding must be from 0"),
        ("deform_conv2d", {"dilation": (1, 1, 1)}, "dilation must be an int or a pair"),
        ("deform_conv2d", {"dilation": 9}, "input of size .* is too small"),
        ("taconv2d", {"offset_reg": torch.zeros(2, 36, 6, 7)}, "offset_reg must have shape"),
        ("roi_align", {"boxes": torch.zeros(3, 4)}, r"boxes must have shape \[R, 5\]"),
        ("roi_align", {"boxes": [torch.zeros(3, 5)]}, r"boxes\[0\] must be"),
        ("roi_align", {"input": torch.zeros(2, 5, 0, 4)}, "height and width of input"),
        ("roi_align", {"output_size": 0}, "output_size must be from 1"),
        ("roi_align", {"sampling_ratio": 10**6}, "sampling_ratio must be from"),
        ("roi_align", {"spatial_scale": float("nan")}, "spatial_scale of input"),
        ("pyramid_roi_align", {"strides": (4, 8)}, "strides has 2 entries, but features has 3"),
        ("pyramid_roi_align", {"strides": (4, 0, 8)}, "strides must be positive"),
        ("pyramid_roi_align", {"features": torch.zeros(2, 8, 4, 4)}, "features must be a list"),
        ("pyramid_roi_align", {"features": [], "strides": []}, "number of features"),
        (
            "pyramid_roi_align",
            {"features": [torch.zeros(2, c, 4, 4) for c in (8, 8, 4)]},
            r"features\[2\] must have shape",
        ),
        ("roi_align_sr", {"weight": torch.zeros(6, 8, 60)}, "kernel size of weight"),
        ("afe", {"eca": torch.zeros(2)}, "eca must have an odd length"),
        ("afe", {"w2": torch.zeros(5)}, r"w2 must have shape \[4\]"),
        ("ccr", {"counts": [2.5, 3.5]}, "counts must have dtype"),
    ],
)
def test_a_bad_argument_is_named(name, change, message):
    with pytest.raises(RuntimeError, match=message):
        getattr(ops, name)(**cases.of(name) | change)


@every_op
@pytest.mark.parametrize("how", ["jvp", "jacfwd", "dual"])
def test_a_forward_mode_derivative_fails_by_name(name, how):
    arguments = cases.of(name)
    key = next(key for key in ("weight", "gate", "input", "x") if key in arguments)

    def function(value):
        return getattr(ops, name)(**arguments | {key: value})

    value = arguments[key]
    function(value)  # a call of the same kind has a plan by now
    with pytest.raises(RuntimeError, match=f"{name} has no forward-mode derivative"):
        if how == "dual":
            with forward_ad.dual_level():
                function(forward_ad.make_dual(value, value))
        else:
            torch.func.jvp(function, (value,), (value,)) if how == "jvp" else torch.func.jacfwd(
                function
            )(value)


def test_forward_mode_passes_by_an_op_that_gets_no_tangent():
    arguments = cases.afe()
    _, tangent = torch.func.jvp(
        lambda s: s * ops.afe(**arguments), (torch.ones(()),), (torch.ones(()),)
    )
    assert torch.equal(tangent, ops.afe(**arguments))


@pytest.mark.parametrize("name", ["roi_align", "pyramid_roi_align"])
def test_pooling_saves_no_features_unless_it_reads_them(name):
    arguments = cases.of(name, **{"gate": False} if "pyramid" in name else {})
    expected = evaluate(getattr(ops, name), arguments)
    arguments, leaves = with_leaves(arguments)
    maps = [leaf * 1 for leaf in leaves.values()]
    output = getattr(ops, name)(
        **arguments | ({"features": maps} if len(maps) > 1 else {"input": maps[0]})
    )
    for level in maps:
        level.relu_()
    output.backward(incoming_gradient(output, 0))
    assert all(torch.equal(leaf.grad, expected[key]) for key, leaf in leaves.items())


@every_op
def test_a_planned_call_is_still_seen_by_modes_and_the_profiler(name):
    arguments = cases.of(name)
    expected = evaluate(getattr(ops, name), arguments)
    assert_same(evaluate(getattr(ops, name), arguments), expected, 0)
    with Recorder() as recorder:
        assert_same(evaluate(getattr(ops, name), arguments), expected, 0)
    with torch.profiler.profile() as profile:
        evaluate(getattr(ops, name), arguments)
    assert len(recorder.calls) == 2
    assert {op.name() for op, _ in recorder.calls} <= {event.name for event in profile.events()}


def test_a_plan_does_not_serve_a_call_that_differs():
    arguments = cases.afe()
    ops.afe(**arguments)
    with pytest.raises(RuntimeError, match="w1 must have dtype"):
        ops.afe(**arguments | {"w1": arguments["w1"].double()})
    pairs = torch.view_as_complex(torch.randn(6, 16, 2))
    ops.afe(**arguments | {"x": pairs.imag})
    negated = ops.afe(**arguments | {"x": pairs.conj().imag})  # the same memory, with a sign bit
    assert torch.equal(negated, ops.afe(**arguments | {"x": -pairs.imag}))


def test_the_fast_path_is_in_use_with_this_torch():
    assert (torch_private.dispatch is None) == bool(os.environ.get("FASTHEADS_TEST_PUBLIC"))


def test_all_of_this_holds_when_a_private_name_of_torch_has_moved():
    tests = Path(__file__).parent
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-qx",
        "-k",
        "not has_moved and not inductor and not onnx",
    ]
    files = [tests / "test_library.py", tests / "test_torch_stack.py"]
    environment = os.environ | {"FASTHEADS_TEST_PUBLIC": "1"}
    result = subprocess.run([*command, *files], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:]
