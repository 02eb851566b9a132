"""Detectors small enough to compile and export in a test, and their inputs."""

import torch

from fastheads.models import create_model, sampling

# Between them they have every kind of head, neck, sampler and matching rule.
EVERY_KIND = [
    *("faster_rcnn_codh", "libra_rcnn", "double_head_rcnn_codh", "cascade_rcnn_codh"),
    *("retinanet", "fcos_ffad", "atss"),
]


def tiny_detector(name, classes=3, **options):
    """An R-CNN has fewer candidates than slots, so that some of its RoIs are padding."""
    small = {"channels": 8, "min_size": 96, "max_size": 200, "score_threshold": 0.0}
    if "rcnn" in name:
        small |= {"rois_per_image": 80, "train_candidates": 15, "test_candidates": 20}
    model = create_model(name, classes, "test_resnet", freeze_backbone=True, **small | options)
    with torch.no_grad():  # for scores that differ by more than rounding
        for key, parameter in model.named_parameters():
            if not key.startswith("backbone"):
                parameter += 0.05 * torch.randn_like(parameter)
    return model


def random_target(count, classes=3):
    """Boxes within 90 pixels of the origin."""
    corners = 40 * torch.rand(count, 2)
    boxes = torch.cat([corners, corners + 10 + 40 * torch.rand(count, 2)], 1)
    return {"boxes": boxes, "labels": torch.randint(classes, (count,))}


def sample_the_first(monkeypatch):
    """Samplers take the lowest indices, however much padding there is."""

    def keys(like):
        return (torch.arange(like.shape[1], device=like.device) / 2**20).expand(like.shape)

    monkeypatch.setattr(sampling, "random_keys", keys)


def training_results(model, images, targets):
    """The losses, the gradients and the buffers after a step."""
    model.train().zero_grad()
    losses = model(images, targets)
    sum(losses.values()).backward()
    gradients = {key: p.grad for key, p in model.named_parameters() if p.requires_grad}
    return losses, gradients, dict(model.named_buffers())


def assert_same_detections(actual, expected):
    """To 1e-4, of a score and of the image's size. Detections of nearly equal score may swap places."""
    for ours, theirs in zip(actual, expected, strict=True):
        assert len(ours["boxes"]) == len(theirs["boxes"]) > 10
        rows = [
            torch.cat([d["boxes"] / 256, d["scores"][:, None], d["labels"][:, None]], 1).double()
            for d in (ours, theirs)
        ]
        distances = torch.cdist(*rows, p=torch.inf)
        nearest = torch.cat([distances.amin(0), distances.amin(1)])
        assert nearest.max() < 1e-4, nearest.sort().values[-10:]
