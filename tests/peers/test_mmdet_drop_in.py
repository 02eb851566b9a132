import copy
import pickle

import mmdet_models
import pytest
import torch
from mmcv.cnn import build_conv_layer
from mmdet_models import assert_same_detections, run
from mmengine.optim import build_optim_wrapper

import fastheads
import fastheads.compat.mmdet


def fused_modules(model):
    return [
        name
        for name, module in model.named_modules()
        if module.forward.__module__.startswith("fastheads")
    ]


def unsampled(name):
    """Every RoI is used: rounding can reorder two proposals, which would change a random sample."""
    config = mmdet_models.config(name)
    if "rcnn" in config.model.train_cfg:
        config.model.train_cfg.rpn_proposal.max_per_img = 100
    return config


def assert_alike(ours, theirs):
    """Gradients jump where float32 rounding flips a ReLU, or moves one of mmcv's samples over a cell
    border. test_mmcv_ops.py compares them exactly, in float64.
    """
    images, targets = mmdet_models.scenes()
    outcomes = []
    for model in (ours, theirs):
        torch.manual_seed(0)
        losses = run(model, images, targets, "loss")
        grads = torch.autograd.grad(
            sum(losses.values()), [p for p in model.parameters() if p.requires_grad]
        )
        outcomes.append((losses, grads, run(model, images, targets, "predict")))
    (losses, grads, found), (their_losses, their_grads, their_found) = outcomes
    torch.testing.assert_close(losses, their_losses, rtol=1e-4, atol=1e-6)
    for grad, expected in zip(grads, their_grads, strict=True):
        assert (grad - expected).norm() <= 2e-2 * expected.norm() + 1e-7
    assert_same_detections(found, their_found)


@pytest.mark.parametrize(
    ("name", "swaps"), [("faster_rcnn", 5), ("dcn", 18), ("dcnv2", 18), ("dyhead", 18)]
)
def test_accelerate(name, swaps):
    theirs = mmdet_models.build(unsampled(name))
    ours = pickle.loads(pickle.dumps(fastheads.accelerate(copy.deepcopy(theirs))))
    assert len(fused_modules(ours)) == swaps and not fused_modules(theirs)
    ours.load_state_dict(theirs.state_dict())
    theirs.load_state_dict(ours.state_dict())
    assert_alike(ours, theirs)


def test_a_config_can_name_the_ops():
    theirs, config = mmdet_models.build(unsampled("dcnv2")), unsampled("dcnv2")
    config.model.backbone.dcn.type = "FastDCNv2"
    config.model.roi_head.bbox_roi_extractor.type = "FastSingleRoIExtractor"
    ours = mmdet_models.build(config)
    ours.load_state_dict(theirs.state_dict())
    assert len(fused_modules(ours)) == 18
    assert_alike(ours, theirs)


@pytest.mark.parametrize("kind", ["DCN", "DCNv2"])
def test_mmengine_gives_our_dcns_the_same_rates(kind):
    rules = {"dcn_offset_lr_mult": 0.1, "bias_lr_mult": 2, "bias_decay_mult": 0}
    settings = {"optimizer": {"type": "SGD", "lr": 1, "weight_decay": 1}, "paramwise_cfg": rules}
    rates = []
    for name in (kind, f"Fast{kind}"):
        model = torch.nn.Sequential(build_conv_layer({"type": name}, 4, 4, 3))
        groups = build_optim_wrapper(model, copy.deepcopy(settings)).optimizer.param_groups
        rates.append([(group["lr"], group["weight_decay"]) for group in groups])
    assert rates[0] == rates[1] and rates[1][-1] == (0.1, 1)


def assert_trains_and_predicts(config):
    model, (images, targets) = mmdet_models.build(config), mmdet_models.scenes()
    sum(run(model, images, targets, "loss").values()).backward()
    assert all(
        p.grad is not None and p.grad.isfinite().all()
        for p in model.parameters()
        if p.requires_grad
    )
    assert all(len(found["boxes"]) > 0 for found in run(model, images, targets, "predict"))
    return model


def test_a_config_can_name_the_codh_head():
    config = mmdet_models.config("faster_rcnn")
    config.merge_from_dict(
        {"model.roi_head.type": "CODHRoIHead", "model.roi_head.bbox_head.type": "CODHBBoxHead"}
    )
    model = assert_trains_and_predicts(config)
    assert sum(p.numel() for p in model.parameters() if p.requires_grad) == 35_564_045


@pytest.mark.parametrize("name", ["retinanet", "fcos", "atss"])
def test_a_config_can_name_the_ffad_neck(name):
    config = mmdet_models.config(name)
    config.model.neck = {"type": "FFAD", "in_channels": [256, 512, 1024, 2048], "start_level": 1}
    config.model.bbox_head.type = "FFAD" + config.model.bbox_head.type
    predictor = assert_trains_and_predicts(config).neck.ffad.taconvs[0].conv_offset
    assert predictor.bias.grad[:27].any() and predictor.bias.grad[27:].any()
