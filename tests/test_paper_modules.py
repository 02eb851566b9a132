"""CODHHead, MF3M and FFAD against the papers' graphs, written out with the oracles."""

import pytest
import torch
import torch.nn.functional as F

import cases
import oracles
from fastheads import nn


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def head_inputs():
    features, rois, _, _ = cases.pyramid_roi_align(count=9).values()
    return features, rois[rois[:, 0].argsort(stable=True)]


def small_head(**options):
    return nn.CODHHead(8, (32, 64, 128), 16, **options)


def test_the_head_is_the_papers_pipeline():
    head, (features, rois) = small_head(beta=0.5), head_inputs()
    counts = rois[:, 0].long().bincount().tolist()
    x = oracles.roi_align_sr(
        features, rois, head.strides, head.pool.weight, gate=head.egca(features)
    )
    x = head.fc1(head.cr(x).flatten(1)).relu()
    x = head.fc2(oracles.afe(x, **dict(head.before_fc2[0][0].named_parameters()))).relu()
    expected = oracles.ccr(x, **dict(head.after_fc2[0][0].named_parameters()), counts=counts)
    close(head(features, rois, counts=counts), (expected, expected))
    shuffle = torch.randperm(9)
    close(head(features, rois[shuffle])[0], expected[shuffle])
    head.ccr_pool = "batch"
    close(head(features, rois)[0], oracles.ccr(x, **dict(head.after_fc2[0][0].named_parameters())))


def layout(steps):
    return [[type(block).__name__ for block in step] for step in steps]


@pytest.mark.parametrize(
    ("placement", "before", "after"),
    [
        ("FC2-AFE-CCR", [], [["AFE"], ["CCR"]]),
        ("CCR-AFE-FC2", [["CCR"], ["AFE"]], []),
        ("FC2-{AFE,CCR}", [], [["AFE", "CCR"]]),
        ("FC2-{CCR_cls,AFE_reg}", [], [["CCR", "AFE"]]),
        ("AFE\N{MULTIPLICATION SIGN}2-FC2-CCRx2", [["AFE"], ["AFE"]], [["CCR"], ["CCR"]]),
        ("{AFE,AFE}-FC2-{CCR, CCR}", [["AFE", "AFE"]], [["CCR", "CCR"]]),
    ],
)
def test_placements(placement, before, after):
    head = small_head(placement=placement)
    assert (layout(head.before_fc2), layout(head.after_fc2)) == (before, after)
    cls, reg = head(*head_inputs())
    assert torch.equal(cls, reg) == ("_" not in placement)


def test_parallel_blocks_sum_or_take_a_task_each():
    x = torch.randn(4, 16)
    step = small_head(placement="FC2-{AFE,CCR}").after_fc2[0]
    close(step(x, None)[0], step[0](x) + step[1](x))
    step = small_head(placement="FC2-{AFE_reg,CCR_cls}").after_fc2[0]
    close(step(x, None), (step[1](x), step[0](x)))


@pytest.mark.parametrize(
    "placement", ["AFE", "FC2-FC2", "{AFE_cls,CCR_reg}-FC2", "FC2-{AFE_cls,CCR_cls}", "FC2-SE"]
)
def test_a_bad_placement(placement):
    with pytest.raises(ValueError, match="placement must be like"):
        small_head(placement=placement)


@pytest.mark.parametrize(
    "options",
    [
        *({"alpha": alpha} for alpha in (4, 3, 2, None)),
        *({"reduction": kind} for kind in ("conv3x3", "depthwise", "roi_align")),
        *({"block": kind} for kind in ("conv3x3", "inverted")),
        {"extraction_first": True, "expansion": 8, "eca_kernel_size": None, "bias": False},
    ],
    ids=str,
)
@pytest.mark.parametrize("count", [0, 1, 9])
def test_ablations_train_with_any_roi_count(options, count):
    head, (features, rois) = small_head(**options), head_inputs()
    output = head(features, rois[:count])[0]
    assert output.shape == (count, 16)
    assert all(
        grad.isfinite().all() for grad in torch.autograd.grad(output.sum(), list(head.parameters()))
    )


def test_a_3x3_block_with_only_centre_taps_is_the_pointwise_one():
    block, x = small_head(block="conv3x3").after_fc2[0][0], torch.randn(7, 16)
    first, last = block.expand[0], block.squeeze
    with torch.no_grad():
        for conv in (first, last):
            conv.weight *= F.pad(torch.ones(1, 1), [1] * 4)
    parameters = (
        first.weight.sum((1, 2, 3)),
        first.bias,
        block.eca.weight[0, 0],
        last.weight.sum((0, 2, 3)),
        last.bias,
    )
    close(block(x, [5, 2]), oracles.ccr(x, *parameters, [5, 2]))


def subnetwork(module, xs, resample):
    def fuse(fusion, *pair):
        gates = [
            F.conv2d(x, g.weight[..., None, None], g.bias)
            for g, x in zip(fusion.gates, pair, strict=True)
        ]
        return sum(x * gate.sigmoid() for x, gate in zip(pair, gates, strict=True))

    def deform(layer, x):
        predicted = layer.conv_offset(x)
        return oracles.deform_conv2d(
            x,
            predicted[:, :18],
            layer.weight,
            layer.bias,
            padding=1,
            mask=predicted[:, 18:].sigmoid(),
        )

    a, t = [xs[0]], [xs[0]]
    for i, x in enumerate(xs[1:]):
        a.append(deform(module.deform[i], fuse(module.first[i], x, resample(a[-1], x))))
        t.append(fuse(module.second[i], a[-1], resample(t[-1], x)))
    return t


def test_mf3m_is_the_papers_graph():
    module = nn.MF3M(6, 3)
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    xs = [torch.randn(2, 6, *size) for size in ((13, 10), (7, 5), (4, 3))]
    t = subnetwork(module.fine_to_coarse, xs, lambda x, _: F.max_pool2d(x, 3, 2, 1))
    u = subnetwork(
        module.coarse_to_fine,
        xs[::-1],
        lambda x, like: F.interpolate(x, like.shape[2:], mode="bilinear"),
    )
    close(
        module(xs), [merge(torch.cat([t[i], u[2 - i]], 1)) for i, merge in enumerate(module.merge)]
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"flows": 3},
        {"gates": False},
        {"taconv": False},
        *({"deform_after": node} for node in (1, 3, None)),
    ],
    ids=str,
)
def test_ffad_ablations_use_all_their_parameters(options):
    neck = nn.FFAD([4, 5, 6], 8, **options)
    features = [torch.randn(1, 4 + i, 20 >> i, 28 >> i) for i in range(3)]
    cls, reg = neck(features)
    assert [maps.shape[1:] for maps in reg] == [
        (8, 20, 28),
        (8, 10, 14),
        (8, 5, 7),
        (8, 3, 4),
        (8, 2, 2),
    ]
    grads = torch.autograd.grad(
        sum(maps.square().sum() for maps in cls + reg), list(neck.parameters())
    )
    assert all(grad.any() for grad in grads)
