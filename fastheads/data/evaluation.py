"""COCO scores, through pycocotools."""

import contextlib
import io
import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import numpy as np

from fastheads.data import coco
from fastheads.data.annotations import Annotations, within_one_pixel
from fastheads.data.finding import ImageFinder
from fastheads.data.reading import check_file_size
from fastheads.inputs.categories import Category
from fastheads.inputs.errors import InputError

logger = logging.getLogger("fastheads")
Scores = dict[str, Any]
OWN_IDS = "predict --annotations writes that file's ids"


class Results(NamedTuple):
    """Detections, a row each. `images` and `labels` index the annotations' lists."""

    images: np.ndarray
    labels: np.ndarray
    boxes: np.ndarray  # x, y, width, height
    scores: np.ndarray

    @staticmethod
    def joined(parts: Sequence["Results"]) -> "Results":
        none = Results(np.zeros(0, int), np.zeros(0, int), np.zeros((0, 4)), np.zeros(0))
        return Results(*map(np.concatenate, zip(none, *parts, strict=True)))


def _plain(name: Any) -> str:
    return " ".join(str(name).casefold().split())


def label_map(
    categories: Sequence[Category], annotations: Annotations, warn: bool = True
) -> np.ndarray:
    """For each of a model's labels, the file's label of the same name, or -1."""
    theirs = annotations.categories
    by_name = {category.name: label for label, category in enumerate(theirs)}
    exact = {category: label for label, category in enumerate(theirs)}  # tells equal names apart
    uses = Counter(_plain(c.name) for c in theirs) | Counter(_plain(c.name) for c in categories)
    loosely = {_plain(c.name): label for label, c in enumerate(theirs) if uses[_plain(c.name)] == 1}
    labels = np.array(
        [exact.get(c, by_name.get(c.name, loosely.get(_plain(c.name), -1))) for c in categories]
    )
    if (labels < 0).all():
        raise InputError(
            f"{annotations.path} has none of the model's classes: it has {[c.name for c in theirs[:5]]}, "
            f"and the model {[c.name for c in categories[:5]]}"
        )
    unknown = [theirs[label].name for label in np.setdiff1d(annotations.labels, labels)]
    if unknown and warn:
        logger.warning(
            "%s has classes that the model lacks, which score 0: %s", annotations.path, unknown
        )
    return labels


def read_results(path: Path, annotations: Annotations) -> Results:
    """A COCO results file. Where an entry has a `file_name` and no known id, that finds its image."""
    check_file_size(path)
    records = coco.records_of(coco.read_json(path), "detections", path)
    images = _images_of(records, annotations, path)
    ids = [category.id for category in annotations.categories]
    labels = coco.look_up(records, "category_id", coco.index_of(ids, "categories", path), path)
    boxes = coco.numbers(
        [record.get("bbox") for record in records], 4, "the bbox of detection {}", path
    )
    scores = coco.numbers(
        [record.get("score") for record in records], None, "the score of detection {}", path
    )
    for key, found in (("image_id", images), ("category_id", labels)):
        if (unknown := found < 0).any():
            row = unknown.argmax()
            raise InputError(
                f"{path}: detection {row} has the {key} {records[row].get(key)!r}, which {annotations.path} lacks. {OWN_IDS}"
            )
    if not (finite := np.isfinite(np.column_stack([boxes, scores])).all(1)).all():
        raise InputError(f"{path}: detection {finite.argmin()} needs a finite bbox and score")
    if len(boxes) and within_one_pixel(boxes).all():
        raise InputError(f"{path}: the boxes look like fractions, but must be in pixels")
    names = [_plain(category.name) for category in annotations.categories]
    for number, (record, label) in enumerate(zip(records, labels.tolist(), strict=True)):
        if (name := record.get("category_name")) is not None and _plain(name) != names[label]:
            raise InputError(
                f"{path}: detection {number} is a {name!r} with the category_id {ids[label]!r}, but in "
                f"{annotations.path} that id is {annotations.categories[label].name!r}. {OWN_IDS}"
            )
    return Results(images, labels, boxes, scores)


