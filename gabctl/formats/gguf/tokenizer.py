"""A vocabulary as GGUF's `tokenizer.*` keys."""

import json
import re
from typing import Any

lazy import gguf

from gabctl.formats.transformers.tokenizer import special_ids, stop_ids, tokenizer_json
from gabctl.tokenizer import BytePairs, Characters, Vocabulary
from gabctl.tokenizer.byte_level import from_alphabet
from gabctl.tokenizer.markers import END_THINK, THINK
from gabctl.tokenizer.messages import Chat, Message
lazy from gabctl.tokenizer.pretrained.backend import merge_pairs
lazy from gabctl.tokenizer.pretrained.vocabulary import PretrainedVocabulary

# A GGUF file cannot bring its own way to split text. It names one of llama.cpp's, each a row of expressions.
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_GPT4 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_SPLITS = {
    "gpt-2": [_GPT2],
    "smollm": [r"\p{N}", _GPT2],
    "qwen2": [_GPT4.replace("DIGITS", r"\p{N}")],
    "llama-bpe": [_GPT4.replace("DIGITS", r"\p{N}{1,3}")],
    "dbrx": [_GPT4.replace("DIGITS", r"\p{N}{1,3}")],
}
_TAKES_WHOLE_WORDS = "llama-bpe"  # the one that looks a piece up before it merges, as `ignore_merges` does
_NEAREST_TO_GAB = "deepseek-v3"
_STOP_KEYS = "eos_token_id", "eot_token_id", "eom_token_id"


def _fields(vocabulary: Vocabulary) -> dict[str, Any]:
    """Its `tokenizer.json`."""
    if isinstance(vocabulary, PretrainedVocabulary):
        return json.loads(vocabulary.files()["tokenizer.json"])
    return tokenizer_json(vocabulary)


def _is_sentence_piece(vocabulary: Vocabulary) -> bool:
    return vocabulary.kind.startswith("SentencePiece")


def _expressions(step: Any) -> list[str]:
    """Those that a pre-tokenizer of `tokenizer.json` splits by, one after the other."""
    match step:
        case {"type": "Sequence", "pretokenizers": list(steps)}:
            return [expression for inner in steps for expression in _expressions(inner)]
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return [_GPT2] if step.get("use_regex", True) else []
        case {"type": "Digits", "individual_digits": True}:
            return [r"\p{N}"]
        case {"type": "Split", "pattern": {"Regex": str(expression)}, "behavior": "Isolated", "invert": False}:
            return [expression]
    return ["unknown"]


def _split_name(vocabulary: Vocabulary) -> str | None:
    """The way of llama.cpp's that splits a text as this vocabulary does."""
    if isinstance(vocabulary, BytePairs):
        return _NEAREST_TO_GAB
    fields = _fields(vocabulary)
    whole_words = bool(fields["model"].get("ignore_merges"))
    fitting = (name for name, split in _SPLITS.items() if split == _expressions(fields.get("pre_tokenizer")))
    return next((name for name in fitting if whole_words == (name == _TAKES_WHOLE_WORDS)), None)


def splits_as_qwen(vocabulary: Vocabulary) -> bool:
    return _split_name(vocabulary) == "qwen2"


def objection(vocabulary: Vocabulary) -> str | None:
    """Why llama.cpp cannot use a vocabulary, if it cannot."""
    if isinstance(vocabulary, Characters):
        return "it has no vocabulary of single characters"
    if not vocabulary.stop_ids:
        return "it needs a token that ends a text, and this vocabulary has none"
    if not _is_sentence_piece(vocabulary) and _split_name(vocabulary) is None:
        return "gabctl knows no pre-tokenizer there that splits text as this model's does"
    return None


