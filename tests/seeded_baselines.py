"""The baselines with seeded weights, for which mmdet_outputs.json has mmdetection's results."""

import zlib
from pathlib import Path

import numpy as np
import torch

from fastheads import models
from fastheads.models import batch

OUTPUTS = Path(__file__).parent / "mmdet_outputs.json"
BASELINES = [name for name in models.list_models() if not name.endswith(("codh", "ffad"))]
CLASSES, DETECTIONS, PROPOSALS, ROIS = 5, 20, 40, 24
SIZES = [(128, 150), (90, 160)]


def uniform(key, shape):
    """From -1 to 1. numpy promises that this generator's numbers never change."""
    values = np.random.RandomState(zlib.crc32(key.encode())).random_sample(tuple(shape))
    return torch.tensor(2 * values - 1, dtype=torch.float32)


def seeded(key, shape):
    """Spread enough for scores to differ and boxes to move."""
    values = uniform(key, shape)
    if len(shape) > 1:
        gain = 0.6 if ".reg." in key or key.startswith(("neck", "backbone")) else 1.5
        return gain * values * (3 / values[0].numel()) ** 0.5
    if key.endswith(("running_var", "weight", "scales")):
        return 1 + 0.2 * values
    centre = {"head.cls.bias": -2, "head.reg.bias": 1}.get(key, 0)
    return centre + 0.1 * values


def seeded_baseline(name):
    options = {"max_detections": DETECTIONS, "freeze_backbone": True}
    if "rcnn" in name:
        options |= {
            "rois_per_image": ROIS,
            "train_proposals": PROPOSALS,
            "test_proposals": PROPOSALS,
        }
    model = models.create_model(name, CLASSES, "resnet18", **options)
    for key, value in model.state_dict().items():
        if value.is_floating_point() and key not in ("backbone.mean", "backbone.std"):
            value.copy_(seeded(key, value.shape))
    return model


def scenes():
    """Images from 0 to 255, and two sets of targets: the second leaves one image empty."""
    images = [(127.5 + 127.5 * uniform(str(size), (3, *size))).round() for size in SIZES]
    boxes = [
        [[10.3, 12.1, 70.6, 90.2], [60.4, 30.7, 141.2, 117.9], [20.8, 80.3, 55.1, 110.6]],
        [[25.2, 8.4, 130.7, 80.1], [90.6, 40.2, 122.3, 75.5]],
    ]
    targets = [
        {"boxes": torch.tensor(corners), "labels": torch.tensor(labels)}
        for corners, labels in zip(boxes, [[0, 3, 4], [1, 3]], strict=True)
    ]
    return images, [targets, [targets[0], {key: value[:0] for key, value in targets[1].items()}]]


def never_resize(monkeypatch):
    monkeypatch.setattr(batch, "resized_size", lambda sizes, *limits: sizes)
