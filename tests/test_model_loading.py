"""Backbones, damaged checkpoints and mmdetection's configs."""

import pytest
import timm
import torch
from tiny_runs import BACKBONE, save_model

from fastheads import models
from fastheads.inputs.errors import InputError


def test_only_loaded_weights_are_frozen(tmp_path, monkeypatch):
    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained, **more: create(name, **more))
    for pretrained in (False, True):
        models.save(
            models.create_model("fcos", 2, BACKBONE, pretrained, channels=8), tmp_path / "x"
        )
        body = models.load(tmp_path / "x").train().backbone.body
        live = body.conv_stem.weight.requires_grad, body.bn1.weight.requires_grad, body.bn1.training
        assert live == (not pretrained,) * 3


@pytest.mark.parametrize("backbone", ["swin_tiny_patch4_window7_224", "test_maxvit"])
def test_backbones_with_windows_take_any_size(backbone):
    model = models.create_model("fcos", 2, backbone, channels=8, min_size=64, max_size=400)
    maps = model.backbone(torch.rand(1, 3, 64, 288))
    assert [level.shape[2:] for level in maps] == [(8, 36), (4, 18), (2, 9)]
    target = {"boxes": torch.tensor([[5.0, 5, 50, 50]]), "labels": torch.tensor([1])}
    sum(model([torch.rand(3, 64, 90)], [target]).values()).backward()
    assert all(p.grad.isfinite().all() for p in model.parameters() if p.requires_grad)


@pytest.mark.parametrize(
    ("backbone", "why"), [("inception_v3", "every size"), ("test_coatnet", "no image over")]
)
def test_other_backbones_are_refused_by_name(backbone, why):
    with pytest.raises(ValueError, match=f"{backbone} is not supported: .*{why}"):
        models.create_model("fcos", 2, backbone)


@pytest.mark.parametrize("place", [0, 0.5, 1])
def test_a_checkpoint_with_zeroed_bytes_is_refused(tmp_path, place):
    contents = bytearray(save_model(tmp_path / "x.pt", channels=64).read_bytes())
    start = int(place * (len(contents) - 65536))
    contents[start : start + 65536] = bytes(65536)
    (tmp_path / "x.pt").write_bytes(contents)
    for load in (models.load, lambda path: models.load_mmdet(path, "faster_rcnn")):
        with pytest.raises(InputError, match="is damaged"):
            load(tmp_path / "x.pt")


@pytest.fixture(scope="module")
def mmdet_state():
    """A narrow Faster R-CNN's weights, under mmdetection's names."""
    ours = models.create_model("faster_rcnn", 2, "resnet10t", channels=8).state_dict()
    names = {"backbone.body.": "backbone.", "rpn.": "rpn_head.rpn_"}
    for i in range(4):
        names[f"neck.0.inner_blocks.{i}.0"] = f"neck.lateral_convs.{i}.conv"
        names[f"neck.0.layer_blocks.{i}.0"] = f"neck.fpn_convs.{i}.conv"
    heads = {
        "head.fc1": "shared_fcs.0",
        "head.fc2": "shared_fcs.1",
        "cls": "fc_cls",
        "reg": "fc_reg",
    }
    names |= {f"roi_heads.stages.0.{k}": f"roi_head.bbox_head.{v}" for k, v in heads.items()}
    return {
        key.replace(old, new, 1): value
        for key, value in ours.items()
        for old, new in names.items()
        if key.startswith(old)
    }


CONFIG = """
model = dict(
    type='FasterRCNN',
    data_preprocessor=dict(
        type='DetDataPreprocessor', mean=[10, 20, 30.0], std=[255, 255, 255], bgr_to_rgb=True,
        pad_size_divisor=32),
    backbone=dict(type='ResNet', style='pytorch', frozen_stages=1, dcn=None),
    neck=dict(type='FPN', out_channels=8, num_outs=5),
    rpn_head=dict(anchor_generator=dict(scales=[2], ratios=[0.5, 1.0, 2.0])),
    roi_head=dict(
        bbox_roi_extractor=dict(roi_layer=dict(sampling_ratio=0), finest_scale=56),
        bbox_head=dict(
            bbox_coder=dict(type='DeltaXYWHBBoxCoder', target_stds=[0.1, 0.1, 0.2, 0.2]),
            loss_cls=dict(use_sigmoid=False, loss_weight=3.0))),
    train_cfg=dict(rpn=dict(allowed_border=0)),
    test_cfg=dict(
        rpn=dict(nms_pre=700, max_per_img=600),
        rcnn=dict(score_thr=0.2, nms=dict(type='nms', iou_threshold=0.4), max_per_img=300)))
test_cfg = dict(type='TestLoop')
test_pipeline = [dict(type='LoadImageFromFile'), dict(type='Resize', scale=(640, 480), keep_ratio=True)]
"""


@pytest.fixture
def load(mmdet_state, tmp_path):
    def with_config(config, **options):
        torch.save({"meta": {"cfg": config}, "state_dict": mmdet_state}, tmp_path / "x.pth")
        return models.load_mmdet(tmp_path / "x.pth", "faster_rcnn", "resnet10t", **options)

    return with_config


def test_the_config_gives_the_options(load):
    model = load(CONFIG, max_detections=7)
    assert model.rpn.grid.scales == (2,) and model.rpn.test_budget == (700, 600)
    assert vars(model.selection) == {
        "score_threshold": 0.2,
        "nms_threshold": 0.4,
        "max_detections": 7,
    }
    assert (model.min_size, model.max_size) == (480, 640) and model.backbone.frozen
    assert (model.backbone.mean.flatten() * 255).tolist() == pytest.approx([10, 20, 30])


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("scales=[2]", "scales=[2, 4]", "anchor_generator.scales"),
        ("[0.5, 1.0, 2.0]", "[0.2, 1.0, 5.0]", "anchor_generator.ratios"),
        ("[0.1, 0.1, 0.2, 0.2]", "[0.05, 0.05, 0.1, 0.1]", "target_stds"),
        (", target_stds=[0.1, 0.1, 0.2, 0.2]", "", "target_stds"),
        ("finest_scale=56", "finest_scale=28", "finest_scale"),
        ("sampling_ratio=0", "sampling_ratio=2", "sampling_ratio"),
        ("sampling_ratio=0", "aligned=False", "aligned=False"),
        ("use_sigmoid=False", "use_sigmoid=True", "use_sigmoid"),
        ("type='nms'", "type='soft_nms'", "soft_nms"),
        ("keep_ratio=True", "keep_ratio=False", "keep_ratio"),
        ("LoadImageFromFile", "Sharpness", "Sharpness"),
        ("dcn=None", "never_heard_of=1", "backbone.never_heard_of"),
        ("num_outs=5", "num_outs=levels()", "num_outs"),
        ("model = dict(", "model = (dict(", "cannot read the config"),
    ],
)
def test_other_settings_are_refused_by_name(load, old, new, named):
    with pytest.raises(InputError, match=named):
        load(CONFIG.replace(old, new))


def test_the_copy_of_test_cfg_that_building_leaves_in_a_head_is_passed_over(load):
    model = load(CONFIG.replace("roi_head=dict(", "roi_head=dict(test_cfg=dict(score_thr=0.9),"))
    assert model.selection.score_threshold == 0.2


def test_a_setting_can_be_ignored_by_name(load):
    model = load(CONFIG.replace("type='nms'", "type='soft_nms'"), ignore=["test_cfg.rcnn.nms.type"])
    assert model.selection.nms_threshold == 0.4
