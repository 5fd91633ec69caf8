"""Gab's byte-level BPE as a vocabulary."""

import re
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import Any

import msgspec
import numpy as np

from gabctl.tokenizer.gab.merging import Merges, make_merges, make_scratch, merge
from gabctl.tokenizer.gab.splitting import Rules, make_rules, split
from gabctl.tokenizer.gab.template import GabTemplate
from gabctl.tokenizer.markers import ASSISTANT, END, END_OF_TEXT, STAND_INS, USER
from gabctl.tokenizer.texts import LONGEST_WHOLE, MARKED, Texts
from gabctl.tokenizer.vocabulary import Vocabulary
lazy from gabctl.tokenizer.gab.encoder import Encoder
lazy from gabctl.tokenizer.gab.sections import cut_sections

# Up to this many bytes, running the rules uncompiled is quicker than loading the compiler.
_SHORT_BYTES = 1 << 15


def _as_views(tables: Any) -> Any:
    """Uncompiled code indexes a memoryview faster than an array, and gets integers that cannot wrap around."""
    return [table.data if isinstance(table, np.ndarray) else table for table in tables]


class SplitByRules(Vocabulary):
    """A vocabulary whose texts split into pieces by Gab's rules."""

    reserved: tuple[str, ...] = ()

    @cached_property
    def rules(self) -> Rules:
        return make_rules(self.reserved)

    def pieces(self, text: bytes, *, plain: bool = False) -> list[bytes]:
        bounds = [0] * (len(text) + 2)
        count = split(text, 0, len(text), Rules(*_as_views(self.rules)), not plain, bounds)
        return [text[begin:end] for begin, end in pairwise(bounds[: count + 1])]

    def cut(self, text: bytes, *, marked: bool, undecided: int = 0) -> list[bytes]:
        if len(text) <= LONGEST_WHOLE:
            return [text]
        return cut_sections(text, self.rules, marked, undecided)


class BytePairs(SplitByRules):
    """Ids 0 to 255 are bytes, and merge i makes id 256 + i."""

    kind = "byte-level BPE"

    def __init__(self, reserved: Iterable[str], pairs: Sequence[tuple[int, int]]) -> None:
        self.reserved = tuple(sorted(reserved, key=len, reverse=True))
        self.pairs = pairs
        self.size = 256 + len(pairs)
        self._pair_array = np.array(pairs, np.int64).reshape(-1, 2)
        self.merges = make_merges(self._pair_array, np.arange(256, dtype=np.int32))
        self.encode_piece = lru_cache(1 << 16)(self._encode_piece)
        encoded = {name: self._encode_piece(name.encode()) for name in self.reserved}
        self.markers = {name: ids[0] for name, ids in encoded.items() if len(ids) == 1}
        for name in STAND_INS.keys() & self.markers.keys():
            self.merges.byte_ids[ord(STAND_INS[name])] = self.markers[name]
        self.separator = self.marker(END_OF_TEXT)
        self.stop_ids = frozenset(self.markers[name] for name in (END, END_OF_TEXT) if name in self.markers)
        self.can_chat = self.markers.keys() >= {USER, ASSISTANT, END}

    @cached_property
    def standalone_markers(self) -> list[str]:
        """The markers that are visible ASCII and start no word, which other tokenizers can match as Gab's rules do."""
        return [name for name in self.markers if re.fullmatch("[!-~]+", name) and not name[0].isalnum()]

    def _make_template(self) -> GabTemplate:
        return GabTemplate(self)

    @cached_property
    def tokens(self) -> list[bytes]:
        tokens = [bytes([byte]) for byte in range(256)]
        for left, right in self.pairs:
            tokens.append(tokens[left] + tokens[right])
        return tokens

    def _encode_piece(self, piece: bytes) -> list[int]:
        ids, spans, tree = _as_views(make_scratch(len(piece)))
        return ids[: merge(piece, 0, len(piece), Merges(*_as_views(self.merges)), ids, spans, tree)].tolist()

    def encode_utf8(self, text: bytes, *, plain: bool = False, continues: bool = False) -> np.ndarray:
        """The chat template's stand-ins in the text are markers."""
        if len(text) > _SHORT_BYTES:
            return self.encode_rows(Texts.of([text], [0 if plain else MARKED]))[0].astype(np.int32)
        pieces = self.pieces(text, plain=plain)
        return np.array([number for piece in pieces for number in self.encode_piece(piece)], np.int32)

    @cached_property
    def _encoder(self) -> Encoder:
        return Encoder(self.rules, self.merges, self._pair_array, self.dtype)

    def encode_rows(self, rows: Texts, *, separate: bool = False) -> tuple[np.ndarray, np.ndarray]:
        return self._encoder.encode(rows, self.separator if separate else None)

    def to_json(self) -> str:
        return msgspec.json.encode({"reserved": self.reserved, "merges": self.pairs}).decode()
