"""A vocabulary as the files of a fast Transformers tokenizer, which gives the same ids as gabctl."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

from gabctl.formats.json_files import json_text
from gabctl.formats.model_file import StoredModel
from gabctl.tokenizer import END_OF_TEXT, BytePairs, Characters, Vocabulary
from gabctl.tokenizer.byte_level import to_alphabet
from gabctl.tokenizer.gab.letters import LETTERS
from gabctl.tokenizer.gab.template import ESCAPE
from gabctl.tokenizer.markers import END, END_THINK, THINK
lazy from gabctl.tokenizer.pretrained.vocabulary import PretrainedVocabulary

_CODE = "tokenization_gab.py"
TOKENIZER_FILES = "tokenizer.json", "tokenizer_config.json", "vocab.json", _CODE
_PAD_MARKERS = "<|pad|>", END_OF_TEXT, END
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}


def _literal(text: str) -> str:
    return "".join(f"\\x{{{ord(character):X}}}" for character in text)


def _split_pattern(markers: list[str]) -> str:
    """The splitting rules, in their order, as an Oniguruma expression."""
    letters = "".join(f"{_literal(chr(run.start))}-{_literal(chr(run.stop - 1))}" for run in LETTERS)
    space, astral = r" \t\n\x{B}\f\r", r"\x{10000}-\x{10FFFF}"
    reserved = [_literal(marker) for marker in markers]
    unreserved = f"(?!{'|'.join(reserved)})" if reserved else ""
    rules = [
        f" ?[{letters}]+",
        "[0-9]{1,3}",
        f"(?:{unreserved}(?! [{letters}])[{space}]){{1,4}}",
        f"[{astral}]",
        f"(?:{unreserved}[^{letters}0-9{space}{astral}]){{1,4}}",
    ]
    return "|".join([*reserved, *rules])


def _spellings(vocabulary: BytePairs) -> list[str]:
    """Tokenizers knows a token by its text. Of ids with the same bytes only one can occur; the others get a tag."""
    names = [to_alphabet(token) for token in vocabulary.tokens]
    repeated = {name for name, count in Counter(names).items() if count > 1}
    return [
        f"{name}{ESCAPE}{id}" if name in repeated and vocabulary.encode_piece(vocabulary.tokens[id]) != [id] else name
        for id, name in enumerate(names)
    ]


def _replace(pattern: dict[str, str], content: str) -> dict[str, Any]:
    return {"type": "Replace", "pattern": pattern, "content": content}


def _added(id: int, content: str, special: bool) -> dict[str, Any]:
    exactly = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": id, "content": content, **exactly, "special": special}


def _byte_pairs(vocabulary: BytePairs) -> dict[str, Any]:
    names, added = _spellings(vocabulary), vocabulary.standalone_markers
    merges = [
        (names[left], names[right])
        for name, (left, right) in zip(names[256:], vocabulary.pairs, strict=True)
        if name == names[left] + names[right]
    ]
    pattern = _split_pattern([marker for marker in vocabulary.reserved if marker not in added])
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    unescape = [_replace({"String": marker[0] + ESCAPE + marker[1:]}, marker) for marker in reversed(added)]
    return {
        # A trace's markers are not special, so that `skip_special_tokens` still shows where the answer starts.
        "added_tokens": [_added(names.index(marker), marker, marker not in (THINK, END_THINK)) for marker in added],
        "normalizer": {"type": "Sequence", "normalizers": unescape},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, _BYTE_LEVEL]},
        "decoder": {"type": "Sequence", "decoders": [_replace({"Regex": f"{ESCAPE}[0-9]+"}, ""), _BYTE_LEVEL]},
        "model": {"type": "BPE", "vocab": {name: id for id, name in enumerate(names)}, "merges": merges},
    }


def _characters(vocabulary: Vocabulary) -> dict[str, Any]:
    ids = {token.decode(): id for id, token in enumerate(vocabulary.tokens)}
    model = {"type": "BPE", "vocab": ids, "merges": [], "unk_token": "\n", "fuse_unk": False}
    return {"added_tokens": [], "decoder": {"type": "Fuse"}, "model": model}


def _pad_id(vocabulary: Vocabulary, *, own_code: bool) -> int | None:
    """Only an export's own tokenizer class can pad with a character, and still decode it."""
    if isinstance(vocabulary, Characters):
        return 0 if own_code else None
    if isinstance(vocabulary, PretrainedVocabulary):
        return vocabulary.marker(vocabulary.special_tokens.get("pad_token", ""))
    return next((id for marker in _PAD_MARKERS if (id := vocabulary.marker(marker)) is not None), None)


def stop_ids(vocabulary: Vocabulary) -> list[int]:
    """The one that ends a turn comes first. Some models name it only in their chat template."""
    stops = vocabulary.template.stop_ids if vocabulary.can_chat else vocabulary.stop_ids
    return sorted(stops, key=lambda id: (id == vocabulary.separator, id))


def special_ids(vocabulary: Vocabulary) -> dict[str, Any]:
    """For `config.json` and `generation_config.json`."""
    return {
        "bos_token_id": next(iter(vocabulary.start_ids), None),
        "eos_token_id": stop_ids(vocabulary) or None,
        "pad_token_id": _pad_id(vocabulary, own_code=True),
    }


def tokenizer_json(vocabulary: Vocabulary) -> dict[str, Any]:
    parts = _byte_pairs(vocabulary) if isinstance(vocabulary, BytePairs) else _characters(vocabulary)
    return {"version": "1.0", **parts}


def tokenizer_config(vocabulary: Vocabulary, context: int, *, own_code: bool = True) -> dict[str, Any]:
    pad = _pad_id(vocabulary, own_code=own_code)
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": context,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
        "padding_side": "left",
        "pad_token": None if pad is None else vocabulary.tokens[pad].decode(),
    }
    return config | {"eos_token": END, "chat_template": vocabulary.template.jinja} if vocabulary.can_chat else config


def tokenizer_files(stored: StoredModel, family: str, *, own_code: bool, template: str = "") -> dict[str, str]:
    """The text of each file. `own_code` says whether the export is loaded with `trust_remote_code` anyway."""
    vocabulary = stored.vocabulary
    assert vocabulary is not None
    if isinstance(vocabulary, PretrainedVocabulary):
        files = vocabulary.files()
        config = json.loads(files["tokenizer_config.json"])
    else:
        files = {"tokenizer.json": json.dumps(tokenizer_json(vocabulary)) + "\n", "vocab.json": vocabulary.to_json()}
        config = tokenizer_config(vocabulary, stored.config.context, own_code=own_code)
    name = None
    if isinstance(vocabulary, Characters) and own_code:
        name = config["tokenizer_class"] = "CharacterTokenizer"
    elif family == "qwen2" and not stored.origin:
        # Transformers splits any Qwen2 model's text by Qwen's rules, unless the folder offers a tokenizer class. It
        # need not be allowed to run that class.
        name = "PlainTokenizer"
    if name:
        config["auto_map"] = {"AutoTokenizer": [None, f"tokenization_gab.{name}"]}
        files[_CODE] = Path(__file__).with_name(_CODE).read_text("utf-8")
    return files | {"tokenizer_config.json": json_text(config | ({"chat_template": template} if template else {}))}
