"""Running a detector over image files."""

from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor

from fastheads.data.evaluation import Results
from fastheads.data.loading import Loader
from fastheads.data.progress import progress_bar
from fastheads.models.boxes import Detections
from fastheads.models.detectors import Detector

GPU_WORKERS = 4  # image readers. On a CPU they would only take cores from the model


def compile_for(model: Detector, device: torch.device) -> None:
    """What `--compile` does."""
    model.compile(mode="reduce-overhead" if device.type == "cuda" else None)


@torch.no_grad()
def detect(model: Detector, pixels: Tensor) -> Detections:
    """One image at a time: the padding in a batch would make results depend on the other images."""
    (found,) = model([pixels.to(model.backbone.mean.device, non_blocking=True) / 255])
    return {key: value.cpu() for key, value in found.items()}


def as_xywh(boxes: Tensor) -> np.ndarray:
    corners = boxes.double().numpy()
    return np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]])


def detect_in(
    model: Detector,
    loader: Loader,
    indices: Iterable[int],
    labels: np.ndarray,
    progress: bool,
    give_up: Callable[[], object] = lambda: False,
) -> Results:
    """`labels` maps the model's labels to those of the data set, or to -1.

    The results are cut short once `give_up` is true.
    """
    batches, parts = [[(index, False)] for index in indices], []
    images = loader.read(batches)
    for (sample,) in progress_bar(images, "evaluating", total=len(batches), disable=not progress):
        if give_up():
            break
        found = detect(model, sample.pixels)
        theirs = labels[found["labels"].numpy()]
        columns = (
            np.full(len(theirs), sample.index),
            theirs,
            as_xywh(found["boxes"]),
            found["scores"].numpy(),
        )
        parts.append(Results(*(column[theirs >= 0] for column in columns)))
    return Results.joined(parts)
