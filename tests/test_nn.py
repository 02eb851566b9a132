import pytest
import torch
import torch.nn.functional as F
import torchvision

import cases
import oracles
from fastheads import nn

close = torch.testing.assert_close


def test_deform_conv2d_starts_and_runs_as_torchvisions():
    modules = []
    for module in (nn.DeformConv2d, torchvision.ops.DeformConv2d):
        torch.manual_seed(1)
        modules.append(module(6, 4, 3, padding=1, groups=2))
    close(modules[0].state_dict(), modules[1].state_dict())
    arguments = cases.deform_conv2d()
    close(
        *(module(arguments["input"], arguments["offset"], arguments["mask"]) for module in modules)
    )


def test_taconv_starts_as_half_a_convolution_and_its_tasks_part():
    module, x = nn.TaConv(6, 4, stride=2), torch.randn(2, 6, 9, 8)
    for output in module(x):
        close(output, F.conv2d(x, module.weight / 2, module.bias, 2, 1))
    torch.nn.init.normal_(module.conv_offset.weight, std=0.2)
    predicted = module.conv_offset(x)
    tasks = (
        predicted[:, :18],
        predicted[:, 18:27].sigmoid(),
        predicted[:, 27:45],
        predicted[:, 45:].sigmoid(),
    )
    close(module(x), oracles.taconv2d(x, *tasks, module.weight, module.bias, stride=2))


def test_the_poolers():
    arguments = cases.pyramid_roi_align()
    features, rois, strides, gate = arguments.values()
    close(
        nn.RoIAlign(5, 1 / 32, 2, True)(features[0], rois),
        oracles.roi_align(features[0], rois, 5, 1 / 32, 2, True),
    )
    close(
        nn.PyramidRoIAlign(strides)(features, rois, gate=gate),
        oracles.pyramid_roi_align(**arguments),
    )
    sr = nn.RoIAlignSR(8, strides=strides)
    close(sr(features, rois, gate=gate), oracles.roi_align_sr(**arguments, weight=sr.weight))
    assert sr.out_length == 25 and list(sr.state_dict()) == ["weight"]


@pytest.mark.parametrize("extraction_first", [False, True])
def test_egca_is_the_papers_formula(extraction_first):
    features = cases.pyramid_roi_align()["features"]
    module = nn.EGCA((32, 64, 128), extraction_first=extraction_first)
    means = [F.adaptive_avg_pool2d(maps, 1).view(2, 1, 8) for maps in features]
    pairs = zip(means if extraction_first else [sum(means)], module.weight, strict=True)
    logits = sum(F.conv1d(mean, kernel.view(1, 1, 5), padding=2) for mean, kernel in pairs)
    close(module(features), logits[:, 0].sigmoid())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_egca_leaves_out_the_padding(dtype):
    features = [3 + torch.randn(2, 8, 640 // stride, 800 // stride).to(dtype) for stride in (2, 32)]
    module = nn.EGCA((2, 32))
    alone = module([features[0][1:, :, :150, :201], features[1][1:, :, :10, :13]])
    close(module(features, [(640, 800), (300, 401)])[1:], alone, atol=1e-3, rtol=0)


def test_afe_and_ccr():
    x = torch.randn(7, 16)
    afe, ccr = nn.AFE(), nn.CCR(4, None, bias=False)
    close(afe(x), oracles.afe(x, **dict(afe.named_parameters())))
    close(ccr(x, [3, 4]), oracles.ccr(x, ccr.w1, None, None, ccr.w2, None, [3, 4]))
    assert sum(parameter.numel() for parameter in nn.AFE(bias=False).parameters()) == 35


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.DeformConv2d(5, 4, 3, groups=2),
        lambda: nn.AFE(16, 2),
        lambda: nn.EGCA(kernel_size=4),
    ],
)
def test_bad_options_are_refused(build):
    with pytest.raises(ValueError, match="must be"):
        build()
