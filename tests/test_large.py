"""Tensors of over 2^31 elements. Only the pages that are touched take memory."""

import pytest
import torch

import cases
import oracles
from comparison import assert_same, convert, evaluate
from fastheads import ops

SIDE, CHANNELS = 8200, 32  # 2.15e9 elements


@pytest.fixture
def maps(target):
    if target.backend == "reference":
        pytest.skip("the reference reads the whole map")
    dtype = torch.float32 if target.backend == "cpu" else torch.float16
    maps = torch.empty(1, SIDE, SIDE, CHANNELS, dtype=dtype, device=target.device).permute(
        0, 3, 1, 2
    )
    maps[:, :, -16:, -16:] = torch.randn(CHANNELS, 16, 16)
    return maps


def check(actual, expected):
    assert_same({"": actual}, {"": expected}, 1e-5 if actual.dtype == torch.float32 else 2e-3)


def test_rois_at_the_far_end(target, maps):
    weight, box = (
        torch.randn(4, CHANNELS, 5).half().float(),
        torch.tensor([[0, 2.5, 3.25, 13, 15.5]]),
    )
    far = (box + torch.tensor([0, *[SIDE - 16] * 4])).to(target.device)
    expected = oracles.roi_align_sr([maps[:, :, -16:, -16:].cpu().float()], box, [1], weight)
    check(ops.roi_align_sr([maps], far, [1], weight.to(target.device)), expected)


def test_samples_at_the_far_end(target, maps):
    weight, offset = (
        torch.randn(4, CHANNELS, 1, 1).half().float(),
        torch.tensor([9.25, 14.5]).view(1, 2, 1, 1),
    )
    expected = oracles.deform_conv2d(
        maps[:, :, -16:, -16:].cpu().float(), offset, weight, stride=16
    )
    far = (offset + SIDE - 16).to(target.device)
    check(ops.deform_conv2d(maps, far, weight.to(target.device), stride=SIDE), expected)


@pytest.mark.parametrize("name", cases.OPS)
def test_strides_of_over_32_bits(name):
    def spread(tensor):
        if tensor.dim() < 2 or len(tensor) < 2:
            return tensor
        strides = (2**31 // (len(tensor) - 1) + 2**20, *tensor.stride()[1:])
        return torch.empty_strided(tensor.shape, strides).copy_(tensor)

    arguments = cases.of(name)
    lead = next(key for key in ("input", "features", "x") if key in arguments)
    far_apart = torch.utils._pytree.tree_map_only(torch.Tensor, spread, arguments[lead])
    actual = evaluate(getattr(ops, name), convert(arguments) | {lead: far_apart})
    assert_same(actual, evaluate(getattr(ops, name), arguments), 0)


def test_a_map_of_over_2_to_the_27_cells(cuda_target):
    side, arguments = 11_600, cases.deform_conv2d(batch=1, channels=8, size=(16, 16), stride=16)
    arguments["offset"] = 8 + arguments["offset"].clamp(-6, 6).mul(8).round() / 8
    arguments["input"] = arguments["input"].half().float()
    maps = torch.empty(1, side, side, 8, dtype=torch.float16).permute(0, 3, 1, 2)
    maps[:, :, -16:, -16:] = arguments["input"]
    far = arguments | {"input": maps, "offset": arguments["offset"] + side - 16, "stride": side}
    actual = ops.deform_conv2d(**convert(far, device=cuda_target.device))
    check(actual, oracles.deform_conv2d(**arguments))
