"""Images with their targets, and the loader that feeds them to a model."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from fastheads.data.annotations import Annotations
from fastheads.data.images import read_image
from fastheads.data.reading import read_annotations, with_images
from fastheads.errors import InputError

logger = logging.getLogger("fastheads")
Request = tuple[int, bool]  # an image's index, and whether to mirror it


class Sample(NamedTuple):
    index: int  # type: ignore[assignment]
    pixels: Tensor  # uint8
    boxes: Tensor
    labels: Tensor


class DetectionSet(Dataset[Any]):
    """Cleaned annotations and their image files. Crowds are left out of the targets."""

    def __init__(self, annotations: Annotations, paths: Sequence[Path]) -> None:
        self.annotations, self.paths = annotations, paths
        objects = np.flatnonzero(~annotations.crowd)
        self.rows = objects[annotations.images[objects].argsort(kind="stable")]
        self.starts = annotations.images[self.rows].searchsorted(np.arange(len(paths) + 1))

    @staticmethod
    def read(path: Path, images: Path | None, warn: bool = True) -> "DetectionSet":
        annotations, paths = with_images(read_annotations(path), images)
        return DetectionSet(usable(annotations, warn), paths)

    def subset(self, chosen: np.ndarray) -> "DetectionSet":
        return DetectionSet(self.annotations.of_images(chosen), [self.paths[i] for i in chosen])

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, request: Any) -> Sample | InputError:
        """An error is returned: raised in a worker, it would come back wrapped in a traceback."""
        index, mirror = request
        try:
            pixels = read_image(self.paths[index])
        except InputError as error:
            return error
        rows = self.rows[self.starts[index] : self.starts[index + 1]]
        boxes = torch.from_numpy(self.annotations.boxes[rows])
        if mirror:
            pixels, boxes[:, 0] = pixels.flip(2), pixels.shape[2] - boxes[:, 0] - boxes[:, 2]
        boxes[:, 2:] += boxes[:, :2]
        boxes = boxes.float()
        kept = (boxes[:, 2:] > boxes[:, :2]).all(1)  # a sliver can round to nothing
        return Sample(
            index, pixels, boxes[kept], torch.from_numpy(self.annotations.labels[rows])[kept]
        )

    def load(
        self, batches: Sequence[list[Request]], workers: int, pin: bool = False
    ) -> Iterator[list[Sample]]:
        loader = DataLoader(
            self, batch_sampler=batches, num_workers=workers, collate_fn=list, pin_memory=pin
        )
        for samples in loader:
            for sample in samples:
                if isinstance(sample, InputError):
                    raise sample
            yield samples


def usable(annotations: Annotations, warn: bool = True) -> Annotations:
    """Cleaned, with one warning for all that cleaning changed."""
    annotations = annotations.cleaned()
    if annotations.problems and warn:
        logger.warning(annotations.describe_problems())
    annotations.require_objects()
    return annotations
