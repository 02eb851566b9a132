import copy

import mmcv.ops
import pytest
import torch

import fastheads
from fastheads.compat import mmcv as compat

KINDS = ["DeformConv2d", "DeformConv2dPack", "ModulatedDeformConv2d", "ModulatedDeformConv2dPack"]


def results(module, *inputs):
    inputs = [tensor.clone().requires_grad_() for tensor in inputs]
    output = module(*inputs)
    return output, torch.autograd.grad(output.sin().sum(), [*inputs, *module.parameters()])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("spread", [0, 2], ids=["zero offsets", "wide offsets"])
def test_convolutions_start_and_run_alike(kind, spread):
    modules = []
    for library in (compat, mmcv.ops):
        torch.manual_seed(3)
        modules.append(getattr(library, kind)(12, 8, 3, 2, 1, 1, 2, 3).double())
    torch.testing.assert_close(modules[0].state_dict(), modules[1].state_dict())
    inputs = [torch.randn(2, 12, 9, 11), spread * torch.randn(2, 54, 5, 6), torch.rand(2, 27, 5, 6)]
    inputs = [
        tensor.double() for tensor in inputs[: 1 if "Pack" in kind else 2 + ("Modulated" in kind)]
    ]
    expected = results(modules[1], *inputs)
    torch.testing.assert_close(results(modules[0], *inputs), expected)
    torch.testing.assert_close(
        results(fastheads.accelerate(copy.deepcopy(modules[1])), *inputs), expected
    )


def test_oversized_offsets():
    theirs = mmcv.ops.ModulatedDeformConv2d(4, 4, 3, padding=1)
    inputs = torch.randn(2, 4, 5, 6), torch.randn(2, 18, 10, 11), torch.rand(2, 9, 10, 11)
    torch.testing.assert_close(
        results(fastheads.accelerate(copy.deepcopy(theirs)), *inputs), results(theirs, *inputs)
    )


def test_roi_align(caplog):
    maps, rois = torch.randn(2, 3, 20, 20), torch.tensor([[1, 2.5, 3, 30, 21], [0, 4, 4, 4.5, 9]])
    torch.testing.assert_close(
        compat.RoIAlign(5, 0.5)(maps, rois), mmcv.ops.RoIAlign(5, 0.5)(maps, rois)
    )
    fastheads.accelerate(
        torch.nn.Sequential(mmcv.ops.RoIAlign(5, pool_mode="max"), mmcv.ops.RoIAlignRotated(5, 1))
    )
    assert caplog.messages[:2] == [
        "left 0 (RoIAlign): max pooling",
        "left 1 (RoIAlignRotated): rotated boxes",
    ]


@pytest.mark.parametrize(
    "options", [{}, {"offset": 1}, {"score_threshold": 0.3, "max_num": 9}], ids=str
)
def test_nms(options):
    corners = torch.randint(40, (200, 2)).float()
    boxes = torch.cat([corners, corners + torch.randint(1, 20, (200, 2))], 1)
    scores, labels = torch.randperm(200) / 200, torch.randint(3, (200,))
    torch.testing.assert_close(
        *(library.nms(boxes, scores, 0.3, **options) for library in (compat, mmcv.ops))
    )
    for more in ({}, {"class_agnostic": True}, {"class_agnostic": True, "split_thr": 50}):
        arguments = boxes, scores, labels, {"type": "nms", "iou_threshold": 0.3, **options, **more}
        torch.testing.assert_close(compat.batched_nms(*arguments), mmcv.ops.batched_nms(*arguments))
