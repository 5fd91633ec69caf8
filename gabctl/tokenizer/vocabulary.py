"""What every tokenizer does: text to ids and back."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import cached_property

import numpy as np

from gabctl.errors import InputError
from gabctl.tokenizer.template import ChatTemplate
from gabctl.tokenizer.texts import Texts, fingerprint_of, to_utf8


class Vocabulary(ABC):
    """Its methods may be called from several threads at once."""

    kind: str
    size: int
    markers: Mapping[str, int] = {}  # the tokens that are no text, such as <|end|>
    start_ids: tuple[int, ...] = ()  # what a document begins with; `encode` does not add them
    separator: int | None = None  # what a document ends with
    stop_ids: frozenset[int] = frozenset()  # each of them ends a reply
    can_chat = False

    @cached_property
    def fingerprint(self) -> str:
        """Equal for vocabularies that give the same ids, however their files are laid out."""
        return fingerprint_of(self._identity())

    def _identity(self) -> bytes:
        return self.to_json().encode()

    @property
    def dtype(self) -> np.dtype:
        """The narrowest type that ids are stored in."""
        return np.dtype(np.uint16 if self.size <= 1 << 16 else np.uint32)

    @cached_property
    def template(self) -> ChatTemplate:
        if not self.can_chat:
            raise InputError("the vocabulary has no markers for turns, which chat needs. Use a BPE one from train-bpe.")
        return self._make_template()

    def _make_template(self) -> ChatTemplate:
        raise NotImplementedError

    def tuned(self) -> Vocabulary:
        """The vocabulary of a model that was fine-tuned with this one's template, which is then its own."""
        return self

    def marker(self, name: str) -> int | None:
        return self.markers.get(name)

    def with_start(self, ids: list[int]) -> list[int]:
        """A document's ids after `start_ids`, which its text may have had written out already."""
        return ids if tuple(ids[: len(self.start_ids)]) == self.start_ids else [*self.start_ids, *ids]

    def encode(self, text: str, *, plain: bool = False) -> np.ndarray:
        """The ids of a text, as int32. With `plain`, markers that are written out in it stay text."""
        return self.encode_utf8(to_utf8(text), plain=plain)

    def decode(self, ids: Iterable[int], *, continues: bool = False) -> bytes:
        """The text of ids, which `continues` one that came before if they do not start it."""
        listed = ids.tolist() if isinstance(ids, np.ndarray) else list(ids)
        if listed and not 0 <= min(listed) <= max(listed) < self.size:
            wrong = next(number for number in listed if not 0 <= number < self.size)
            raise InputError(f"the id {wrong} is not in this vocabulary, whose ids are 0 to {self.size - 1}.")
        return b"".join(map(self.tokens.__getitem__, listed))

    def lacking(self, text: bytes) -> Counter[str]:
        """The characters of a text that its ids do not bring back."""
        return Counter()

    @property
    @abstractmethod
    def tokens(self) -> list[bytes]:
        """The bytes of each id."""

    @abstractmethod
    def encode_utf8(self, text: bytes, *, plain: bool = False, continues: bool = False) -> np.ndarray:
        """`encode` for valid UTF-8, which `continues` a text if it is a section other than the first."""

    @abstractmethod
    def encode_rows(self, rows: Texts, *, separate: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """All the rows' ids as `dtype`, and the offsets that bound each row's.

        With `separate`, each document stands between `start_ids` and the `separator`.
        """

    @abstractmethod
    def cut(self, text: bytes, *, marked: bool, undecided: int = 0) -> list[bytes]:
        """Sections of a few kilobytes, whose ids are exactly the whole text's.

        The start of a document is cut where the whole would be, if all but its last `undecided` bytes belong to it.
        """

    @abstractmethod
    def pieces(self, text: bytes, *, plain: bool = False) -> list[bytes]:
        """A short text, cut in the same way into words or so."""

    @abstractmethod
    def to_json(self) -> str:
        """All of it, as `parse_vocabulary` reads it."""


def describe_lacking(lacking: Counter[str]) -> str:
    """What to tell a user of the counts that `Vocabulary.lacking` gave."""
    commonest = ", ".join(repr(character) for character, _ in lacking.most_common(5))
    return f"the vocabulary lacks {lacking.total():,} of the text's characters, such as {commonest}, so they are lost"
