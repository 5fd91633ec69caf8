"""A vocabulary, as llguidance reads it."""

from functools import lru_cache
from types import SimpleNamespace

import numpy as np
from llguidance import LLTokenizer

from gabctl.tokenizer import Vocabulary


class Tokens:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.size, self.texts, markers = vocabulary.size, vocabulary.tokens, list(vocabulary.markers.values())
        first = np.array([text[0] if text else 0 for text in self.texts])
        self.spaced, self.numeric = np.isin(first, list(b" \n")), np.isin(first, list(b"0123456789"))
        self.byte_ids = {text[0]: token for token, text in enumerate(self.texts) if len(text) == 1}

        class Wrapper(SimpleNamespace):
            @staticmethod
            @lru_cache(4096)  # it is asked for the same few keys again and again
            def __call__(text: str) -> list[int]:
                return vocabulary.encode_utf8(text.encode(), plain=True, continues=True).tolist()

        # With no end token, llguidance adds one of its own. Which ids end a reply is then up to that reply.
        described = {"tokens": self.texts, "special_token_ids": markers, "eos_token_id": None, "bos_token_id": None}
        self.tokenizer = LLTokenizer(Wrapper(is_tokenizer_wrapper=True, **described))  # type: ignore[arg-type]


tokens_of = lru_cache(2)(Tokens)
