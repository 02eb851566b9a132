"""Writing files without losing earlier ones, even when interrupted."""

import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from fastheads.errors import InputError


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A stream whose contents become `path` once they are all on disk."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def new_folder(chosen: Path | None, default: Path, hint: str = "") -> Path:
    """The chosen folder, which must be new or empty, or else `default` with a free number."""
    if chosen is not None:
        chosen.mkdir(parents=True, exist_ok=True)
        if any(chosen.iterdir()):
            raise InputError(
                f"{chosen} is not empty: choose another --out{f'; {hint}' if hint else ''}"
            )
        return chosen
    for number in itertools.count(1):
        folder = default.with_name(default.name + f"-{number}" * (number > 1))
        with suppress(FileExistsError):
            folder.mkdir(parents=True)
            break
    return folder
