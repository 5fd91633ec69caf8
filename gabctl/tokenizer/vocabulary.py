"""The two kinds of vocabulary: Gab's byte-level BPE and WikiGPT's characters."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np

from gabctl.errors import InputError
from gabctl.tokenizer.gab.merging import Merges, make_merges, make_scratch, merge
from gabctl.tokenizer.gab.splitting import Rules, make_rules, split
from gabctl.tokenizer.texts import MARKED, STAND_INS, Texts

if TYPE_CHECKING:
    from gabctl.tokenizer.gab.encoder import Encoder

END_OF_TEXT = "<|endoftext|>"
# Up to this many bytes, running the rules uncompiled is quicker than loading the compiler.
_SHORT_BYTES = 1 << 15


def to_utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"the text is not valid Unicode at character {error.start + 1}. Send it as UTF-8.") from None


class Vocabulary(ABC):
    """Text to ids and back."""

    size: int
    reserved: tuple[str, ...] = ()

    @cached_property
    def fingerprint(self) -> str:
        """Equal for equal vocabularies, however their files are laid out."""
        return hashlib.sha256(self.to_json().encode()).hexdigest()[:16]

    @property
    def dtype(self) -> np.dtype:
        """The narrowest type that ids are stored in."""
        return np.dtype(np.uint16 if self.size <= 1 << 16 else np.uint32)

    @cached_property
    def rules(self) -> Rules:
        return make_rules(self.reserved)

    def encode(self, text: str, *, plain: bool = False) -> np.ndarray:
        """The ids of a text, as int32. With `plain`, markers that are written out in it stay text."""
        return self.encode_utf8(to_utf8(text), plain=plain)

    def decode(self, ids: Iterable[int]) -> bytes:
        listed = ids.tolist() if isinstance(ids, np.ndarray) else list(ids)
        if listed and not 0 <= min(listed) <= max(listed) < self.size:
            wrong = next(number for number in listed if not 0 <= number < self.size)
            raise InputError(f"the id {wrong} is not in this vocabulary, whose ids are 0 to {self.size - 1}.")
        return b"".join(map(self.tokens.__getitem__, listed))

    def pieces(self, text: bytes, *, plain: bool = False) -> list[bytes]:
        """The pieces that a short text splits into."""
        bounds = [0] * (len(text) + 2)
        count = split(text, 0, len(text), Rules(*_as_views(self.rules)), not plain, bounds)
        return [text[begin:end] for begin, end in pairwise(bounds[: count + 1])]

    def marker(self, name: str) -> int | None:
        """The id of a reserved token such as `<|end|>`, if this vocabulary has it."""
        return None

    @property
    @abstractmethod
    def tokens(self) -> list[bytes]:
        """The bytes of each id."""

    @abstractmethod
    def encode_utf8(self, text: bytes, *, plain: bool = False) -> np.ndarray:
        """`encode` for valid UTF-8, in which the chat template's stand-ins are markers."""

    @abstractmethod
    def encode_rows(self, rows: Texts, *, separate: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """All the rows' ids as `dtype`, and the offsets that bound each row's. Threads may call this at once.

        With `separate`, `<|endoftext|>` follows each document if the vocabulary has it.
        """

    @abstractmethod
    def to_json(self) -> str:
        """The text of its `vocab.json`."""


def _as_views(tables: Any) -> Any:
    """Uncompiled code indexes a memoryview faster than an array, and gets integers that cannot wrap around."""
    return [table.data if isinstance(table, np.ndarray) else table for table in tables]


class BytePairs(Vocabulary):
    """Ids 0 to 255 are bytes, and merge i makes id 256 + i."""

    def __init__(self, reserved: Iterable[str], pairs: Sequence[tuple[int, int]]) -> None:
        self.reserved = tuple(sorted(reserved, key=len, reverse=True))
        self.pairs = pairs
        self.size = 256 + len(pairs)
        self.merges = make_merges(np.array(pairs, np.int64).reshape(-1, 2), np.arange(256, dtype=np.int32))
        self.encode_piece = lru_cache(1 << 16)(self._encode_piece)
        encoded = {name: self._encode_piece(name.encode()) for name in self.reserved}
        self._markers = {name: ids[0] for name, ids in encoded.items() if len(ids) == 1}
        for name in STAND_INS.keys() & self._markers.keys():
            self.merges.byte_ids[ord(STAND_INS[name])] = self._markers[name]

    def marker(self, name: str) -> int | None:
        return self._markers.get(name)

    @cached_property
    def tokens(self) -> list[bytes]:
        tokens = [bytes([byte]) for byte in range(256)]
        for left, right in self.pairs:
            tokens.append(tokens[left] + tokens[right])
        return tokens

    def _encode_piece(self, piece: bytes) -> list[int]:
        ids, spans, tree = _as_views(make_scratch(len(piece)))
        return ids[: merge(piece, 0, len(piece), Merges(*_as_views(self.merges)), ids, spans, tree)].tolist()

    def encode_utf8(self, text: bytes, *, plain: bool = False) -> np.ndarray:
        if len(text) > _SHORT_BYTES:
            return self.encode_rows(Texts.of([text], [0 if plain else MARKED]))[0].astype(np.int32)
        pieces = self.pieces(text, plain=plain)
        return np.array([number for piece in pieces for number in self.encode_piece(piece)], np.int32)

    @cached_property
    def _encoder(self) -> "Encoder":
        from gabctl.tokenizer.gab.encoder import Encoder

        return Encoder(self.rules, self.merges, self.dtype)

    def encode_rows(self, rows: Texts, *, separate: bool = False) -> tuple[np.ndarray, np.ndarray]:
        return self._encoder.encode(rows, self.marker(END_OF_TEXT) if separate else None)

    def to_json(self) -> str:
        return msgspec.json.encode({"reserved": self.reserved, "merges": self.pairs}).decode()


class Characters(Vocabulary):
    """An id for each character. One that the vocabulary lacks becomes a newline."""

    def __init__(self, characters: Sequence[str]) -> None:
        self.characters = characters
        self.size = len(characters)

    @cached_property
    def tokens(self) -> list[bytes]:
        return [character.encode() for character in self.characters]

    @cached_property
    def _ids(self) -> np.ndarray:
        """By code point; the last entry stands for all higher ones."""
        points = [ord(character) for character in self.characters]
        ids = np.full(max(points) + 2, self.characters.index("\n") if "\n" in self.characters else -1, np.int32)
        ids[points] = np.arange(self.size)
        return ids

    def encode_utf8(self, text: bytes, *, plain: bool = False) -> np.ndarray:
        points = code_points(text.decode())
        ids = self._ids.take(points, mode="clip")
        if ids.min(initial=0) < 0:
            missing = chr(points[ids.argmin()])
            raise InputError(f"the vocabulary has neither {missing!r} nor a newline to put in its place.")
        return ids

    def encode_rows(self, rows: Texts, *, separate: bool = False) -> tuple[np.ndarray, np.ndarray]:
        texts = list(rows)
        offsets = np.cumsum([0, *(len(text.decode()) for text in texts)])
        return self.encode_utf8(b"".join(texts)).astype(self.dtype), offsets

    def to_json(self) -> str:
        return json.dumps({character: number for number, character in enumerate(self.characters)})


def code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), "<u4")
