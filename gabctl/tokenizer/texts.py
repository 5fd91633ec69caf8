"""Many texts in one buffer, the form in which a corpus reaches the tokenizer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

MARKED = 1  # markers that are written out in the row are markers, not text
CLOSES = 2  # the row ends a document

# UTF-8 never uses these bytes. The chat template writes them for its markers, which no message can then imitate.
STAND_INS = {"<|user|>": b"\xf8", "<|assistant|>": b"\xf9", "<|end|>": b"\xfa", "<think>": b"\xfb", "</think>": b"\xfc"}


@dataclass(frozen=True)
class Texts:
    text: bytes
    begins: np.ndarray
    ends: np.ndarray
    flags: np.ndarray

    @staticmethod
    def of(texts: Sequence[bytes], flags: Sequence[int]) -> "Texts":
        lengths = np.fromiter(map(len, texts), np.int64, len(texts))
        ends = np.cumsum(lengths)
        return Texts(b"".join(texts), ends - lengths, ends, np.array(flags, np.uint8))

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

    def take(self, chosen: np.ndarray) -> "Texts":
        return Texts(self.text, self.begins[chosen], self.ends[chosen], self.flags[chosen])
