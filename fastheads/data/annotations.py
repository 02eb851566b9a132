"""An annotation file in memory, whatever its format, and its cleaning."""

import dataclasses
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from fastheads.inputs.categories import Category, Id
from fastheads.inputs.errors import InputError


@dataclass
class Annotations:
    """Images and boxes as the file has them. Arrays have a row for each box, except `sizes`."""

    path: Path
    categories: list[Category]
    image_ids: list[Id]
    file_names: list[str]
    sizes: np.ndarray  # [images, 2] width and height; NaN where the file does not say
    images: np.ndarray  # an index into the images, or -1 for an unknown one
    labels: np.ndarray  # an index into the categories, or -1
    boxes: np.ndarray  # x, y, width, height; NaN where there is none
    areas: np.ndarray  # NaN where there is none
    crowd: np.ndarray  # also those marked to be ignored
    sizes_are_assumed: bool = False
    problems: Counter[str] = field(default_factory=Counter)
    misreading: str | None = None  # why cleaning took the boxes for another convention's

    def keeping(self, rows: np.ndarray) -> "Annotations":
        columns = ("images", "labels", "boxes", "areas", "crowd")
        return dataclasses.replace(self, **{name: getattr(self, name)[rows] for name in columns})

    def of_images(self, chosen: np.ndarray) -> "Annotations":
        """For cleaned annotations, and indices in any order."""
        renumbered = np.full(len(self.image_ids), -1)
        renumbered[chosen] = np.arange(len(chosen))
        subset = dataclasses.replace(
            self,
            image_ids=[self.image_ids[i] for i in chosen],
            file_names=[self.file_names[i] for i in chosen],
            sizes=self.sizes[chosen],
            images=renumbered[self.images],
        )
        return subset.keeping(subset.images >= 0)

    def cleaned(self) -> "Annotations":
        """Without the boxes that cannot be used, and clipped to their images. See `problems`."""
        problems = self.problems.copy()
        usable = np.ones(len(self.boxes), bool)

        def drop(faulty: Any, why: str) -> None:
            problems[f"boxes dropped: {why}"] = int((faulty & usable).sum())
            usable[faulty] = False

        drop(self.images < 0, "their image is not listed")
        drop(self.labels < 0, "their category is not listed")
        drop(~np.isfinite(self.boxes).all(1), "no coordinates")
        backwards = np.nan_to_num(self.boxes[:, 2:]).clip(max=0)  # dragged leftwards or upwards
        stated = np.hstack([self.boxes[:, :2] + backwards, np.abs(self.boxes[:, 2:])])
        drop((stated[:, 2:] == 0).any(1), "zero size")
        limits = np.append(np.nan_to_num(self.sizes, nan=np.inf), [[np.inf] * 2], 0)[self.images]
        low, high = stated[:, :2], stated[:, :2] + np.nan_to_num(stated[:, 2:])
        with np.errstate(invalid="ignore", over="ignore"):
            misreading = _misreading(self.boxes[usable], self.images[usable], limits[usable])
            clipped = np.hstack([low.clip(0, limits), high.clip(0, limits) - low.clip(0, limits)])
            drop((clipped[:, 2:] <= 0).any(1), "outside the image")
            moved = (np.abs(clipped - stated) > 0.01).any(1)
            boxes = np.where(moved[:, None], clipped, stated)
            box_areas = boxes[:, 2] * boxes[:, 3]
            # A mask's area is about its box's at most. Some tools write the whole image's.
            impossible = ~moved & (self.areas > 1.5 * box_areas + 16)
        problems["boxes of negative size turned round"] = int((backwards.any(1) & usable).sum())
        problems["boxes clipped to the image"] = int((moved & usable).sum())
        problems["areas replaced: far larger than their boxes"] = int((impossible & usable).sum())
        areas = np.where(impossible | ~(self.areas > 0), box_areas, self.areas)
        return dataclasses.replace(
            self, boxes=boxes, areas=areas, problems=+problems, misreading=misreading
        ).keeping(usable)

    def objects_per_image(self) -> np.ndarray:
        """For cleaned annotations."""
        return np.bincount(self.images[~self.crowd], minlength=len(self.image_ids))

    def describe_problems(self) -> str:
        return f"{self.path}: " + "; ".join(
            f"{count} {what}" for what, count in self.problems.items()
        )

    def require_objects(self) -> None:
        if self.misreading:
            raise InputError(f"{self.path}: {self.misreading}")
        if len(self.crowd) == 0:
            raise InputError(f"{self.path} has no usable boxes")
        if self.crowd.all():
            raise InputError(
                f"every annotation in {self.path} is a crowd (iscrowd=1) or has ignore=1, and those "
                "are not trained on or scored. CVAT exports masks so: export boxes or polygons, or "
                "set these fields to 0"
            )


def within_one_pixel(boxes: np.ndarray) -> np.ndarray:
    """Whether each box has only numbers that could be fractions of the image's size."""
    return (np.abs(boxes) <= 1.05).all(1)


def _misreading(boxes: np.ndarray, images: np.ndarray, sizes: np.ndarray) -> str | None:
    """Why the boxes cannot be what their format asks for. `sizes` has a row for each box."""
    tiny = within_one_pixel(boxes)
    # A merged file may have fractions for only some images. A lone 0, 0, 1, 1 is a placeholder.
    fractions = tiny & (tiny.all() | (boxes % 1 != 0).any(1) & ~np.isin(images, images[~tiny]))
    if fractions.any():
        return (
            f"{fractions.sum()} boxes, such as {boxes[fractions][0].round(4).tolist()}, look like "
            "fractions of the image's size: boxes must be in pixels"
        )
    fit_as_corners = (boxes[:, 2:] >= boxes[:, :2]) & (boxes[:, 2:] <= sizes + 1)
    far_out = (boxes[:, :2] + boxes[:, 2:] > 1.1 * sizes).any(1)
    if fit_as_corners.all() and far_out.sum() >= max(3, len(boxes) / 10):
        return (
            f"the boxes look like corners, x1, y1, x2, y2: all of them fit as such, and as x, y, "
            f"width, height {far_out.sum()} leave their images, such as {boxes[far_out][0].tolist()}"
        )
    return None
