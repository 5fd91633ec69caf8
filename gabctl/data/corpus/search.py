"""Listing the files that a folder or a glob stands for, in the order of their names."""

import glob
import os
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path

from gabctl.data.shards.manifest import is_shard_folder
from gabctl.runs.folder import Run

_TOOL_FOLDERS = "node_modules", "__pycache__"
_TOOL_MARKS = "pyvenv.cfg", "CACHEDIR.TAG"


def _why_not_enter(folder: Path) -> str | None:
    if folder.name.startswith("."):
        return "hidden"
    if folder.name in _TOOL_FOLDERS or any((folder / name).exists() for name in _TOOL_MARKS):
        return "in installed packages or caches"
    return "in shard folders or runs" if is_shard_folder(folder) or Run(folder).exists() else None


class Search:
    """No folder is entered twice, whatever links lead to it."""

    def __init__(self, given: Path) -> None:
        self.root = given if given.is_dir() else Path(*takewhile(lambda part: not glob.has_magic(part), given.parts))
        self.passed_over: dict[Path, str] = {}  # the folders that are no part of a corpus, and why
        self._pattern = given.parts[len(self.root.parts) :]
        self._real_root = self.root.resolve()
        self._walked: set[Path] = set()

    def files(self) -> Iterator[tuple[Path, bool]]:
        """Each file, and whether the glob matched the file itself rather than a folder above it."""
        for match in sorted(self._matches(self.root, self._pattern, set())):
            if not match.is_dir():
                yield match, True
            elif match == self.root or self._enters(match, self._walked):
                yield from ((file, False) for file in self._walk(match))

    def _enters(self, folder: Path, seen: set[Path]) -> bool:
        real = folder.resolve()
        # A link upwards would bring in everything around the corpus.
        above = real in (self._real_root, *self._real_root.parents) or folder.parent.resolve().is_relative_to(real)
        if above or real in seen or self._is_walked_anyway(folder, real):
            return False
        if reason := _why_not_enter(folder):
            self.passed_over[folder] = reason
            return False
        seen.add(real)
        return True

    def _is_walked_anyway(self, folder: Path, real: Path) -> bool:
        """A folder's own name can say that it is a test split, so it goes before that of a link to it."""
        if not (self._pattern in ((), ("**",), ("**", "*")) and folder.is_symlink()):
            return False
        inside = [parent for parent in (real, *real.parents) if self._real_root in parent.parents]
        return bool(inside) and not any(map(_why_not_enter, inside))

    def _walk(self, folder: Path) -> Iterator[Path]:
        for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
            path = folder / entry.name
            if not (path.is_dir() if entry.is_symlink() else entry.is_dir()):
                yield path
            elif self._enters(path, self._walked):
                yield from self._walk(path)

    def _matches(self, path: Path, pattern: tuple[str, ...], seen: set[Path]) -> Iterator[Path]:
        """What `glob.glob` finds, whose `**` would go round every loop of links."""
        if pattern in ((), ("**",)):
            yield path
            return
        names = sorted(glob.glob(pattern[0], root_dir=path))  # noqa: PTH207
        if pattern[0] != "**":
            for name in names:
                yield from self._matches(path / name, pattern[1:], set())
            return
        yield from self._matches(path, pattern[1:], set())
        for name in names:
            if (path / name).is_dir() and self._enters(path / name, seen):
                yield from self._matches(path / name, pattern, seen)
