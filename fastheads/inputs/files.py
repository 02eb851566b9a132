"""Listing files, and writing them without losing earlier ones, even when interrupted."""

import itertools
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from fastheads.inputs.errors import InputError


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A stream whose contents become `path` once they are all on disk."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial.open("wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:
        cause = error if isinstance(error, OSError) else error.__context__  # torch.save wraps it
        if not isinstance(cause, OSError) or cause.errno is None:
            raise
        raise OSError(cause.errno, f"cannot write {path}: {cause.strerror}") from error
    finally:
        with suppress(OSError):
            partial.unlink()


def remove_partial_files(folder: Path) -> None:
    """Those that `replacing` left when its process was killed. Nothing may be writing there."""
    for partial in folder.glob(".*.partial"):
        partial.unlink()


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
        folder = default.with_name(f"{default.name}-{number}") if number > 1 else default
        with suppress(FileExistsError):
            folder.mkdir(parents=True)
            break
    return folder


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
