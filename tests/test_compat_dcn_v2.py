"""The DCNv2 front end, against torchvision's op and on stand-ins for the extension's classes."""

import pickle
import sys
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import cases
import fastheads
import oracles
from comparison import assert_same, convert, evaluate
from fastheads.compat import dcn_v2

close = torch.testing.assert_close


def checkpoint():
    """The extension's keys and shapes for 6 to 4 channels, a 3x3 kernel and two offset groups."""
    shapes = {
        "weight": (4, 6, 3, 3),
        "bias": (4,),
        "conv_offset_mask.weight": (54, 6, 3, 3),
        "conv_offset_mask.bias": (54,),
    }
    return {name: torch.randn(shape).double() / 4 for name, shape in shapes.items()}


def predicted(state, x, stride, padding):
    maps = F.conv2d(x, *list(state.values())[2:], stride, padding)
    return maps[:, :36], maps[:, 36:].sigmoid()


def expected_of(state, x, stride):
    offset, mask = predicted(state, x, stride, 1)
    return oracles.deform_conv2d(x, offset, state["weight"], state["bias"], stride, 1, 1, mask)


def test_the_function():
    arguments = cases.deform_conv2d(offset_groups=3, stride=(2, 1), dilation=2, padding=2)
    arguments = convert(arguments, torch.float64)
    actual = evaluate(lambda **a: dcn_v2.dcn_v2_conv(**a, deformable_groups=3), arguments)
    assert_same(actual, evaluate(oracles.deform_conv2d, arguments), 1e-10)


def test_dcn_starts_as_half_a_convolution_and_loads_a_checkpoint():
    model, x = dcn_v2.DCN(6, 4, (3, 3), 2, 1, 1, 2).double(), torch.randn(2, 6, 7, 8).double()
    close(model(x), F.conv2d(x, model.weight, None, 2, 1) / 2)
    assert 0.9 < model.weight.abs().max() * 54**0.5 <= 1
    model.load_state_dict(state := checkpoint())
    close(model(x), expected_of(state, x, 2))


def test_a_dilated_dcn_keeps_the_extensions_undilated_predictor():
    model, x = dcn_v2.DCN(6, 4, 3, 1, 2, 2, 2).double(), torch.randn(2, 6, 5, 5).double()
    model.load_state_dict(state := checkpoint())
    offset, mask = (
        maps.flatten(1)[:, : maps.shape[1] * 25].view(2, -1, 5, 5)
        for maps in predicted(state, x, 1, 2)
    )
    close(model(x), oracles.deform_conv2d(x, offset, model.weight, model.bias, 1, 2, 2, mask))


def test_dcnv2_asserts_the_channels_of_offset_and_mask():
    model, a = dcn_v2.DCNv2(6, 4, 3, 1, 1), cases.deform_conv2d()
    expected = oracles.deform_conv2d(**a | {"weight": model.weight, "bias": None})
    close(model(a["input"], a["offset"], a["mask"]), expected)
    with pytest.raises(AssertionError, match="must have 18 and 9 channels, got 18 and 18"):
        model(a["input"], a["offset"], a["offset"])


@pytest.fixture(params=["dcn_v2", "lib.models.networks.DCNv2.dcn_v2"])
def extension(request, monkeypatch):
    """Classes with the extension's names and attributes, wherever a project keeps its copy."""

    class DCNv2(nn.Module):
        def __init__(self):
            super().__init__()
            self.kernel_size, self.stride, self.padding, self.dilation = (3, 3), 1, 1, 1
            self.deformable_groups = 2
            self.weight = nn.Parameter(torch.empty(4, 6, 3, 3))
            self.bias = nn.Parameter(torch.empty(4))

        def forward(self, input, offset, mask):
            raise NotImplementedError

    class DCN(DCNv2):
        def __init__(self):
            super().__init__()
            self.conv_offset_mask = nn.Conv2d(6, 54, 3, 1, 1)

        def forward(self, input):
            raise NotImplementedError

    module = types.ModuleType(request.param)
    for name in {request.param, request.param.partition(".")[0]}:
        monkeypatch.setitem(sys.modules, name, module)
    for kind in (DCNv2, DCN):
        kind.__module__, kind.__qualname__ = request.param, kind.__name__
        setattr(module, kind.__name__, kind)
    return module


def test_accelerate_swaps_the_extensions_modules(extension):
    state, x = checkpoint(), torch.randn(2, 6, 5, 5).double()
    model = nn.ModuleList([extension.DCN(), extension.DCNv2()]).double()
    model[0].load_state_dict(state)
    model[1].load_state_dict(state, strict=False)
    dcn, dcnv2 = pickle.loads(pickle.dumps(fastheads.accelerate(model)))
    close(dcn(x), expected_of(state, x, 1))
    close(dcnv2(x, *predicted(state, x, 1, 1)), expected_of(state, x, 1))


@pytest.mark.parametrize("edit", ["a norm", "a second input"])
def test_accelerate_leaves_an_edited_copy(extension, edit, caplog):
    model = extension.DCN()
    if edit == "a norm":
        model.norm = nn.BatchNorm2d(4)
    else:
        extension.DCN.forward = lambda self, input, guide: guide
    assert type(fastheads.accelerate(model)) is extension.DCN
    assert "not those of the DCNv2 extension" in caplog.messages[0]
