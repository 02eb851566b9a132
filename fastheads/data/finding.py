"""Which file each of an annotation file's image names stands for."""

import functools
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from fastheads.data.images import is_own_picture
from fastheads.inputs.errors import InputError
from fastheads.inputs.files import files_under

Parts = tuple[str, ...]


class Missing(NamedTuple):
    why: str
    has_namesake: bool = False  # a file has its base name, but may be another picture


class _File(NamedTuple):
    path: Path
    folders: frozenset[str]  # those between it and the image folder, in lower case
    searched: bool  # found in a folder, and not named by the user


def parts_of(file_name: str) -> Parts:
    return PureWindowsPath(file_name).parts  # it splits at both kinds of slash


def _lower(parts: Parts) -> Parts:
    return tuple(part.lower() for part in parts)


def _is_foreign(parts: Parts) -> bool:
    """Whether its folders are those of another machine, and not within the data set."""
    return ".." in parts or any(part.endswith(("\\", ":")) for part in parts[:1])


class ImageFinder:
    """Finds images in `folders` and among `files`.

    A name is a path within a folder, or else the one file whose path ends most like it. Two different
    names never get the same file.
    """

    def __init__(self, folders: Sequence[Path] = (), files: Sequence[Path] = ()) -> None:
        for folder in folders:
            if not folder.is_dir():
                raise InputError(f"the image folder {folder} does not exist")
        self.folders, self.files = folders, files
        self.where = "among the files" if files else f"under {' or '.join(map(str, folders))}"

    @functools.cached_property
    def _by_ending(self) -> dict[Parts, list[_File]]:
        places = {
            path: path.relative_to(folder).parts
            for folder in self.folders
            for path in files_under(folder)
        }
        if self.files:
            shared = os.path.commonpath([os.path.abspath(path.parent) for path in self.files])
            places |= {path: Path(os.path.relpath(path, shared)).parts for path in self.files}
        by_ending, named = defaultdict(list), set(self.files)
        for path, place in places.items():
            file = _File(path, frozenset(_lower(place[:-1])), path not in named)
            parts = _lower(parts_of(os.path.abspath(path)))
            for start in range(len(parts)):
                by_ending[parts[start:]].append(file)
        return by_ending

    def find_all(self, file_names: Sequence[str]) -> list[Path | Missing]:
        names = [parts_of(name) for name in file_names]
        spelling = dict(zip(names, file_names, strict=True))
        listed_folders = {name[-2].lower() for name in spelling if name[1:] and _is_foreign(name)}
        found = {name: self._find(name, spelling[name], listed_folders) for name in spelling}
        claims = defaultdict(list)
        for name, (path, fit) in found.items():
            if isinstance(path, Path):
                claims[path].append((fit, name))
        outcomes = {name: outcome for name, (outcome, _) in found.items()}
        for path, rivals in claims.items():
            fits, ranked = zip(*sorted(rivals, reverse=True), strict=True)
            best, *others = ranked
            tied = bool(others) and fits[0] == fits[1]
            for name in ranked if tied else others:
                other = spelling[others[0] if name == best else best]
                why = f"{path} {'could as well be' if tied else 'is'} {other!r}"
                outcomes[name] = Missing(f"{self._absent(spelling[name])} ({why})", True)
        return [outcomes[name] for name in names]

    def require_all(self, file_names: Sequence[str]) -> list[Path]:
        outcomes = self.find_all(file_names)
        if missing := [outcome for outcome in outcomes if isinstance(outcome, Missing)]:
            more = f", and {len(missing) - 1} more cannot be found" if len(missing) > 1 else ""
            raise InputError(f"{missing[0].why}{more}; --images names their folder")
        return [outcome for outcome in outcomes if isinstance(outcome, Path)]

    def _absent(self, spelling: str) -> str:
        return f"the image {spelling!r} is not {self.where}"

    def _find(
        self, name: Parts, spelling: str, listed_folders: set[str]
    ) -> tuple[Path | Missing, float]:
        """The file, and how well it fits the name."""
        foreign = _is_foreign(name)
        direct = (folder.joinpath(*name) for folder in self.folders if not foreign)
        paths, fit = [path for path in dict.fromkeys(direct) if os.path.isfile(path)], float("inf")
        if not paths:
            files, fit = self._ending_most_like(name)
            paths = [file.path for file in files]
            if len(files) == 1 and _lies_elsewhere(files[0], name, fit, listed_folders):
                return Missing(f"{self._absent(spelling)} ({paths[0]} lies elsewhere)", True), 0
        if len(paths) > 1:
            return Missing(f"the image {spelling!r} could be {paths[0]} or {paths[1]}", True), 0
        return (paths[0], fit) if paths else (Missing(self._absent(spelling)), 0)

    def _ending_most_like(self, name: Parts) -> tuple[list[_File], float]:
        """The files that share the most of its last parts, or two of them, and how many they share."""
        for start in range(len(name)):
            files = []
            for file in self._by_ending.get(_lower(name[start:]), ()):
                if not (file.searched and is_own_picture(file.path)):
                    files.append(file)
                if len(files) == 2:
                    break
            if files:
                return files, len(name) - start
        return [], 0


def _lies_elsewhere(file: _File, name: Parts, shared_parts: float, listed: set[str]) -> bool:
    """Whether the folders tell that it is another picture, as with cam1/0.png for cam2/0.png."""
    folders = set(_lower(name[:-1]))
    if shared_parts == len(name) or file.folders <= folders:
        return False
    if not _is_foreign(name):
        return not folders <= file.folders
    # Another machine's folders tell nothing, unless other names use this file's folder as theirs.
    return shared_parts == 1 and file.path.parent.name.lower() in listed
