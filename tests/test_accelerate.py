import copy
import logging
import pickle

import pytest
import torch
import torchvision

import cases
import fastheads
from fastheads import backends
from fastheads.backends import cpu, native


class Doubled(torchvision.ops.RoIAlign):
    def forward(self, input, rois):
        return 2 * super().forward(input, rois)


class Tagged(torchvision.ops.DeformConv2d):
    def tag(self):
        return "mine"


@pytest.fixture
def model():
    layers = {"conv": Tagged(6, 4, 3, padding=1), "align": torchvision.ops.RoIAlign(3, 0.5, 2)}
    return torch.nn.ModuleDict(
        layers | {"doubled": Doubled(3, 0.5, 2), "pool": torchvision.ops.RoIPool(3, 1)}
    )


def is_fused(module):
    return module.forward.__module__.startswith("fastheads.")


def test_it_logs_what_it_swaps_and_what_it_leaves(model, caplog):
    with caplog.at_level(logging.INFO, "fastheads"):
        assert fastheads.accelerate(model) is model
    assert caplog.messages == [
        "swapped conv (Tagged)",
        "swapped align (RoIAlign)",
        "left doubled (Doubled): a subclass of RoIAlign with its own forward",
        "left pool (RoIPool): max pooling",
        "swapped 2 modules",
    ]
    assert [is_fused(module) for module in model.values()] == [True, True, False, False]


def test_it_warns_if_nothing_is_fused(model, caplog):
    fastheads.accelerate(torch.nn.Sequential(model["doubled"]))
    assert "swapped nothing" in caplog.messages[-1] and "patch_torchvision" in caplog.messages[-1]
    caplog.clear()
    fastheads.accelerate(fastheads.accelerate(model["conv"]))
    assert not caplog.messages


def test_it_is_idempotent_and_patches_nothing_global(model):
    classes = [type(module) for module in fastheads.accelerate(model).modules()]
    assert [type(module) for module in fastheads.accelerate(model).modules()] == classes
    assert not is_fused(Tagged(6, 4, 3)) and not is_fused(torchvision.ops.RoIAlign(3, 1, 2))


def test_parameters_hooks_mode_and_methods_stay(model):
    optimizer, before, seen = (
        torch.optim.SGD(model.parameters(), 0.1),
        copy.deepcopy(model.state_dict()),
        [],
    )
    model["conv"].eval().register_forward_hook(lambda *_: seen.append(True))
    fastheads.accelerate(model)
    arguments = cases.deform_conv2d()
    model["conv"](arguments["input"], arguments["offset"]).sum().backward()
    optimizer.step()
    assert seen and not model["conv"].training and model["conv"].tag() == "mine"
    assert list(model.state_dict()) == list(before)
    assert not torch.equal(model["conv"].weight, before["conv.weight"])


def test_copies_and_pickles_stay_accelerated(model):
    fastheads.accelerate(model)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert is_fused(twin["conv"]) and isinstance(twin["conv"], Tagged)
        assert twin["conv"].weight is not model["conv"].weight
        torch.testing.assert_close(twin.state_dict(), model.state_dict())


def test_a_replaced_forward_is_left(model):
    model["align"].forward = lambda input, rois: input
    assert fastheads.accelerate(model)["align"](1, 2) == 1


def test_it_takes_only_modules():
    with pytest.raises(TypeError, match="must be a torch"):
        fastheads.accelerate({})


@pytest.mark.parametrize("wrap", [lambda module: module, torch.jit.script], ids=["eager", "script"])
def test_without_native_kernels_the_original_ops_run(model, wrap, monkeypatch):
    monkeypatch.setattr(cpu, "load", lambda: native.Loaded(None, "libgomp is missing"))
    monkeypatch.setattr(backends, "_reported", set())
    model["pyramid"] = torchvision.ops.MultiScaleRoIAlign(["a", "b"], 3, 2)
    fastheads.accelerate(model)
    arguments, rois = cases.deform_conv2d(), cases.roi_align()["boxes"]
    maps = arguments["input"]
    with (
        pytest.warns(match="original library's ops: libgomp") as caught,
        torch.profiler.profile() as profile,
    ):
        wrap(model["conv"])(maps, arguments["offset"])
        wrap(model["align"])(maps, rois)
        wrap(model["pyramid"])({"a": maps, "b": maps[..., ::2, ::2]}, [rois[:, 1:]] * 2, [(24, 28)])
    ran = {event.name for event in profile.events()}
    assert {"torchvision::deform_conv2d", "torchvision::roi_align"} <= ran
    assert not [
        name for name in ran if name.startswith("fastheads::") and "has_kernels" not in name
    ]
    assert sum("libgomp" in str(warning.message) for warning in caught) == 1


def test_without_native_kernels_other_libraries_keep_their_forward(monkeypatch):
    members = {"__module__": "mmcv.ops", "forward": lambda self, input, rois: "mmcv's own"}
    layer = type("RoIAlign", (torch.nn.Module,), members)()
    layer.output_size, layer.spatial_scale, layer.sampling_ratio, layer.aligned = 2, 1.0, 0, True
    maps, rois, *_ = cases.roi_align().values()
    assert fastheads.accelerate(layer)(maps, rois).shape == (6, 5, 2, 2)
    monkeypatch.setattr(cpu, "load", lambda: native.Loaded(None, "libgomp is missing"))
    assert layer(input=maps, rois=rois) == "mmcv's own"
