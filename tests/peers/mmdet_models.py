"""Builds mmdetection's models from the configs that it ships."""

from pathlib import Path

import mmdet
import numpy as np
import torch
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmengine import Config, init_default_scope
from mmengine.structures import InstanceData
from tiny_detectors import assert_same_detections as assert_same_detections

CONFIGS = {
    "faster_rcnn": "faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py",
    "libra_rcnn": "libra_rcnn/libra-faster-rcnn_r50_fpn_1x_coco.py",
    "double_head_rcnn": "double_heads/dh-faster-rcnn_r50_fpn_1x_coco.py",
    "cascade_rcnn": "cascade_rcnn/cascade-rcnn_r50_fpn_1x_coco.py",
    "retinanet": "retinanet/retinanet_r50_fpn_1x_coco.py",
    "fcos": "fcos/fcos_r50-caffe_fpn_gn-head_1x_coco.py",
    "atss": "atss/atss_r50_fpn_1x_coco.py",
    "dcn": "dcn/faster-rcnn_r50-dconv-c3-c5_fpn_1x_coco.py",
    "dcnv2": "dcnv2/faster-rcnn_r50-mdconv-c3-c5_fpn_1x_coco.py",
    "dyhead": "dyhead/atss_r50_fpn_dyhead_1x_coco.py",
}
SIZES = [(192, 250), (130, 256)]


def config(name):
    init_default_scope("mmdet")
    loaded = Config.fromfile(Path(mmdet.__file__).parent / ".mim/configs" / CONFIGS[name])
    loaded.model.backbone.init_cfg = None
    if name == "libra_rcnn":  # what its sampler sets for itself during its first call
        loaded.model.train_cfg.rcnn.sampler.neg_sampler.floor_thr = 0
    return loaded


def build(loaded):
    """With weights spread enough for scores to differ and boxes to move."""
    model = MODELS.build(loaded.model)
    model.init_weights()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("bn3.weight"):
                parameter.fill_(0.2)
            elif "offset" in name or "conv_out" in name:
                parameter.normal_(0, 0.002)
            elif name.endswith("scale"):
                parameter.uniform_(0.8, 1.2)
            elif name.endswith("cls.bias"):
                parameter.normal_(-2, 0.5)
            elif name.endswith("cls.weight"):
                parameter.mul_(12 if "fc_cls" in name else 3)
            elif name.startswith("bbox_head") and name.endswith("conv.weight"):
                parameter.mul_(2.5)
        if loaded.model.backbone.style == "caffe":  # its pixels are not scaled
            model.backbone.conv1.weight /= 60
    return model


def scenes():
    """Images from 0 to 255, in RGB, with targets."""
    images = [torch.randint(256, (3, *size)).float() for size in SIZES]
    targets = []
    for count, size in zip((5, 2), SIZES, strict=True):
        extent = torch.tensor(size[::-1])
        corners = torch.rand(count, 2) * extent * 0.5
        boxes = torch.cat([corners, corners + (0.1 + 0.4 * torch.rand(count, 2)) * extent], 1)
        targets.append({"boxes": boxes, "labels": torch.randint(80, (count,))})
    return images, targets


def run(model, images, targets, mode):
    samples = []
    for image, target in zip(images, targets, strict=True):
        shape = tuple(image.shape[1:])
        sample = DetDataSample(
            metainfo={"img_shape": shape, "ori_shape": shape, "scale_factor": (1.0, 1.0)}
        )
        sample.gt_instances = InstanceData(bboxes=target["boxes"], labels=target["labels"])
        samples.append(sample)
    model.train(mode == "loss")
    data = model.data_preprocessor(
        {"inputs": [image.flip(0) for image in images], "data_samples": samples}, model.training
    )
    if mode == "loss":
        losses = model(**data, mode="loss")
        return {
            name: sum(value) if isinstance(value, list) else value
            for name, value in losses.items()
            if "loss" in name
        }
    with torch.no_grad():
        found = [sample.pred_instances for sample in model(**data, mode="predict")]
    return [
        {"boxes": image.bboxes, "labels": image.labels, "scores": image.scores} for image in found
    ]


def take_the_first(self, gallery, count):
    """In place of a sampler's `random_choice`."""
    if torch.is_tensor(gallery):
        return gallery.sort().values[:count]
    return np.sort(np.asarray(gallery))[:count]
