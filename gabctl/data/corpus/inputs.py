"""From INPUT arguments to the files that are read, with a count of those that are not."""

import glob
import logging
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

lazy from pathspec import GitIgnoreSpec

from gabctl.data.corpus.dataset_layout import HELD_OUT, TRAIN, DatasetLayout, split_word
from gabctl.data.corpus.readers import format_of, suffix_of
from gabctl.data.corpus.records import Reading
from gabctl.data.corpus.search import Search
from gabctl.data.corpus.sources import Source, file_source, printable
from gabctl.data.shards.manifest import is_shard_folder
from gabctl.errors import InputError

log = logging.getLogger(__name__)

_MOST_REASONS = 30


class Inputs(NamedTuple):
    sources: list[Source]
    val_sources: list[Source]
    left_out: int  # files


class _Found(NamedTuple):
    path: Path
    given: str  # the argument that led to it
    root: Path | None = None  # where the search began; None for a file that was named
    picked: bool = True  # it was asked for by its name, so its suffix does not matter


class _LeftOut(NamedTuple):
    path: Path
    reason: str  # a suffix, or words that follow a number
    files: int = 1


def _describe(left_out: Iterable[_LeftOut]) -> str:
    counts, examples, hint = Counter[str](), {}, ""
    for path, reason, files in left_out:
        counts[reason] += files
        if reason == suffix_of(path.name):
            hint = hint or f" To read another kind, name it as in --include '*{reason}'."
        elif reason not in examples:
            examples[reason] = printable(path)
    # Suffixes come last, so that no number of them can crowd out another reason.
    listed = [
        f"{count:,} {reason}" + (f" ({examples[reason]}{', …' * (count > 1)})" if reason in examples else "")
        for reason, count in sorted(counts.most_common(), key=lambda item: item[0] not in examples)
    ]
    total, more = counts.total(), ", …" * (len(listed) > _MOST_REASONS)
    return f"{total:,} file{'s' * (total > 1)}: {', '.join(listed[:_MOST_REASONS])}{more}.{hint}"


def _picks_names(pattern: str) -> bool:
    """`*.log` and `part-*` do; `*` and `notes/**` take whatever there is."""
    return bool(pattern.rpartition("/")[2].strip("*."))


def _expand(given: str, passed_over: dict[Path, str]) -> Iterator[_Found]:
    path = Path(given)
    if not given:  # as from an unset variable; to `Path` it is the current folder
        raise InputError("an input's name is empty. Name a file or folder, or . for this one.")
    if given == "-" or not (path.is_dir() or (glob.has_magic(given) and not path.exists())):
        yield _Found(path, given)
        return
    if is_shard_folder(path):
        raise InputError(f"{path} holds shards, not text. Give the files that they were made from.")
    search = Search(path)
    found = [_Found(file, given, search.root, matched and _picks_names(given)) for file, matched in search.files()]
    if not found and not search.passed_over:
        raise InputError(f"{given} has no corpus files. Check the path.")
    passed_over |= search.passed_over
    yield from found


def _matcher(patterns: Sequence[str]) -> Callable[[_Found], bool]:
    """Patterns as in .gitignore, in any letter case. One with a slash may also start where the input's path does."""
    if not patterns:
        return lambda found: False
    lines = [pattern.lower().removeprefix("./") for pattern in patterns]
    try:
        below = GitIgnoreSpec.from_lines(lines)
        whole = GitIgnoreSpec.from_lines(line for line in lines if "/" in line.rstrip("/") and line[0] != "*")
    except ValueError as error:
        raise InputError(f"{error}. Give --include and --exclude patterns such as '*.md' or drafts.") from None
    return lambda found: (
        below.match_file(str(found.path.relative_to(found.root) if found.root else found.path).lower())
        or whole.match_file(str(found.path).lower())
    )


