"""Finding a short way to complete an answer, so that one which runs out of tokens is still valid."""

import re
import string
from collections import Counter

from llguidance import LLMatcher

from gabctl.infer.constraints.tokens import Tokens

_LONGEST = 4096  # bytes
_PLAIN = f':0@"{{[{string.digits[1:]}{string.ascii_letters}.-'.encode()
_OTHERS = bytes(sorted(set(range(32, 0xF5)) - set(_PLAIN), key=lambda byte: byte == ord("\\")))
_MARKER = b"\xff"  # what llguidance starts a marker's bytes with
_PATTERN = re.compile(r'"pattern": "((?:[^"\\]|\\.)*)"')
_LITERAL = re.compile(r"(?:[\w @/-]|\\\\\.)+", re.ASCII)


class Endings:
    """An ending is a list of ids, each of one byte or a marker."""

    def __init__(self, tokens: Tokens, grammar: str) -> None:
        self._tokens = tokens
        self._closers, self._fillers, self._tilde = map(self._ids, (b'}]",', _PLAIN + _OTHERS, b"~"))
        words = (word for pattern in _PATTERN.findall(grammar) for word in _LITERAL.findall(pattern))
        # What may bring a number or a string to where it can close: a digit, or a word that a pattern asks for.
        hints = dict.fromkeys([*string.digits, *(word.replace("\\", "") for word in words)])
        self._hints = [ids for hint in list(hints)[:64] if (ids := self._ids(hint.encode()))]

    def starts_with(self, ending: list[int], text: bytes) -> bool:
        return ending[: len(text)] == self._ids(text)

    def completes(self, matcher: LLMatcher, ids: list[int]) -> bool:
        return matcher.validate_tokens([*ids, self._tokens.size]) > len(ids)

    def in_text(self, matcher: LLMatcher) -> bool:
        """Whether a tilde could come next, which is no part of JSON's own syntax."""
        return matcher.validate_tokens(self._tilde) > 0

    def find(self, matcher: LLMatcher) -> list[int] | None:
        """An ending from where the matcher stands, if one is found. It closes whatever it can, as soon as it can."""
        matcher, ending, used = matcher.deep_copy(), list[int](), Counter[int]()
        while not matcher.is_accepting():
            if ids := self._ids(matcher.compute_ff_bytes().partition(_MARKER)[0]) or self._closer(matcher, []):
                used.clear()
            else:
                ids = self._filler(matcher, used)
            if not ids or len(ending) > _LONGEST or matcher.try_consume_tokens(ids) < len(ids):
                return None
            ending += ids
        return ending

    def merged(self, ending: list[int]) -> list[int]:
        """The same text in fewer tokens."""
        texts = self._tokens.texts
        cut = next((at for at, token in enumerate(ending) if len(texts[token]) > 1), len(ending))
        merged = self._tokens.tokenizer.tokenize_bytes(b"".join(texts[token] for token in ending[:cut]))
        return [*merged, ending[cut], *self.merged(ending[cut + 1 :])] if cut < len(ending) else merged

    def _ids(self, text: bytes) -> list[int]:
        return [self._tokens.byte_ids[byte] for byte in text if byte in self._tokens.byte_ids]

    def _closer(self, matcher: LLMatcher, before: list[int]) -> list[int]:
        """What would close a value after these ids. If a tilde could follow it, it is only text in a string."""
        for token in self._closers:
            if matcher.validate_tokens([*before, token, *self._tilde]) == len(before) + 1:
                return [token]
        return []

    def _filler(self, matcher: LLMatcher, used: Counter[int]) -> list[int]:
        """Bytes take turns, so that whichever one a pattern waits for comes."""
        for hint in self._hints if used else ():
            fits = matcher.validate_tokens(hint) == len(hint)
            if fits and (self._closer(matcher, hint) or self.completes(matcher, hint)):
                return hint
        for token in sorted(self._fillers, key=lambda token: used.get(token, 0)):
            if matcher.validate_tokens([token]):
                used[token] += 1
                return [token]
        marker = matcher.compute_logit_bias().find(200)
        return [marker] if 0 <= marker < self._tokens.size else []
