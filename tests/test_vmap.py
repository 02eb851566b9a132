"""The ops under torch's two kinds of `vmap`."""

import pytest
import torch
from torch.utils._pytree import tree_map

import cases
import oracles
from comparison import as_tuple, convert, with_leaves
from fastheads import ops

close = torch.testing.assert_close
every_op = pytest.mark.parametrize("name", cases.OPS)


def in_float64(name, **options):
    return convert(cases.of(name, **options), torch.float64, boxes_too=True)


def pull_back(function, arguments):
    """The outputs, and a function from their gradients to those of every operand."""
    arguments, leaves = with_leaves(arguments)
    outputs = as_tuple(function(**arguments))
    return outputs, lambda grads, **options: torch.autograd.grad(
        outputs, list(leaves.values()), grads, retain_graph=True, **options
    )


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in cases.OPS),
        ("roi_align_sr", {"strides": [2**i for i in range(4, 12)]}),
    ],
)
def test_batched_gradients(name, options):
    arguments = in_float64(name, **options)
    outputs, ours = pull_back(getattr(ops, name), arguments)
    _, theirs = pull_back(getattr(oracles, name), arguments)
    batches = [torch.randn(3, *output.shape).double() for output in outputs]
    samples = [theirs(grads) for grads in zip(*batches, strict=True)]
    expected = tuple(map(torch.stack, zip(*samples, strict=True)))
    close(ours(batches, is_grads_batched=True), expected)
    close(torch.func.vmap(ours)(batches), expected)


@every_op
def test_vmap_over_the_features(name):
    arguments = in_float64(name)
    key = next(key for key in ("features", "input", "x") if key in arguments)
    batch = tree_map(lambda t: torch.randn(*t.shape, 2).double().requires_grad_(), arguments[key])
    actual = as_tuple(
        torch.func.vmap(lambda value: getattr(ops, name)(**arguments | {key: value}), -1)(batch)
    )
    samples = [tree_map(lambda t, i=i: t[..., i], batch) for i in (0, 1)]
    outputs = [as_tuple(getattr(oracles, name)(**arguments | {key: value})) for value in samples]
    expected = tuple(map(torch.stack, zip(*outputs, strict=True)))
    close(actual, expected)
    close(*(torch.autograd.grad(y[0].sin().sum(), batch) for y in (actual, expected)))


def test_vmap_over_one_level_and_the_rois():
    (fine, *coarse), rois, strides, _ = in_float64("pyramid_roi_align").values()
    batch = torch.stack([fine, -fine]), torch.stack([rois, rois.flip(0)])
    actual = torch.func.vmap(lambda f, r: ops.pyramid_roi_align([f, *coarse], r, strides))(*batch)
    for output, maps, boxes in zip(actual, *batch, strict=True):
        close(output, oracles.pyramid_roi_align([maps, *coarse], boxes, strides))
