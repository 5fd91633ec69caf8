"""Text as the tokenizer takes it: UTF-8, and the rows of a corpus in one buffer."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gabctl.errors import InputError

MARKED = 1  # markers that are written out in the row are markers, not text
CLOSES = 2  # the row ends a document
CONTINUES = 4  # the row does not start a document

LONGEST_WHOLE = 32 << 10  # a document of more bytes is cut into sections, a row each


def to_utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"the text is not valid Unicode at character {error.start + 1}. Send it as UTF-8.") from None


def fingerprint_of(description: bytes) -> str:
    return hashlib.sha256(description).hexdigest()[:16]


def shared_length(one: Sequence[Any], other: Sequence[Any]) -> int:
    """The length of the start that two sequences have in common."""
    return next((at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))


@dataclass(frozen=True)
class Texts:
    text: bytes
    begins: np.ndarray
    ends: np.ndarray
    flags: np.ndarray
    prepared: Any = None  # for conversations, an array of the objects that `chat_row` gave

    @staticmethod
    def of(texts: Sequence[bytes], flags: Sequence[int], prepared: Sequence[Any] | None = None) -> Texts:
        lengths = np.fromiter(map(len, texts), np.int64, len(texts))
        ends = np.cumsum(lengths)
        objects = np.fromiter(prepared, object, len(texts)) if prepared else None
        return Texts(b"".join(texts), ends - lengths, ends, np.array(flags, np.uint8), objects)

    def __len__(self) -> int:
        return len(self.ends)

    def __iter__(self) -> Iterator[bytes]:
        return (self.text[begin:end] for begin, end in zip(self.begins.tolist(), self.ends.tolist(), strict=True))

    @property
    def array(self) -> np.ndarray:
        return np.frombuffer(self.text, np.uint8)

    @property
    def lengths(self) -> np.ndarray:
        return self.ends - self.begins

    def take(self, chosen: np.ndarray) -> Texts:
        prepared = None if self.prepared is None else self.prepared[chosen]
        return Texts(self.text, self.begins[chosen], self.ends[chosen], self.flags[chosen], prepared)
