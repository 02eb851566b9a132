"""What `fastheads predict` reads and writes."""

import json
import logging
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from fastheads.data import drawing
from fastheads.data.annotations import Annotations
from fastheads.data.evaluation import label_map
from fastheads.data.finding import ImageFinder, Missing
from fastheads.data.images import is_own_picture
from fastheads.inputs.categories import Category, Id
from fastheads.inputs.errors import InputError
from fastheads.inputs.files import files_under, replacing

logger = logging.getLogger("fastheads")
SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".tif", ".tiff"),
    *(".webp", ".gif", ".ppm", ".pgm", ".jp2", ".avif"),
)


def _report(names: Sequence[object], what: str) -> None:
    if names:
        more = f" and {len(names) - 5} more" if len(names) > 5 else ""
        logger.warning("%s: %s%s", what, ", ".join(map(str, names[:5])), more)


def images_to_read(inputs: Sequence[Path], annotations: Annotations | None) -> dict[Path, list[Id]]:
    """Each image file, with its ids. An annotation file may list one name twice."""
    for given in inputs:
        if not given.exists():
            raise InputError(f"{given} does not exist")
    inputs = list({given.absolute(): given for given in inputs}.values())
    if annotations is not None:
        return _listed_images(inputs, annotations)
    paths = [
        path for given in inputs for path in (_images_in(given) if given.is_dir() else [given])
    ]
    return {path: [str(path)] for path in paths}


def _images_in(folder: Path) -> list[Path]:
    images: list[Path] = []
    own: list[Path] = []
    others = []
    for path in files_under(folder):
        if path.suffix.lower() not in SUFFIXES:
            others.append(path)
        else:
            (own if is_own_picture(path) else images).append(path)
    # One of each kind comes first, so that a thousand labels do not hide a photograph.
    firsts = {path.suffix.lower(): path for path in reversed(others)}
    others = list(dict.fromkeys([*firsts.values(), *others]))
    _report(others, "Skipping files that are not named as images")
    _report(own, "Skipping pictures that fastheads drew")
    if not images:
        raise InputError(f"{folder} has no images")
    return images


def _listed_images(inputs: Sequence[Path], annotations: Annotations) -> dict[Path, list[Id]]:
    folders = [given for given in inputs if given.is_dir()]
    files = [given for given in inputs if not given.is_dir()]
    outcomes = ImageFinder(folders, files).find_all(annotations.file_names)
    ids, absent = defaultdict(list), []
    for id, name, outcome in zip(
        annotations.image_ids, annotations.file_names, outcomes, strict=True
    ):
        if not isinstance(outcome, Missing):
            ids[outcome].append(id)
        elif outcome.has_namesake and folders:
            raise InputError(outcome.why)
        else:
            absent.append(name)
    for path in files:
        if path not in ids:
            raise InputError(f"{annotations.path} does not have exactly one image that is {path}")
    if not ids:
        raise InputError(f"none of the images of {annotations.path} is under {folders[0]}")
    unlisted = [path for folder in folders for path in files_under(folder) if path not in ids]
    _report(unlisted, f"Skipping files that {annotations.path} does not list")
    _report(absent, f"Images of {annotations.path} that are not among the inputs")
    return ids


class Predictions:
    """Detections in COCO's results format, with the classes' ids in `annotations` if it has any."""

    def __init__(self, categories: Sequence[Category], annotations: Annotations | None) -> None:
        self.categories = categories
        self.written_as: list[Category | None] = list(categories)
        if annotations is not None and annotations.categories:
            labels = label_map(categories, annotations, warn=False)
            self.written_as = [annotations.categories[i] if i >= 0 else None for i in labels]
            _report(
                [categories[label].name for label in np.flatnonzero(labels < 0).tolist()],
                f"Leaving out of the results the classes that {annotations.path} lacks",
            )
        self.entries: list[dict[str, Any]] = []
        self._drawn: Counter[str] = Counter()

    def add(
        self, path: Path, ids: Sequence[Id], boxes: np.ndarray, found: Mapping[str, Tensor]
    ) -> None:
        """`boxes` are those of `found`, as x, y, width and height."""
        columns = boxes.round(3).tolist(), found["labels"].tolist(), found["scores"].tolist()
        self.entries += [
            {
                "image_id": id,
                "category_id": category.id,
                "bbox": box,
                "score": score,
                "file_name": str(path),
                "category_name": category.name,
            }
            for id in ids
            for box, label, score in zip(*columns, strict=True)
            if (category := self.written_as[label])
        ]

    def draw(
        self,
        path: Path,
        pixels: Tensor,
        found: Mapping[str, Tensor],
        threshold: float,
        folder: Path,
    ) -> None:
        """Under the image's name, with a number if another drawing has that."""
        stem = path.stem
        while self._drawn[stem.lower()]:
            self._drawn[path.stem.lower()] += 1
            stem = f"{path.stem}-{self._drawn[path.stem.lower()]}"
        self._drawn[stem.lower()] = 1
        drawing.save(drawing.draw(pixels, found, self.categories, threshold), folder, stem)

    def write(self, path: Path) -> None:
        with replacing(path) as stream:
            stream.write(json.dumps(self.entries).encode())
