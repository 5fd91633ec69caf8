"""WikiGPT's kind of vocabulary: an id for each character."""

import json
from collections import Counter
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from gabctl.errors import InputError
from gabctl.tokenizer.gab.vocabulary import SplitByRules
from gabctl.tokenizer.texts import Texts


class Characters(SplitByRules):
    """A character that the vocabulary lacks becomes a newline."""

    kind = "characters"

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

    def encode_utf8(self, text: bytes, *, plain: bool = False, continues: bool = False) -> np.ndarray:
        points = code_points(text.decode())
        ids = self._ids.take(points, mode="clip")
        if ids.min(initial=0) < 0:
            missing = chr(points[ids.argmin()])
            raise InputError(f"the vocabulary has neither {missing!r} nor a newline to put in its place.")
        return ids

    def lacking(self, text: bytes) -> Counter[str]:
        points = code_points(text.decode())
        known = code_points("".join(self.characters))
        return Counter(points[~np.isin(points, known)].tobytes().decode("utf-32-le"))

    def encode_rows(self, rows: Texts, *, separate: bool = False) -> tuple[np.ndarray, np.ndarray]:
        texts = list(rows)
        offsets = np.cumsum([0, *(len(text.decode()) for text in texts)])
        return self.encode_utf8(b"".join(texts)).astype(self.dtype), offsets

    def to_json(self) -> str:
        return json.dumps({character: number for number, character in enumerate(self.characters)})


def code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), "<u4")
