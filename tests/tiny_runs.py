"""Small data sets and models, for the tests of the commands."""

import json
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from fastheads import cli, models
from fastheads.inputs.categories import Category

BACKBONE = "test_efficientnet"
BUDGET = {"rois_per_image": 8, "train_proposals": 20, "test_proposals": 10}


def command(*words):
    cli.main(list(map(str, words)))


def write_set(path, names, boxes=([8, 8, 30, 30],), classes=((1, "cat"),), size=(64, 48)):
    """A COCO file, and noise for its images. Each image has all `boxes`, of the classes in turn."""
    path.parent.mkdir(parents=True, exist_ok=True)
    for name in names:
        write_image(path.parent / name, size)
    return write_labels(path, names, boxes, classes)


def write_image(path, size=(64, 48)):
    path.parent.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(list(str(Path(*path.parts[-2:])).encode()))
    Image.fromarray(rng.integers(0, 256, (*size[::-1], 3), np.uint8)).save(path)
    return path


def write_labels(path, names, boxes=([8, 8, 30, 30],), classes=((1, "cat"),), **image_fields):
    """A box is a bbox, or a dict of an annotation's fields."""
    contents = {
        "images": [{"id": i, "file_name": name, **image_fields} for i, name in enumerate(names)],
        "categories": [{"id": id, "name": name} for id, name in classes],
        "annotations": [
            {"image_id": image, "category_id": classes[number % len(classes)][0]}
            | (box if isinstance(box, dict) else {"bbox": box})
            for image in range(len(names))
            for number, box in enumerate(boxes)
        ],
    }
    path.write_text(json.dumps(contents))
    return path


def training(labels, out, *more, model="faster_rcnn", **model_options):
    """The words of a `train` command for one epoch of a tiny model."""
    settings = {"channels": 8} | (BUDGET if "rcnn" in model else {}) | model_options
    return [
        *("train", "--train", labels, "--out", out, "--model", model, "--backbone", BACKBONE),
        *("--no-pretrained", "--min-size", 48, "--max-size", 64, "--accelerator", "cpu"),
        *("--epochs", 1, "--set", *(f"{key}={value}" for key, value in settings.items()), *more),
    ]


def save_model(path, classes=((1, "cat"),), **options):
    """An untrained one that finds something of each class everywhere."""
    torch.manual_seed(0)
    small = {"channels": 8, "min_size": 48, "max_size": 64, "score_threshold": 0} | BUDGET
    model = models.create_model("faster_rcnn", len(classes), BACKBONE, **small | options)
    model.categories = [Category(*category) for category in classes]
    models.save(model, path)
    return path


def detections(folder):
    return json.loads((folder / "detections.json").read_text())


def contents_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}
