"""Images with their targets, and the loader that feeds them to a model."""

import dataclasses
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from fastheads.data.annotations import Annotations
from fastheads.data.finding import ImageFinder
from fastheads.data.images import Survey, read_image, survey_all
from fastheads.data.levels import DIM, FLAT, Levels, PixelRange
from fastheads.data.reading import default_image_folder, read_annotations
from fastheads.inputs.errors import InputError

logger = logging.getLogger("fastheads")
Request = tuple[int, bool]  # an image's index, and whether to mirror it
Surveyor = Callable[[Sequence[Path]], list[Survey]]


class Sample(NamedTuple):
    index: int  # type: ignore[assignment]
    pixels: Tensor  # uint8
    boxes: Tensor
    labels: Tensor


class DetectionSet(Dataset[Any]):
    """Cleaned annotations and their image files. Crowds are left out of the targets."""

    def __init__(
        self, annotations: Annotations, paths: Sequence[Path], levels: Sequence[Levels | None]
    ) -> None:
        self.annotations, self.paths, self.levels = annotations, paths, levels
        self.pixel_range: PixelRange | None = None
        objects = np.flatnonzero(~annotations.crowd)
        self.rows = objects[annotations.images[objects].argsort(kind="stable")]
        self.starts = annotations.images[self.rows].searchsorted(np.arange(len(paths) + 1))

    @staticmethod
    def read(
        path: Path, images: Path | None, warn: bool = True, surveyor: Surveyor = survey_all
    ) -> "DetectionSet":
        """Every image is found and decoded, so that none fails later."""
        annotations = read_annotations(path)
        finder = ImageFinder([images or default_image_folder(path)])
        paths = finder.require_all(annotations.file_names)
        surveys = surveyor(paths)
        annotations = _with_true_sizes(annotations, paths, [survey.size for survey in surveys])
        return DetectionSet(usable(annotations, warn), paths, [survey.levels for survey in surveys])

    def subset(self, chosen: np.ndarray) -> "DetectionSet":
        paths, levels = [self.paths[i] for i in chosen], [self.levels[i] for i in chosen]
        return DetectionSet(self.annotations.of_images(chosen), paths, levels)

    def check_contrast(self, stated: bool = False) -> None:
        """Refuses a `pixel_range` that flattens an image with objects, or leaves them all dim.

        The second is the user's choice if the range was `stated`.
        """
        shown = [
            (levels, self.paths[index])
            for index in np.flatnonzero(self.annotations.objects_per_image()).tolist()
            if (levels := self.levels[index])
        ]
        for levels, path in shown:
            levels.check(path, self.pixel_range, FLAT)
        for adjustable in (False,) if stated else (True, False):
            if alike := {path: own for own, path in shown if own.adjustable == adjustable}:
                path = max(alike, key=lambda path: alike[path].high - alike[path].low)
                alike[path].check(path, self.pixel_range, DIM)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, request: Any) -> Sample | InputError:
        """An error is returned: raised in a worker, it would come back wrapped in a traceback."""
        index, mirror = request
        try:
            pixels = read_image(self.paths[index], self.pixel_range, check=False)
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


def _with_true_sizes(
    annotations: Annotations, paths: Sequence[Path], upright_sizes: Sequence[tuple[int, int]]
) -> Annotations:
    sizes = np.array(upright_sizes, float).reshape(-1, 2)
    differs = (np.abs(sizes - annotations.sizes) > 0.5).any(1) & (not annotations.sizes_are_assumed)
    if differs.any():
        index = differs.argmax()
        (width, height), (stated_width, stated_height) = sizes[index], annotations.sizes[index]
        raise InputError(
            f"{paths[index]} is {width:.0f}x{height:.0f} when upright, but {annotations.path} says "
            f"{stated_width:.0f}x{stated_height:.0f}: its boxes would not fit. Was it resized, or "
            "labelled without its EXIF rotation?"
        )
    return dataclasses.replace(annotations, sizes=sizes, sizes_are_assumed=False)


def usable(annotations: Annotations, warn: bool = True) -> Annotations:
    """Cleaned, with one warning for all that cleaning changed."""
    annotations = annotations.cleaned()
    if annotations.problems and warn:
        logger.warning(annotations.describe_problems())
    annotations.require_objects()
    return annotations
