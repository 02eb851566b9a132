"""Shows where training and scoring spend their time, reading the images included.

python bench/profile_models.py ANNOTATIONS.json [MODEL ...]
"""

import functools
import os
import re
import sys
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from fastheads.data import evaluation
from fastheads.data.dataset import DetectionSet
from fastheads.data.loading import Loader
from fastheads.models import create_model
from fastheads.models.detectors import Detector
from fastheads.training import schedule
from fastheads.training.inference import detect_in

MODELS = ["faster_rcnn_codh", "cascade_rcnn_codh", "atss_ffad"]
DENSE = re.compile("conv|^(add)?mm$")


def train_step(model: Detector, optimizer: torch.optim.Optimizer, data: DetectionSet) -> None:
    (samples,) = Loader(data).read([[(0, False), (1, True)]])
    targets = [{"boxes": sample.boxes, "labels": sample.labels} for sample in samples]
    losses = model.train()([sample.pixels / 255 for sample in samples], targets)
    torch.stack(list(losses.values())).sum().backward()
    optimizer.step()
    optimizer.zero_grad()


def score(model: Detector, data: DetectionSet) -> None:
    labels = np.arange(len(model.categories))
    evaluation.score(
        data.annotations, detect_in(model.eval(), Loader(data), range(2), labels, False)
    )


def report(title: str, work: Callable[[], None]) -> None:
    work()
    with torch.profiler.profile() as profile:
        start = time.perf_counter()
        work()
        total = round(1e6 * (time.perf_counter() - start))
    times: Counter[str] = Counter()
    for event in profile.key_averages():
        op = event.key.removeprefix("aten::")
        name = "fused ops" if "fastheads" in op else "dense" if DENSE.search(op) else op
        times[name] += event.self_cpu_time_total
    times["outside torch"] = total - sum(times.values())
    shares = (f"{name} {spent / total:.1%}" for name, spent in times.most_common(12))
    print(f"{title}, {total / 1e3:,.0f} ms: {', '.join(shares)}", flush=True)


if __name__ == "__main__":
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    data = DetectionSet.read(Path(sys.argv[1]), None, warn=False).subset(np.arange(2))
    for name in sys.argv[2:] or MODELS:
        torch.manual_seed(0)
        classes = len(data.annotations.categories)
        # With no threshold, an untrained model gives NMS and scoring the most that they can get.
        model = create_model(
            name, classes, "resnet18", freeze_backbone=True, min_size=480, score_threshold=0
        )
        optimizer = schedule.make_optimizer(model, name, "sgd")
        report(f"{name}, training", functools.partial(train_step, model, optimizer, data))
        report(f"{name}, scoring", functools.partial(score, model, data))
