"""Tokenizer classes for the exports that need one: of a character vocabulary, and of Qwen2 with another's rules."""

from typing import Any

from transformers import PreTrainedTokenizerFast


class CharacterTokenizer(PreTrainedTokenizerFast):
    def decode(self, token_ids: Any, skip_special_tokens: bool = False, **kwargs: Any) -> Any:
        """Nothing is skipped: the one special token, the padding, is also an ordinary character of the text."""
        return super().decode(token_ids, skip_special_tokens=False, **kwargs)


class PlainTokenizer(PreTrainedTokenizerFast):
    """`tokenizer.json` as it is."""
