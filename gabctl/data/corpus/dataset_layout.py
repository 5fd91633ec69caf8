"""What the names of a data set's files say: which split each is in, and which only describe the data.

The names are those that Hugging Face's `datasets` and the Hub use. A name alone is weak evidence, since a source tree
has a `test` folder and a manual has a `training.md`, so a split is known by what lies beside it.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

import msgspec

from gabctl.data.corpus.readers import format_of
from gabctl.data.corpus.records import HELD_OUT_NAMES, BadRecord, Reading, find_layout
from gabctl.errors import InputError

TRAIN, HELD_OUT = "training", "test or validation"
_RECORDS, _PLAIN, _PROSE, _CODE = "records", "plain text", "prose", "source code"

_WORD = re.compile(rf"(?<![a-z])(train|training|{'|'.join(HELD_OUT_NAMES)})(?:set|data)?(?![a-z])")
_HUB_SHARD = re.compile(r"-\d{5}-of-\d{5}")
_CARD = re.compile(r"(readme|licen[cs]e|citation|dataset_card)(\.(md|markdown|txt|rst|html|cff|bib))?", re.IGNORECASE)
_SETTINGS = re.compile(
    r"(dataset_(dict|infos?)|dataset-metadata|package(-lock)?|[jt]sconfig(\.\w+)?|composer|config|vocab)\.json"
)
_LARGEST_SETTINGS = 4 << 20


def split_word(name: str) -> str | None:
    """The word of a name that may stand for a split. One for training outweighs the others, as in `train_val`."""
    words = _WORD.findall(name.lower())
    return min(words, key=lambda word: not word.startswith("train")) if words else None


def _shape(name: str) -> str:
    """What the names of two splits of the same data have in common."""
    return re.sub(r"[\d\W_]", "", _WORD.sub("", name.lower()))


def _kind(name: str) -> str | None:
    known = format_of(name)
    if known is None or _CARD.fullmatch(name) or _SETTINGS.fullmatch(name) or name.startswith("."):
        return None
    return _RECORDS if known.records else _CODE if known.name == _CODE else _PLAIN if ".txt" in name.lower() else _PROSE


def _saved_files(folder: Path) -> set[str] | None:
    """The files that hold the rows, if `save_to_disk` wrote this folder. Any others are caches of earlier steps."""
    try:
        names = {str(file["filename"]) for file in json.loads((folder / "state.json").read_bytes())["_data_files"]}
    except OSError, ValueError, LookupError, TypeError, RecursionError:
        return None
    if missing := sorted(name for name in names if not (folder / name).exists()):
        raise InputError(f"{folder / missing[0]} is missing, though state.json lists it. Copy the data set again.")
    return names


class DatasetLayout:
    """The roles of some files, given all that were found together."""

    def __init__(self, files: Iterable[Path]) -> None:
        # For each folder, the kinds of file that each of its entries is or holds.
        self._entries: dict[tuple[str, ...], dict[str, set[str | None]]] = defaultdict(lambda: defaultdict(set))
        for file in files:
            parts = file.parts
            kind = _kind(parts[-1])
            for depth in reversed(range(len(parts))):
                kinds = self._entries[parts[:depth]][parts[depth]]
                if kind in kinds:
                    break
                kinds.add(kind)
        self._splits: dict[tuple[str, ...], str] = {}
        self._unpaired: set[tuple[str, ...]] = set()  # held-out splits with no training split beside them
        for folder, entries in self._entries.items():
            data = {name: kinds for name, kinds in entries.items() if _RECORDS in kinds or _CODE not in kinds}
            self._find_splits(folder, data)
        self._has_code = any(_CODE in kinds for kinds in self._entries[()].values())
        self.has_splits = bool(self._splits)
        self._saved_files = cache(_saved_files)

    def _find_splits(self, folder: tuple[str, ...], entries: dict[str, set[str | None]]) -> None:
        words = {name: word for name in entries if (word := split_word(name))}
        train = {name for name, word in words.items() if word == "train"}
        train |= {name for name, word in words.items() if word == "training" and entries[name] & {_RECORDS, _PLAIN}}
        shapes = set(map(_shape, train))
        train_records = any(_RECORDS in entries[name] for name in train)
        others = {_shape(name) for name, kinds in entries.items() if _RECORDS in kinds and name not in words}
        paired = False
        for name, word in words.items():
            records, bare = _RECORDS in entries[name], _WORD.fullmatch(name.lower().partition(".")[0])
            if word.startswith("train"):
                continue
            if _shape(name) in shapes or (records and train_records):
                paired = True
            elif records and (_HUB_SHARD.search(name) or _shape(name) in others or (others and bare)):
                self._unpaired.add((*folder, name))
            else:
                continue
            self._splits[*folder, name] = HELD_OUT
        self._splits |= {(*folder, name): TRAIN for name in train if paired}

    def split(self, file: Path, given: str) -> str | None:
        """The split that a file is in. One that stands alone is simply the data, if the input `given` names it."""
        if not self._splits or _kind(file.name) == _CODE:
            return None
        found = None
        for depth in range(len(file.parts)):
            entry = file.parts[: depth + 1]
            if entry in self._unpaired and split_word(entry[-1]) in (*Path(given).parts, split_word(Path(given).name)):
                continue
            found = HELD_OUT if found == HELD_OUT else self._splits.get(entry, found)
        return found

    def _is_dataset(self, folder: Path) -> bool:
        entries = self._entries[folder.parts]
        loading_script = f"{folder.resolve().name}.py"
        kinds = set().union(*(kinds for name, kinds in entries.items() if name != loading_script)) - {None}
        beside = (folder.parts, (*folder.parts, "data"))
        return kinds == {_RECORDS} or any(entry[:-1] in beside for entry in self._splits)

    def is_programs_json(self, file: Path) -> bool:
        """A source tree is full of JSON files that are one object with no text in it, under any name."""
        if not (self._has_code and file.suffix.lower() == ".json" and file.is_file()):
            return False
        with suppress(OSError, ValueError, RecursionError), file.open("rb") as content:
            fields = msgspec.json.decode(content.read(_LARGEST_SETTINGS), type=dict[str, msgspec.Raw])
            try:
                find_layout(tuple(fields), Reading(chat=None))
            except BadRecord:
                return True
        return False

    def companion(self, file: Path, chat: bool | None) -> str | None:
        """What a file is, if it lies beside the data without being data."""
        name = file.name
        if _SETTINGS.fullmatch(name) or (name == "state.json" and self._saved_files(file.parent) is not None):
            return "of settings"
        if name.endswith(".arrow"):
            saved = self._saved_files(file.parent)
            return "from a cache" if (name.startswith("cache-") if saved is None else name not in saved) else None
        describes = _CARD.fullmatch(name) or (name.endswith(".py") and file.stem == file.parent.resolve().name)
        return "about the data set" if describes and (chat or self._is_dataset(file.parent)) else None