class _Choice:
    """Which of the files that were found are read."""

    def __init__(self, found: Sequence[_Found], reading: Reading, held_out: bool) -> None:
        self._reading, self.other_split = reading, TRAIN if held_out else HELD_OUT
        self._layout = DatasetLayout(entry.path for entry in found)
        self._included, self._excluded = _matcher(reading.include), _matcher(reading.exclude)
        self._names_file = _matcher([line.rpartition("/")[2] for line in reading.include if _picks_names(line)])
        self._names_split = _matcher([line for line in reading.include if split_word(line)])

    def in_other_split(self, found: _Found) -> bool:
        if self._layout.split(found.path, found.given) != self.other_split:
            return False
        return not (self._names_split(found) or self._names_split(found._replace(root=None)))

    def objection(self, found: _Found) -> str | None:
        path, name, reading = found.path, found.path.name, self._reading
        if found.root and (self._excluded(found) or (reading.include and not self._included(found))):
            return "by --include or --exclude"
        if name in reading.include:
            return None
        if found.root is None:  # a shell's `dataset/*` names the card too
            return self._layout.companion(path, reading.chat) if self._layout.has_splits else None
        if name.startswith((".", "~$")) and not found.picked:
            return "hidden"  # Office keeps a ~$ file beside one that is open
        known = format_of(name)
        usual = known and (known.conversations or not reading.chat)
        if not (usual or found.picked or self._names_file(found._replace(root=path.parent))):
            return suffix_of(name) or "without a suffix"
        if not (found.picked or reading.field or reading.chat) and self._layout.is_programs_json(path):
            return "of settings"
        return self._layout.companion(path, reading.chat)


def _source(found: _Found) -> Source | None:
    """None for a broken link or a device, unless it was named."""
    if found.root is None:
        return Source("stdin", None) if found.given == "-" else file_source(found.path)
    try:
        source = file_source(found.path, named=False)
    except OSError:
        if found.path.is_symlink():
            return None
        raise
    return None if source.size is None else source


def _select(arguments: Sequence[str | Path], reading: Reading, held_out: bool) -> tuple[list[Source], list[_LeftOut]]:
    passed_over: dict[Path, str] = {}
    found: dict[Path, _Found] = {}
    for entry in (entry for given in map(str, arguments) for entry in _expand(given, passed_over)):
        if entry.root is None:
            found[entry.path] = entry
        else:
            found.setdefault(entry.path, entry)
    choice, left_out = _Choice(list(found.values()), reading, held_out), []
    # By identity, so that no link brings such a file in under another name.
    barred = {source.identity for entry in filter(choice.in_other_split, found.values()) if (source := _source(entry))}
    sources: dict[object, Source] = {}
    for path, entry in found.items():
        if reason := choice.objection(entry):
            left_out.append(_LeftOut(path, reason))
        elif (source := _source(entry)) is None:
            left_out.append(_LeftOut(path, "broken links or devices"))
        elif source.identity in barred:
            left_out.append(_LeftOut(path, f"of a {choice.other_split} split"))
        elif source.identity in sources:
            left_out.append(_LeftOut(path, "already read under another name"))
        else:
            sources[source.identity] = source
    for folder, reason in passed_over.items():
        if files := sum(len(names) for _, _, names in os.walk(folder)):
            left_out.append(_LeftOut(folder, reason, files))
    if arguments and not sources:
        raise InputError(f"{', '.join(map(str, arguments[:3]))} has no corpus files. Left out {_describe(left_out)}")
    return list(sources.values()), left_out


def find_inputs(
    arguments: Sequence[str | Path], reading: Reading, val: Sequence[str | Path] = (), *, warn: bool = True
) -> Inputs:
    """The files that files, folders, globs and `-` stand for, each once, with a warning about those left out.

    Of a data set with several splits, `arguments` takes the training split and `val` the others.
    """
    (sources, left_out), (val_sources, val_left_out) = _select(arguments, reading, False), _select(val, reading, True)
    unread = {entry.path.absolute(): entry for entry in left_out + val_left_out}
    for source in (*sources, *val_sources) if unread else ():
        if source.path:
            unread.pop(source.path.absolute(), None)
    if unread and warn:
        log.warning(f"left out {_describe(unread.values())}")
    return Inputs(sources, val_sources, sum(entry.files for entry in unread.values()))