def _images_of(records: coco.Records, annotations: Annotations, path: Path) -> np.ndarray:
    """Each detection's image, or -1. Its `image_id` and its `file_name` must agree."""
    listed = annotations.file_names
    images = coco.look_up(
        records, "image_id", coco.index_of(annotations.image_ids, "images", path), path
    )
    file_names = {str(record["file_name"]) for record in records if record.get("file_name")}
    if not file_names:
        return images
    files = {name: Path(name.replace("\\", "/")) for name in sorted(file_names)}
    images_of = defaultdict(list)
    for image, file in enumerate(ImageFinder(files=list(files.values())).find_all(listed)):
        images_of[file].append(image)
    for row, record in enumerate(records):
        if not (name := str(record.get("file_name") or "")):
            continue
        image, named = images[row], images_of[files[name]]
        if image < 0:
            images[row] = named[0] if len(named) == 1 else -1
        elif (
            image not in named and listed[image] and (named or _stem(name) != _stem(listed[image]))
        ):
            raise InputError(
                f"{path}: detection {row} is in {name!r} with the image_id {record['image_id']!r}, "
                f"but in {annotations.path} that id is {listed[image]!r}. {OWN_IDS}"
            )
    return images


def _stem(file_name: str) -> str:
    return PureWindowsPath(file_name).stem.lower()


def _coco_index(annotations: Annotations, **columns: np.ndarray) -> Any:
    """Everything is renumbered: ids may be text, and COCOeval takes annotation 0 for no match."""
    from pycocotools.coco import COCO

    index = COCO()
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    index.dataset = {
        "images": [{"id": image} for image in range(len(annotations.image_ids))],
        "categories": [{"id": label} for label in range(len(annotations.categories))],
        "annotations": [
            dict(zip(columns, row, strict=True), id=number) for number, row in enumerate(rows, 1)
        ],
    }
    index.createIndex()
    return index


def score(annotations: Annotations, results: Results, max_detections: int = 100) -> Scores:
    """The twelve COCO figures and `per_class`, as fractions; None where there is nothing to score."""
    from pycocotools.cocoeval import COCOeval

    # COCOeval breaks ties between scores in the order of the image ids.
    ids = annotations.image_ids
    ranks = np.argsort(sorted(range(len(ids)), key=lambda i: (isinstance(ids[i], str), ids[i])))
    with contextlib.redirect_stdout(io.StringIO()):
        truth = _coco_index(
            annotations,
            image_id=ranks[annotations.images],
            category_id=annotations.labels,
            bbox=annotations.boxes,
            area=annotations.areas,
            iscrowd=annotations.crowd.astype(int),
        )
        found = _coco_index(
            annotations,
            image_id=ranks[results.images],
            category_id=results.labels,
            bbox=results.boxes,
            area=results.boxes[:, 2] * results.boxes[:, 3],
            score=results.scores,
        )
        evaluation = COCOeval(truth, found, "bbox")
        evaluation.params.maxDets = [1, 10, max_detections]
        evaluation.evaluate()
        evaluation.accumulate()
    # Its own summary assumes a limit of 100. The axes are IoU, (recall,) class, size and limit.
    precision, recall = evaluation.eval["precision"][..., -1], evaluation.eval["recall"]
    sizes = list(enumerate("sml", 1))
    uses = Counter(category.name for category in annotations.categories)
    return {
        "AP": _mean(precision[..., 0]),
        "AP50": _mean(precision[0, ..., 0]),
        "AP75": _mean(precision[5, ..., 0]),
        **{f"AP{size}": _mean(precision[..., i]) for i, size in sizes},
        **{
            f"AR{limit}": _mean(recall[:, :, 0, i])
            for i, limit in enumerate(evaluation.params.maxDets)
        },
        **{f"AR{size}": _mean(recall[:, :, i, -1]) for i, size in sizes},
        "per_class": {
            name if uses[name] == 1 else f"{name} (id {id})": _mean(precision[:, :, label, 0])
            for label, (id, name) in enumerate(annotations.categories)
        },
    }


def _mean(values: np.ndarray) -> float | None:
    return float(values[values >= 0].mean()) if (values >= 0).any() else None
