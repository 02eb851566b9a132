"""Reads an annotation file in any format, and finds its images."""

import dataclasses
import functools
import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PureWindowsPath

import numpy as np

from fastheads.data import coco, wheat
from fastheads.data.annotations import Annotations
from fastheads.errors import InputError

MAX_FILE_BYTES = 2 << 30


def check_file_size(path: Path) -> None:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_FILE_BYTES >> 30} GiB")


def read_annotations(path: Path) -> Annotations:
    """As the file stands: see `Annotations.cleaned`."""
    check_file_size(path)
    return (wheat if path.suffix.lower() in (".csv", ".tsv", ".txt") else coco).read(path)


def base_name(file_name: str) -> str:
    return PureWindowsPath(file_name).name  # it splits at both kinds of slash


def images_by_name(annotations: Annotations) -> dict[str, int]:
    """The index of each image whose base name no other has."""
    names = [base_name(name) for name in annotations.file_names]
    uses = Counter(names)
    return {name: index for index, name in enumerate(names) if uses[name] == 1}


class ImageFolder:
    """Finds images by their relative path, or else by a base name that only one file has."""

    def __init__(self, root: Path) -> None:
        if not root.is_dir():
            raise InputError(f"the image folder {root} does not exist")
        self.root = root

    @functools.cached_property
    def _by_name(self) -> dict[str, list[Path]]:
        found = defaultdict(list)
        for path in files_under(self.root):
            found[path.name.lower()].append(path)
        return found

    def find(self, file_name: str) -> Path:
        parts = PureWindowsPath(file_name)
        if (
            not parts.anchor
            and ".." not in parts.parts
            and os.path.isfile(direct := self.root.joinpath(*parts.parts))
        ):
            return direct
        candidates = self._by_name.get(parts.name.lower(), [])
        if len(candidates) == 1:
            return candidates[0]
        if candidates:
            raise InputError(f"the image {file_name!r} could be {candidates[0]} or {candidates[1]}")
        raise InputError(f"the image {file_name!r} is not under {self.root}")


def files_under(root: Path) -> list[Path]:
    """In order, through links to folders too, each folder once, and without hidden files."""
    files, seen = [], set()
    for folder, children, names in os.walk(root, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:
            children.clear()
            continue
        seen.add(real)
        children[:] = sorted(child for child in children if not child.startswith("."))
        files += [Path(folder, name) for name in sorted(names) if not name.startswith(".")]
    return files


def with_images(annotations: Annotations, root: Path | None) -> tuple[Annotations, list[Path]]:
    """Opens every image's header, and gives the annotations with the true sizes, and the paths."""
    from fastheads.data.images import read_size

    folder = ImageFolder(root or annotations.path.parent)
    paths = _find_all(folder, annotations.file_names)
    with ThreadPoolExecutor(8) as pool:
        sizes = np.array(list(pool.map(read_size, paths)), float).reshape(-1, 2)
    differs = (np.abs(sizes - annotations.sizes) > 0.5).any(1) & (not annotations.sizes_are_assumed)
    for index in differs.nonzero()[0]:
        (width, height), (stated_width, stated_height) = sizes[index], annotations.sizes[index]
        raise InputError(
            f"{paths[index]} is {width:.0f}x{height:.0f} when upright, but {annotations.path} says "
            f"{stated_width:.0f}x{stated_height:.0f}: its boxes would not fit. Was it resized, or "
            "labelled without its EXIF rotation?"
        )
    return dataclasses.replace(annotations, sizes=sizes, sizes_are_assumed=False), paths


def _find_all(folder: ImageFolder, file_names: Sequence[str]) -> list[Path]:
    paths, errors = [], []
    for file_name in file_names:
        try:
            paths.append(folder.find(file_name))
        except InputError as error:
            errors.append(error)
    if errors:
        more = f", and {len(errors) - 1} more cannot be found" if len(errors) > 1 else ""
        raise InputError(f"{errors[0]}{more}; --images names their folder")
    return paths
