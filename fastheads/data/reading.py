"""Finds a data set's annotation file, and reads it in any format."""

import mmap
import re
from pathlib import Path

from fastheads.data import coco, wheat
from fastheads.data.annotations import Annotations
from fastheads.inputs.errors import InputError
from fastheads.inputs.files import files_under

MAX_FILE_BYTES = 2 << 30
TABLES = (".csv", ".tsv", ".txt")
# The first bytes of the formats that people bring and that are not read, by file suffix.
OTHER_FORMATS = {
    "YOLO": ((".txt", ".yaml", ".yml"), rb"\A\W*\d+(?:[ \t]+-?[\d.]+(?:e-\d+)?){4}|^(?:names|nc):"),
    "Pascal VOC": ((".xml",), rb"<annotation[\s>]"),
    "CVAT XML": ((".xml",), rb"<annotations[\s>]"),
}


def check_file_size(path: Path) -> None:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_FILE_BYTES >> 30} GiB")


def read_annotations(path: Path) -> Annotations:
    """As the file stands: see `Annotations.cleaned`. `path` may be a folder that holds one."""
    if path.is_dir():
        path = _only_annotation_file(path)
    check_file_size(path)
    _refuse_other_formats(path)
    return (wheat if path.suffix.lower() in TABLES else coco).read(path)


def default_image_folder(path: Path) -> Path:
    """For what `read_annotations` was given."""
    return path if path.is_dir() else path.parent


def _refuse_other_formats(path: Path) -> None:
    for name, (suffixes, pattern) in OTHER_FORMATS.items():
        if path.suffix.lower() in suffixes and path.is_file():
            with path.open("rb") as stream:
                if re.search(pattern, stream.read(4096), re.MULTILINE):
                    raise InputError(
                        f"{path} is in the {name} format, which is not supported: export the "
                        "labels as COCO JSON"
                    )


def _only_annotation_file(folder: Path) -> Path:
    """Of those nearest to the top, since runs and their data often lie further down."""
    files = [path for path in files_under(folder) if path.is_file()]
    for depth in sorted({len(path.parts) for path in files}):
        found = [path for path in files if len(path.parts) == depth and _holds_annotations(path)]
        if len(found) > 1:
            raise InputError(
                f"{folder} holds {len(found)} annotation files: name one, such as "
                + " or ".join(map(str, found[:3]))
            )
        if found:
            return found[0]
    for path in files:
        _refuse_other_formats(path)
    raise InputError(f"{folder} holds no annotation file in COCO JSON or Global Wheat CSV")


def _holds_annotations(path: Path) -> bool:
    if path.suffix.lower() in TABLES:
        return wheat.has_header(path)
    if path.suffix.lower() != ".json" or not path.stat().st_size:
        return False
    with path.open("rb") as stream, mmap.mmap(stream.fileno(), 0, prot=mmap.PROT_READ) as text:
        return any(text.find('"categories"'.encode(code)) >= 0 for code in ("utf-8", "utf-16-le"))
