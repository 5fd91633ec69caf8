"""A `tokenizer.json` as the Tokenizers library runs it."""

import os
import re
import secrets
from collections.abc import Iterable
from functools import cached_property
from itertools import compress
from typing import Any

import msgspec
from tokenizers import Tokenizer

from gabctl.errors import InputError

# Nobody can type this, and no id depends on its value.
_SECRET = str(secrets.randbits(128))


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of the texts."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def merge_pairs(model: dict[str, Any]) -> list[list[str]]:
    """Older files write a merge as one string."""
    return [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]


def _load(fields: dict[str, Any]) -> Tokenizer:
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # the callers bring their own threads
    bare = dict.fromkeys(("truncation", "padding", "post_processor")) | {"model": fields["model"] | {"dropout": None}}
    try:
        return Tokenizer.from_buffer(msgspec.json.encode(fields | bare))
    except ValueError as error:
        raise InputError(f"the model's tokenizer.json cannot be used: {error}. Download it again.") from None


class Backend:
    """Two tokenizers that differ only in how a marker is written."""

    def __init__(self, fields: dict[str, Any], markers: Iterable[str]) -> None:
        self._fields = fields
        self._aliases = {name: f"\ufdd0{_SECRET}.{index}\ufdd1" for index, name in enumerate(markers)}
        self.marker_pattern = any_of(self._aliases)

    @cached_property
    def marked(self) -> Tokenizer:
        """The model's own, to which a marker that is written out is that marker."""
        return _load(self._fields)

    @cached_property
    def literal(self) -> Tokenizer:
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
        encodings = self.marked.encode_batch_fast(usual)
        for index in compress(range(len(texts)), literal):
            encodings[index] = self.literal.encode_batch_fast([texts[index]])[0]
        return [encoding.ids for encoding in encodings]
