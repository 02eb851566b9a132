"""Trains torchvision's Faster R-CNN as docs/training.md trains the others, and times it.

python bench/bccd_torchvision.py TRAIN.json TEST.json EPOCHS
"""

import sys
import time
from pathlib import Path

import numpy as np
import timm
import torch
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

from fastheads.data import evaluation
from fastheads.data.dataset import DetectionSet
from fastheads.data.loading import Loader
from fastheads.training import schedule
from fastheads.training.inference import as_xywh

BATCH = 2


def main(train: DetectionSet, test: DetectionSet, epochs: int) -> None:
    torch.manual_seed(0)
    backbone = resnet_fpn_backbone(backbone_name="resnet18", weights=None)
    backbone.body.load_state_dict(
        timm.create_model("resnet18.tv_in1k", pretrained=True).state_dict(), strict=False
    )
    classes = len(train.annotations.categories) + 1
    model = FasterRCNN(
        backbone, classes, 240, 320, box_batch_size_per_image=128, rpn_post_nms_top_n_test=300
    )
    model.to(memory_format=torch.channels_last)  # its faster format on a CPU
    optimizer = schedule.make_optimizer(model, "faster_rcnn", "adamw")
    batches = [
        b
        for epoch in range(epochs)
        for b in schedule.epoch_batches(train.annotations.sizes, BATCH, 0, epoch, True)
    ]
    start = time.monotonic()
    for step, samples in enumerate(Loader(train).read(batches)):
        optimizer.param_groups[0]["lr"] = schedule.ADAMW_RATE * schedule.rate_factor(
            step, len(batches)
        )
        targets = [{"boxes": sample.boxes, "labels": sample.labels + 1} for sample in samples]
        losses = model([sample.pixels / 255 for sample in samples], targets)
        torch.stack(list(losses.values())).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    seconds = time.monotonic() - start

    parts = []
    for (sample,) in Loader(test).read([[(index, False)] for index in range(len(test))]):
        with torch.no_grad():
            (found,) = model.eval()([sample.pixels / 255])
        columns = found["labels"].numpy() - 1, as_xywh(found["boxes"]), found["scores"].numpy()
        parts.append(evaluation.Results(np.full(len(columns[0]), sample.index), *columns))
    scores = evaluation.score(test.annotations, evaluation.Results.joined(parts))
    print(f"{seconds:.0f} s of training; AP {scores['AP']:.3f}, AP50 {scores['AP50']:.3f}")


if __name__ == "__main__":
    train, test = (DetectionSet.read(Path(name), None) for name in sys.argv[1:3])
    main(train, test, int(sys.argv[3]))
