"""An open model's vocabulary: byte-level BPE, or SentencePiece's BPE with bytes to fall back on."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import chain, islice, pairwise
from typing import Annotated, Any

import msgspec
import numpy as np

from gabctl.tokenizer.byte_level import from_alphabet
from gabctl.tokenizer.gab.merging import MOST_IDS
from gabctl.tokenizer.pretrained.backend import Backend, merge_pairs
from gabctl.tokenizer.texts import CLOSES, CONTINUES, LONGEST_WHOLE, MARKED, Texts
from gabctl.tokenizer.vocabulary import Vocabulary
lazy from gabctl.tokenizer.pretrained.template import JinjaTemplate
lazy from gabctl.tokenizer.template import ChatTemplate

VERSION = 1
Id = Annotated[int, msgspec.Meta(ge=0, lt=MOST_IDS)]

_SEPARATORS = "<|endoftext|>", "<|end_of_text|>", "</s>"  # a chat model's eos_token ends a turn, not a document
_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")
_SPACE = "▁"
# SentencePiece puts a space before a text. A section that continues one follows this character, which takes that
# space and joins nothing, and whose ids are then dropped.
_LEAD = "\U0010fffd"
_SECTION_BYTES, _PIECE_BYTES = 4 << 10, 16
_WORD_END = re.compile(rb"(?<=[0-9A-Za-z\x80-\xbf])(?=[\t\n -/:-@\[-`{-~]|\xe3\x80|\xef\xbc)")
_TRIES = 16  # word ends that are tested in a stretch, before the next stretch is


class Stored(msgspec.Struct, kw_only=True):
    version: int
    tokenizer: dict[str, Any]  # tokenizer.json
    special_tokens: dict[str, str]  # by their names in a template, such as eos_token
    stop_ids: list[Id]
    chat_template: str | None


class _Added(msgspec.Struct):
    id: Id
    content: Annotated[str, msgspec.Meta(min_length=1)]
    special: bool = False


class _Model(msgspec.Struct):
    vocab: Annotated[dict[str, Id], msgspec.Meta(min_length=1)]
    merges: list[str | tuple[str, str]]
    byte_fallback: bool = False


class _File(msgspec.Struct):
    model: _Model
    added_tokens: list[_Added]


def _steps(part: Any) -> Iterator[dict[str, Any]]:
    """The steps of a decoder or a post-processor, with sequences opened."""
    if isinstance(part, dict):
        yield part
        for inner in part.get("decoders") or part.get("processors") or ():
            yield from _steps(inner)


class PretrainedVocabulary(Vocabulary):
    """Its markers are the special added tokens. The other added tokens are matched wherever they are written."""

    def __init__(self, stored: Stored) -> None:
        """Raises `ValueError` with the reason if the tokenizer is of another kind."""
        self._stored, fields = stored, stored.tokenizer
        model = fields.get("model")
        if isinstance(model, dict) and model.get("type", "BPE") != "BPE":
            raise ValueError(f"its model is {model['type']}, and gabctl runs only BPE")
        file = msgspec.convert(fields, _File)
        self._byte_level = any(step.get("type") == "ByteLevel" for step in _steps(fields.get("decoder")))
        if not (self._byte_level or file.model.byte_fallback) or fields["model"].get("end_of_word_suffix"):
            raise ValueError("it is neither byte-level nor has bytes to fall back on")
        self.kind = "byte-level BPE" if self._byte_level else "SentencePiece BPE"
        self.special_tokens = stored.special_tokens
        self.added = {token.content: token.id for token in file.added_tokens}
        self.size = max(chain(file.model.vocab.values(), self.added.values())) + 1

        eos = self.added.get(stored.special_tokens.get("eos_token", ""))
        self.separator = next((self.added[name] for name in _SEPARATORS if name in self.added), eos)
        stops = [*stored.stop_ids, eos, self.separator]
        self.stop_ids = frozenset(stop for stop in stops if stop is not None and stop < self.size)
        self.markers = {one.content: one.id for one in file.added_tokens if one.special or one.id in self.stop_ids}
        self.start_ids = self._find_start()
        self.can_chat = stored.chat_template is not None or self.separator is not None
        self.backend = Backend(fields, self.markers)
        self._window = max([32, *(len(name.encode()) for name in self.added)])

    def _find_start(self) -> tuple[int, ...]:
        """The tokens that the post-processor puts before a text."""
        for step in _steps(self._stored.tokenizer.get("post_processor")):
            if step.get("type") == "TemplateProcessing":
                parts = msgspec.convert(step.get("single"), list[dict[str, dict[str, str | int]]])
                names = [str(part.get("SpecialToken", {}).get("id")) for part in parts[:1]]
                return tuple(self.added[name] for name in names if name in self.added)
        return ()

    def _identity(self) -> bytes:
        fields = self._stored.tokenizer
        parts = [fields.get("normalizer"), fields.get("pre_tokenizer"), fields["model"]["vocab"]]
        return msgspec.json.encode([*parts, merge_pairs(fields["model"]), self.added], order="sorted")

    def _make_template(self) -> ChatTemplate:
        return JinjaTemplate(self, self._stored.chat_template)

    def tuned(self) -> PretrainedVocabulary:
        learnt = {"chat_template": self.template.jinja, "stop_ids": sorted(self.template.stop_ids)}
        return PretrainedVocabulary(msgspec.structs.replace(self._stored, **learnt))

    @cached_property
    def tokens(self) -> list[bytes]:
        tokens = [b""] * self.size
        for name, number in self._stored.tokenizer["model"]["vocab"].items():
            if self._byte_level:
                tokens[number] = from_alphabet(name)
            else:
                byte = _BYTE_TOKEN.fullmatch(name)
                tokens[number] = bytes.fromhex(byte[1]) if byte else name.replace(_SPACE, " ").encode()
        for name, number in self.added.items():
            tokens[number] = name.encode()
        return tokens

    @cached_property
    def _lead_ids(self) -> int:
        """How many ids `_LEAD` takes, or 0 if the tokenizer puts no space before a text."""
        ids = self.backend.encode([_LEAD], [False])[0]
        return len(ids) if ids and self.tokens[ids[0]].startswith(b" ") else 0

    def decode(self, ids: Iterable[int], *, continues: bool = False) -> bytes:
        text = super().decode(ids)
        return text[1:] if not continues and text.startswith(b" ") and self._lead_ids else text

    @cached_property
    def _missing_bytes(self) -> bytes:
        in_utf8 = {*range(0xC0), *range(0xC2, 0xF5)}
        return bytes(in_utf8 - {token[0] for token in self.tokens if len(token) == 1})

    def lacking(self, text: bytes) -> Counter[str]:
        """Some byte-level vocabularies have no token for bytes that their corpus did not hold."""
        found = {byte for byte in self._missing_bytes if byte in text}
        decoded = text.decode(errors="ignore") if found else ""
        return Counter({one: decoded.count(one) for one in set(decoded) if not found.isdisjoint(one.encode())})

    def _encode(self, texts: Iterable[bytes], flags: list[int]) -> list[list[int]]:
        led = [self._lead_ids if flag & CONTINUES else 0 for flag in flags]
        given = [_LEAD * bool(lead) + text.decode() for text, lead in zip(texts, led, strict=True)]
        encoded = self.backend.encode(given, [not flag & MARKED for flag in flags])
        return [ids[lead:] for ids, lead in zip(encoded, led, strict=True)]

    def encode_utf8(self, text: bytes, *, plain: bool = False, continues: bool = False) -> np.ndarray:
        # The library takes some hundred times a text's size in memory, until its ids are read.
        sections = enumerate(self.cut(text, marked=not plain))
        rows = (self._encode([part], [MARKED * (not plain) | CONTINUES * (continues or n > 0)]) for n, part in sections)
        return np.fromiter(chain.from_iterable(ids for (ids,) in rows), np.int32)

    def encode_rows(self, rows: Texts, *, separate: bool = False) -> tuple[np.ndarray, np.ndarray]:
        flags = rows.flags.tolist()
        encoded = self._encode(rows, flags)
        for ids, flag in zip(encoded, flags, strict=True) if separate else ():
            if not flag & CONTINUES:
                ids[:] = self.with_start(ids)
            if flag & CLOSES and self.separator is not None:
                ids.append(self.separator)
        return np.fromiter(chain.from_iterable(encoded), self.dtype), np.cumsum([0, *map(len, encoded)])

    def _can_cut(self, text: bytes, at: int, marked: bool) -> bool:
        """Whether the text round a place gives the same ids whole and cut there."""
        sides = text[max(at - self._window, 0) : at], text[at : at + self._window]
        left, right = (side.decode(errors="ignore").encode() for side in sides)
        flags = MARKED * marked | CONTINUES
        whole, first, second = self._encode([left + right, left, right], [flags] * 3)
        return whole == first + second

    def _cut(self, text: bytes, marked: bool, size: int, left_whole: int) -> list[bytes]:
        """Cut at the first safe end of a word after every `size` bytes, until `left_whole` bytes or fewer remain."""
        cuts, at = [0], size
        while at < len(text) - left_whole:
            ends = (end.start() for end in islice(_WORD_END.finditer(text, at, at + size), _TRIES))
            if cut := next((end for end in ends if self._can_cut(text, end, marked)), None):
                cuts.append(cut)
            at = (cut or at) + size
        return [text[begin:end] for begin, end in pairwise([*cuts, len(text)])]

    def cut(self, text: bytes, *, marked: bool, undecided: int = 0) -> list[bytes]:
        return self._cut(text, marked, _SECTION_BYTES, LONGEST_WHOLE - _SECTION_BYTES + undecided)

    def pieces(self, text: bytes, *, plain: bool = False) -> list[bytes]:
        return self._cut(text, not plain, _PIECE_BYTES, 0)

    def to_json(self) -> str:
        return msgspec.json.encode(self._stored).decode()

    def files(self) -> dict[str, str]:
        """The text of the files from which Transformers makes this tokenizer."""
        config = {
            "tokenizer_class": "PreTrainedTokenizerFast",  # any other class replaces parts of tokenizer.json
            "model_input_names": ["input_ids", "attention_mask"],
            "clean_up_tokenization_spaces": False,
            **self.special_tokens,
        }
        if self._stored.chat_template is not None:
            config["chat_template"] = self._stored.chat_template
        return {
            "tokenizer.json": msgspec.json.encode(self._stored.tokenizer).decode(),
            "tokenizer_config.json": json.dumps(config, indent=2) + "\n",
        }
