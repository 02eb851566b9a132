"""The two CSV formats of Global Wheat Head Detection."""

import csv
import itertools
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fastheads.data.annotations import Annotations
from fastheads.inputs.categories import Category
from fastheads.inputs.errors import InputError

COLUMNS_2020, COLUMNS_2021 = ("image_id", "bbox"), ("image_name", "boxesstring")
SIZE_2021 = (1024, 1024)
TITLE_LINES = 50  # the header is looked for this far down
MAX_CELL = 2**31 - 1  # the csv module's own limit is about 7,000 boxes
Row = dict[str, str]


def read(path: Path) -> Annotations:
    ids: dict[str, int] = {}
    names, sizes, images, boxes = [], [], [], []
    repeats: Counter[str] = Counter()
    is_2021 = False
    for line, row in _rows(path):
        is_2021 = COLUMNS_2021[1] in row
        name, text = (row[column] for column in (COLUMNS_2021 if is_2021 else COLUMNS_2020))
        if not name:
            raise InputError(f"{path}, line {line}: the image has no name")
        if not text:  # perhaps no image at all, but a total or a note
            raise InputError(
                f"{path}, line {line}: {name!r} has no boxes; if it is an image, write no_box"
            )
        # A 2021 row is an image, even if its name has come before. A 2020 row is a box.
        repeats[name] += is_2021
        key = name if repeats[name] <= 1 else f"{name}#{repeats[name]}"
        if key not in ids:
            ids[key] = len(ids)
            names.append(name if Path(name).suffix else name + (".png" if is_2021 else ".jpg"))
            size = f"{row.get('width') or 'nan'} {row.get('height') or 'nan'}"
            sizes.append(SIZE_2021 if is_2021 else _numbers(size, 2, path, line))
            if any(side % 1 > 0 for side in sizes[-1]):
                raise InputError(
                    f"{path}, line {line}: the size must be in whole pixels, got {size}"
                )
        if text.lower() == "no_box":
            continue
        for part in filter(
            str.strip, text.split(";") if is_2021 else [text.strip("[]").replace(",", " ")]
        ):
            x, y, a, b = _numbers(part, 4, path, line)
            boxes.append((x, y, a - x, b - y) if is_2021 else (x, y, a, b))
            images.append(ids[key])
    annotations = Annotations(
        path,
        [Category(1, "wheat head")],
        list(ids),
        names,
        np.array(sizes, float).reshape(-1, 2),
        np.array(images, np.int64),
        np.zeros(len(boxes), np.int64),
        np.array(boxes, float).reshape(-1, 4),
        np.full(len(boxes), np.nan),
        np.zeros(len(boxes), bool),
        sizes_are_assumed=is_2021,
    )
    why = "rows repeat an image's name: their boxes may belong to another picture"
    annotations.problems[why] = len(ids) - len(repeats)
    return annotations


def has_header(path: Path) -> bool:
    try:
        with path.open(encoding="utf-8-sig", errors="replace", newline="") as stream:
            return bool(_find_header(stream, path))
    except (InputError, csv.Error):
        return False


def _numbers(text: str, count: int, path: Path, line: int) -> list[float]:
    try:
        values = [float(word) for word in text.split()]
    except ValueError:
        values = []
    if len(values) != count:
        raise InputError(f"{path}, line {line}: expected {count} numbers, got {text[:80]!r}")
    return values


def _rows(path: Path) -> Iterator[tuple[int, Row]]:
    """Each row that is not empty, by lower-case column name, with its line number."""
    usual_limit = csv.field_size_limit(MAX_CELL)
    try:
        with path.open(encoding="utf-8-sig", newline="") as stream:
            header_line, separator, header = _find_header(stream, path)
            reader = csv.reader(stream, delimiter=separator, skipinitialspace=True, strict=True)
            for cells in reader:
                cells, line = [cell.strip() for cell in cells], header_line + reader.line_num
                if any(cells[len(header) :]):
                    raise InputError(
                        f"{path}, line {line}: more cells than the header has; "
                        f"a cell that holds {separator!r} needs quotes"
                    )
                if any(cells) and _names(cells) != header:
                    yield (
                        line,
                        dict(itertools.zip_longest(header, cells[: len(header)], fillvalue="")),
                    )
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text: save it as CSV in UTF-8") from error
    except csv.Error as error:
        raise InputError(f"{path} is not valid CSV: {error}") from error
    finally:
        csv.field_size_limit(usual_limit)


def _names(cells: list[str]) -> list[str]:
    return [
        cell.strip().lower().replace(" ", "_").replace("boxes_string", "boxesstring")
        for cell in cells
    ]


def _find_header(lines: Iterator[str], path: Path) -> tuple[int, str, list[str]]:
    for number, line in enumerate(itertools.islice(lines, TITLE_LINES), 1):
        for separator in ",;\t|":
            header = _names(
                next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            )
            if any(set(columns) <= set(header) for columns in (COLUMNS_2020, COLUMNS_2021)):
                return number, separator, header
    raise InputError(
        f"{path} has no Global Wheat header: it needs the columns image_name and BoxesString, "
        "or image_id and bbox"
    )
