"""COCO JSON, as labelling tools write it."""

import gc
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from fastheads.data import coco_boxes
from fastheads.data.annotations import Annotations
from fastheads.inputs.categories import Category, Id
from fastheads.inputs.errors import InputError

Records = list[dict[str, Any]]


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Its scans of millions of new, acyclic objects would take half the time."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _without_mask(record: dict[str, Any]) -> dict[str, Any]:
    """Masks are most of a file, and dropping each as it is parsed saves most of the memory."""
    if coco_boxes.has_box(record):
        record.pop("segmentation", None)
    return record


def read_json(path: Path) -> Any:
    try:
        with _without_garbage_collection():
            return json.loads(path.read_bytes(), object_hook=_without_mask)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from error


def records_of(value: Any, what: str, path: Path) -> Records:
    if not isinstance(value, list) or not all(type(record) is dict for record in value):
        raise InputError(f"{path} must have a list of objects for its {what}")
    return value


def numbers(values: Sequence[Any], width: int | None, what: str, path: Path) -> np.ndarray:
    """As float64, with NaN for null. `width` is the length of each entry, if they are lists."""
    shape = () if width is None else (width,)
    try:
        return np.array(values, np.float64).reshape(len(values), *shape)
    except (ValueError, TypeError, OverflowError):
        pass
    for index, value in enumerate(values):  # slowly, to name the one at fault
        try:
            np.array(value, np.float64).reshape(shape)
        except (ValueError, TypeError, OverflowError):
            wanted = "a number" if width is None else f"{width} numbers"
            raise InputError(
                f"{path}: {what.format(index)} must be {wanted}, got {str(value)[:80]}"
            ) from None
    raise InputError(f"{path}: {what.format('...')} is not always nested alike")


def index_of(ids: Sequence[Id], what: str, path: Path) -> dict[Any, int]:
    """Also finds 7 by "7", and the other way round, unless the file has both."""
    index: dict[Any, int] = {}
    for position, value in enumerate(ids):
        if type(value) not in (int, str, float):
            raise InputError(f"{path}: {what}[{position}] needs a number or text as its id")
        if index.setdefault(value, position) != position:
            raise InputError(f"{path}: two {what} have the id {value!r}")
    others = {
        int(value)
        if isinstance(value, str) and value.isdecimal() and len(value) < 40
        else str(value): position
        for value, position in index.items()
    }
    return others | index


def look_up(records: Records, key: str, index: dict[Any, int], path: Path) -> np.ndarray:
    try:
        return np.array([index.get(record.get(key), -1) for record in records], np.int64)
    except TypeError:
        raise InputError(f"{path}: every {key} must be a number or text") from None


def read(path: Path) -> Annotations:
    with _without_garbage_collection():
        return _convert(read_json(path), path)


def _convert(document: Any, path: Path) -> Annotations:
    if not isinstance(document, dict):
        raise InputError(f"{path} is not a COCO annotation file: it has no images and categories")
    images = records_of(document.get("images"), "images", path)
    records = records_of(document.get("annotations") or [], "annotations", path)
    categories = records_of(document.get("categories"), "categories", path)
    image_ids: list[Any] = [image.get("id") for image in images]
    category_ids: list[Any] = [category.get("id") for category in categories]
    labels = look_up(records, "category_id", index_of(category_ids, "categories", path), path)

    # Roboflow lists a parent of the real classes, with no boxes of its own.
    boxes_of = np.bincount(labels + 1, minlength=len(categories) + 1)[1:]
    parents = {
        str(c.get("supercategory")) for c in categories if c.get("supercategory") != c.get("name")
    }
    parents |= {
        str(c.get("supercategory")) for c, count in zip(categories, boxes_of, strict=True) if count
    }
    is_class = np.array(
        [
            count > 0 or str(c.get("name")) not in parents - {"None"}
            for c, count in zip(categories, boxes_of, strict=True)
        ],
        bool,
    )
    sizes = numbers(
        [[image.get("width"), image.get("height")] for image in images],
        2,
        "the size of images[{}]",
        path,
    )
    boxes = numbers(list(map(coco_boxes.stated_box, records)), 4, "annotations[{}].bbox", path)
    rotated = coco_boxes.upright(boxes, records, path)
    # CVAT keeps a track's box on a frame that the object has left.
    outside = np.array([coco_boxes.attribute(r, "outside") is True for r in records], bool)
    boxes[outside] = np.nan
    areas, crowd, ignore = (
        numbers([record.get(key) for record in records], None, f"annotations[{{}}].{key}", path)
        for key in ("area", "iscrowd", "ignore")
    )
    annotations = Annotations(
        path,
        [
            Category(c["id"], str(c.get("name") or c["id"]))
            for c, kept in zip(categories, is_class, strict=True)
            if kept
        ],
        image_ids,
        [
            str(image.get("file_name") or str(image.get("coco_url") or "").rpartition("/")[2])
            for image in images
        ],
        np.where((sizes > 0).all(1, keepdims=True), sizes, np.nan),
        look_up(records, "image_id", index_of(image_ids, "images", path), path),
        np.append(is_class.cumsum() - 1, -1)[labels],
        boxes,
        areas,
        (crowd > 0) | (ignore > 0),
    )
    annotations.problems["rotated boxes replaced by the upright ones around them"] = rotated
    return annotations
