"""Runs an op and its oracle on the same arguments, and compares values and gradients."""

import torch
from torch.utils._pytree import tree_flatten_with_path, tree_map

import oracles
from fastheads import ops

LIMITS = {torch.float64: 1e-10, torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}
DTYPES = list(LIMITS)
CONSTANTS = ("rois", "boxes", "levels", "counts")


def convert(arguments, dtype=None, device=None, boxes_too=False):
    """Boxes keep their dtype unless `boxes_too`."""

    def of(name):
        def change(value):
            if not isinstance(value, torch.Tensor):
                return value
            cast = value.is_floating_point() and (boxes_too or name not in CONSTANTS)
            return value.to(device=device, dtype=dtype if cast else None)

        return change

    return {name: tree_map(of(name), value) for name, value in arguments.items()}


def as_tuple(outputs):
    return outputs if isinstance(outputs, tuple) else (outputs,)


def with_leaves(arguments, only=None):
    """The arguments with fresh leaves in place of the differentiable tensors, and those by name."""
    arguments, leaves = dict(arguments), {}
    for name, value in arguments.items():
        if name in CONSTANTS:
            continue
        arguments[name] = tree_map(lambda v: v.detach() if torch.is_tensor(v) else v, value)
        for path, leaf in tree_flatten_with_path(arguments[name])[0]:
            label = name + "".join(map(str, path))
            if torch.is_tensor(leaf) and (only is None or label in only):
                leaves[label] = leaf.requires_grad_()
    return arguments, leaves


def incoming_gradient(output, index):
    """The same for every dtype and layout: these values are exact in bfloat16."""
    generator = torch.Generator().manual_seed(index)
    return torch.randn(output.shape, generator=generator).bfloat16().to(output)


def evaluate(function, arguments, only=None, gradient=incoming_gradient):
    """Every output and gradient, by name."""
    arguments, leaves = with_leaves(arguments, only)
    outputs = as_tuple(function(**arguments))
    pairs = [(out, gradient(out, index)) for index, out in enumerate(outputs) if out.requires_grad]
    differentiable, incoming = zip(*pairs, strict=True)
    grads = torch.autograd.grad(differentiable, list(leaves.values()), incoming)
    results = {f"output {index}": output.detach() for index, output in enumerate(outputs)}
    return results | dict(zip(leaves, grads, strict=True))


def relative_error(actual, expected):
    assert actual.shape == expected.shape
    if expected.numel() == 0:
        return 0.0
    difference = (actual.cpu().double() - expected.cpu().double()).abs().max()
    return (difference / expected.abs().max().clamp(min=1e-30).item()).item()


def assert_same(actual, expected, limit):
    assert actual.keys() == expected.keys()
    for name in expected:
        error = relative_error(actual[name], expected[name])
        assert error <= limit, f"{name}: {error:.2e}"


def check_against_oracle(
    name, arguments, target, dtype=None, only=None, restride=lambda value: value
):
    """With `dtype`, the arguments are rounded to it first. The oracle works in float64."""
    arguments = convert(arguments, dtype)
    given = tree_map(restride, convert(arguments, device=target.device))
    actual = evaluate(
        getattr(ops, name), given, only, lambda *output: restride(incoming_gradient(*output))
    )
    oracle = getattr(oracles, name)
    expected = evaluate(oracle, convert(arguments, torch.float64, boxes_too=True), only)
    dtype = actual["output 0"].dtype
    limits = dict.fromkeys(expected, LIMITS[dtype])
    if dtype == torch.float32:
        peer = evaluate(oracle, convert(arguments, dtype), only)
        limits = {key: max(1e-5, 2 * relative_error(peer[key], expected[key])) for key in limits}
    for key, limit in limits.items():
        error = relative_error(actual[key], expected[key])
        assert error <= limit, f"{key}: {error:.2e} is over {limit:.2e}"
    return actual
