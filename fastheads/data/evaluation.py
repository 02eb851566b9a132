"""COCO scores, through pycocotools."""

import contextlib
import io
import logging
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fastheads.categories import Category
from fastheads.data import coco
from fastheads.data.annotations import Annotations
from fastheads.data.reading import base_name, check_file_size, images_by_name
from fastheads.errors import InputError

logger = logging.getLogger("fastheads")
Scores = dict[str, Any]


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


def label_map(
    categories: Sequence[Category], annotations: Annotations, warn: bool = True
) -> np.ndarray:
    """For each of a model's labels, the file's label of the same name, or -1."""
    theirs = annotations.categories
    by_name = {category.name: label for label, category in enumerate(theirs)}
    exact = {category: label for label, category in enumerate(theirs)}  # tells equal names apart
    labels = np.array(
        [exact.get(category, by_name.get(category.name, -1)) for category in categories]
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
    images = coco.look_up(
        records, "image_id", coco.index_of(annotations.image_ids, "images", path), path
    )
    by_name = images_by_name(annotations)
    for row in np.flatnonzero(images < 0):
        images[row] = by_name.get(base_name(str(records[row].get("file_name"))), -1)
    ids = [category.id for category in annotations.categories]
    labels = coco.look_up(records, "category_id", coco.index_of(ids, "categories", path), path)
    boxes = coco.numbers(
        [record.get("bbox") for record in records], 4, "the bbox of detection {}", path
    )
    scores = coco.numbers(
        [record.get("score") for record in records], None, "the score of detection {}", path
    )
    for key, found in (("image_id", images), ("category_id", labels)):
        for row in np.flatnonzero(found < 0):
            raise InputError(
                f"{path}: detection {row} has the {key} {records[row].get(key)!r}, which {annotations.path} lacks"
            )
    for row in np.flatnonzero(~np.isfinite(np.column_stack([boxes, scores])).all(1)):
        raise InputError(f"{path}: detection {row} needs a finite bbox and score")
    return Results(images, labels, boxes, scores)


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
