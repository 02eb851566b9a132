"""The upright box that a COCO annotation stands for, in the forms that tools give it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fastheads.inputs.errors import InputError

Record = dict[str, Any]
NO_BOX = [np.nan] * 4
# detectron2's values of bbox_mode for pixels, as JSON has them and as their text.
CORNERS, CORNER_AND_SIZE = (0, "BoxMode.XYXY_ABS"), (None, 1, "BoxMode.XYWH_ABS")


def has_box(record: Record) -> bool:
    """Some tools write an empty list or four zeros beside a mask."""
    return bool(box := record.get("bbox")) and box != [0, 0, 0, 0]


def stated_box(record: Record) -> Any:
    if has_box(record):
        return record["bbox"]
    return _around_mask(record.get("segmentation")) or record.get("bbox") or NO_BOX


def _around_mask(mask: Any) -> Sequence[float] | None:
    try:
        if isinstance(mask, dict):
            return _around_runs(mask)
        points = np.hstack([np.array(part, float).ravel() for part in mask]).reshape(-1, 2)
        return [*points.min(0), *np.ptp(points, 0)]
    except (KeyError, TypeError, ValueError, OverflowError):
        return None


def _around_runs(mask: Record) -> Sequence[float] | None:
    from pycocotools import mask as masks

    height, width = mask["size"]
    if not (0 < height < 2**31 and 0 < width < 2**31):
        return None
    encoded: Any = mask
    if isinstance(mask["counts"], list):
        encoded = masks.frPyObjects(encoded, height, width)
    return masks.toBbox(encoded).tolist()


def attribute(record: Record, name: str) -> Any:
    """CVAT and Datumaro keep what COCO has no field for under `attributes`."""
    attributes = record.get("attributes")
    return attributes.get(name) if type(attributes) is dict else None


def _degrees(record: Record) -> float:
    try:
        return float(attribute(record, "rotation") or 0) if has_box(record) else 0
    except (TypeError, ValueError, OverflowError):  # a label's own attribute, such as "left"
        return 0


def upright(boxes: np.ndarray, records: Sequence[Record], path: Path) -> int:
    """Makes the stated boxes x, y, width and height, in place. Gives how many were rotated."""
    rotated = 0
    for row, record in enumerate(records):
        mode = record.get("bbox_mode")
        if mode in CORNERS:
            boxes[row, 2:] -= boxes[row, :2] * has_box(record)
        elif mode not in CORNER_AND_SIZE:
            raise InputError(
                f"{path}: annotations[{row}] has the bbox_mode {str(mode)[:80]}; only 0 (corners) "
                "and 1 (corner and size), in pixels, are supported"
            )
        if "attributes" in record and (degrees := _degrees(record)) % 180:
            # About its centre. Rounding makes a quarter turn exact.
            cos, sin = np.abs([np.cos(np.radians(degrees)), np.sin(np.radians(degrees))]).round(15)
            size = np.array([[cos, sin], [sin, cos]]) @ np.abs(boxes[row, 2:])
            boxes[row] = *(boxes[row, :2] + (boxes[row, 2:] - size) / 2), *size
            rotated += 1
    return rotated