def differences(vocabulary: Vocabulary) -> list[str]:
    if isinstance(vocabulary, BytePairs):
        return ["llama.cpp cuts long runs of white space or punctuation elsewhere than Gab, so code gets other ids."]
    fields, found = _fields(vocabulary), []
    if _is_sentence_piece(vocabulary):
        if (fields.get("pre_tokenizer") or {}).get("prepend_scheme") == "first":
            found.append("llama.cpp puts a space after each marker, where this tokenizer puts one only at the start.")
    elif re.search('"type": "(?!Sequence)', json.dumps(fields.get("normalizer"))):
        found.append("llama.cpp does not normalise Unicode, so a letter with a separate accent gets other ids.")
    if len(stop_ids(vocabulary)) > len(_STOP_KEYS):
        found.append(f"GGUF holds {len(_STOP_KEYS)} stop ids. The others stop llama.cpp only if it knows their names.")
    return found


def adds_start(vocabulary: Vocabulary) -> bool:
    """Whether llama.cpp is to put the start token before a text. It then does so for a conversation too."""
    if not (vocabulary.start_ids and vocabulary.can_chat):
        return bool(vocabulary.start_ids)
    return vocabulary.template.prompt(Chat([Message("user", "Hello")]))[0] == vocabulary.start_ids[0]


def adds_space(vocabulary: Vocabulary) -> bool:
    """Whether llama.cpp is to put a space before a text. It then does so after each marker too."""
    return _is_sentence_piece(vocabulary) and vocabulary.decode(vocabulary.encode("a"), continues=True) != b"a"


def _merges(vocabulary: Vocabulary, model: dict[str, Any]) -> list[list[str]]:
    """Without the merges that lead up to Gab's markers. Those join across its pieces, where llama.cpp may not cut."""
    if not isinstance(vocabulary, BytePairs):
        return merge_pairs(model)

    def is_one_piece(token: bytes) -> bool:
        return not token.isascii() or len(vocabulary.pieces(token, plain=True)) == 1

    return [pair for pair in model["merges"] if is_one_piece(from_alphabet("".join(pair)))]


def tokenizer_keys(vocabulary: Vocabulary) -> dict[str, Any]:
    kind, fields = gguf.TokenType, _fields(vocabulary)
    tokens, types = [f"[UNUSED{id}]" for id in range(vocabulary.size)], [kind.UNUSED] * vocabulary.size
    for name, id in fields["model"]["vocab"].items():
        is_byte = _is_sentence_piece(vocabulary) and re.fullmatch("<0x[0-9A-F]{2}>", name)
        tokens[id], types[id] = name, kind.BYTE if is_byte else kind.NORMAL
    for name, id in (
        {token["content"]: token["id"] for token in fields["added_tokens"]} | {**vocabulary.markers}
    ).items():
        hidden = name in vocabulary.markers and name not in (THINK, END_THINK)  # a control token is never shown
        tokens[id], types[id] = name, kind.CONTROL if hidden else kind.USER_DEFINED

    merges, stops, ids = _merges(vocabulary, fields["model"]), stop_ids(vocabulary), special_ids(vocabulary)
    keys: dict[str, Any] = {"tokens": tokens, "token_type": [int(one) for one in types]}
    if _is_sentence_piece(vocabulary):
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
        keys |= {"model": "llama", "scores": [-float(ranks.get(token, len(merges))) for token in tokens]}
        keys["add_space_prefix"] = adds_space(vocabulary)
    else:
        # llama.cpp insists on a merge. That of two bytes which UTF-8 never has does nothing.
        keys |= {
            "model": "gpt2",
            "pre": _split_name(vocabulary),
            "merges": [" ".join(pair) for pair in merges] or ["ÿ ÿ"],
        }
    start = vocabulary.marker(getattr(vocabulary, "special_tokens", {}).get("bos_token", ""))
    keys |= dict(zip(_STOP_KEYS, stops, strict=False)) | {
        "eos_token_ids": stops,  # Ollama's own key
        "bos_token_id": next(id for id in (ids["bos_token_id"], start, stops[-1]) if id is not None),
        "padding_token_id": ids["pad_token_id"],
        "add_bos_token": adds_start(vocabulary),
        "add_eos_token": False,
    }
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
