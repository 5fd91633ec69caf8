"""A `tokenizer.json` as the Tokenizers library runs it."""

import os
import re
import secrets
from bisect import bisect_left
from collections.abc import Iterable, Mapping
from functools import cached_property
from itertools import accumulate, compress
from typing import Any

import msgspec
import tokenizers

from gabctl.errors import InputError
from gabctl.tokenizer.texts import shared_length

_BEFORE_1 = tokenizers.__version__.startswith("0.")  # which is what installing Transformers brings
# Nobody can type this, and no id depends on its value.
_SECRET = str(secrets.randbits(128))


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of the texts."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def merge_pairs(model: dict[str, Any]) -> list[list[str]]:
    """Older files write a merge as one string."""
    return [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]


def _load(fields: dict[str, Any]) -> Any:
    """The library's own threads are turned off, because the callers bring theirs."""
    library: Any = tokenizers
    bare = dict.fromkeys(("truncation", "padding", "post_processor")) | {"model": fields["model"] | {"dropout": None}}
    text = msgspec.json.encode(fields | bare)
    try:
        if _BEFORE_1:
            os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
            return library.Tokenizer.from_buffer(text)
        library.set_max_threads(1)
        return library.Tokenizer.from_str(text.decode()).compile()
    except ValueError as error:
        raise InputError(f"the model's tokenizer.json cannot be used: {error}. Download it again.") from None


def _encode(tokenizer: Any, texts: list[str]) -> list[list[int]]:
    return [one.ids for one in (tokenizer.encode_batch_fast if _BEFORE_1 else tokenizer.encode_batch)(texts)]


class Backend:
    """Two tokenizers that differ only in how a marker is written."""

    def __init__(self, fields: dict[str, Any], markers: Mapping[str, int]) -> None:
        self._fields, self._marker_ids = fields, frozenset(markers.values())
        self._aliases = {name: f"\ufdd0{_SECRET}.{index}\ufdd1" for index, name in enumerate(markers)}
        self.marker_pattern = any_of(self._aliases)
        self._alias_pattern = any_of(self._aliases.values())

    @cached_property
    def marked(self) -> Any:
        """The model's own, to which a marker that is written out is that marker."""
        return _load(self._fields)

    @cached_property
    def literal(self) -> Any:
        """To this one it is text. Only what `alias` wrote is a marker."""
        aliases, model = self._aliases, self._fields["model"]
        added = [
            token | {"content": aliases[token["content"]], "normalized": False}
            if token["content"] in aliases
            else token
            for token in self._fields["added_tokens"]
        ]
        renamed = {
            "vocab": {aliases.get(name, name): number for name, number in model["vocab"].items()},
            "merges": [pair for pair in merge_pairs(model) if aliases.keys().isdisjoint((*pair, "".join(pair)))],
            "unk_token": aliases.get(model.get("unk_token"), model.get("unk_token")),
        }
        return _load(self._fields | {"added_tokens": added, "model": model | renamed})

    def alias(self, text: str) -> str:
        return self.marker_pattern.sub(lambda marker: self._aliases[marker[0]], text)

    def encode(self, texts: list[str], plain: Iterable[bool]) -> list[list[int]]:
        """Each text's ids. Other threads run meanwhile."""
        literal = [flag and bool(self.marker_pattern.search(text)) for text, flag in zip(texts, plain, strict=True)]
        usual = ["" if is_literal else text for text, is_literal in zip(texts, literal, strict=True)]
        encoded = _encode(self.marked, usual)
        for index in compress(range(len(texts)), literal):
            (encoded[index],) = _encode(self.literal, [texts[index]])
        return encoded

    def encode_parts(self, parts: list[str], literal: bool) -> tuple[list[int], list[int]]:
        """The ids of the parts as one text, and how many of them come before each part but the first.

        A token that runs across an edge is the later part's. The library gives no offsets, so the text from the last
        marker up to an edge is encoded by itself, and compared with the whole.
        """
        tokenizer, pattern = (self.literal, self._alias_pattern) if literal else (self.marked, self.marker_pattern)
        text = "".join(parts)
        (ids,) = _encode(tokenizer, [text])
        in_text = [0, *(marker.start() for marker in pattern.finditer(text))]
        in_ids = [0, *compress(range(len(ids)), map(self._marker_ids.__contains__, ids))]
        if len(in_text) != len(in_ids):  # a marker that matches only as a whole word did not
            in_text = in_ids = [0]
        counts = []
        for edge in accumulate(map(len, parts[:-1])):
            last = bisect_left(in_text, edge, 1) - 1
            (alone,), first = _encode(tokenizer, [text[in_text[last] : edge]]), in_ids[last]
            counts.append(first + shared_length(alone, ids[first : first + len(alone)]))
        return ids, counts
