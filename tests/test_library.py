"""The ops as torch.library ops, and the errors that they raise."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import cases
import targets
from comparison import assert_same, convert, evaluate, with_leaves
from fastheads import ops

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
