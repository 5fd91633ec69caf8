"""Reading the tokenizer's files in an open model's folder."""

from pathlib import Path
from typing import Any

import msgspec

from gabctl.errors import InputError
from gabctl.tokenizer.vocabulary import Vocabulary
lazy from gabctl.tokenizer.pretrained.vocabulary import VERSION, PretrainedVocabulary, Stored

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "generation_config.json",
)
_SPECIAL_TOKENS = "bos_token", "eos_token", "unk_token", "pad_token"
_LARGEST_FILE = 64 << 20


class _Token(msgspec.Struct):
    content: str


class _NamedTemplate(msgspec.Struct):
    name: str
    template: str


class _Config(msgspec.Struct):
    bos_token: str | _Token | None = None
    eos_token: str | _Token | None = None
    unk_token: str | _Token | None = None
    pad_token: str | _Token | None = None
    chat_template: str | list[_NamedTemplate] | None = None


class _Stops(msgspec.Struct):
    eos_token_id: int | list[int] | None = None


def read_bounded(path: Path) -> bytes:
    with path.open("rb") as file:
        text = file.read(_LARGEST_FILE + 1)
    if len(text) > _LARGEST_FILE:
        raise InputError(f"{path} is not a vocabulary: it is larger than {_LARGEST_FILE >> 20} MiB.")
    return text


def _read[Fields](path: Path, kind: type[Fields]) -> Fields:
    """A file that is missing has no fields."""
    try:
        return msgspec.json.decode(read_bounded(path).decode("utf-8-sig") if path.exists() else "{}", type=kind)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} cannot be read: {error}. Mend it, or download it again.") from None


def _template(path: Path, config: _Config) -> str | None:
    if path.exists():
        try:
            return read_bounded(path).decode("utf-8-sig")
        except UnicodeDecodeError:
            raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    if isinstance(config.chat_template, list):
        return next((named.template for named in config.chat_template if named.name == "default"), None)
    return config.chat_template


def read_tokenizer_folder(folder: Path) -> Vocabulary:
    """The vocabulary in a folder's `tokenizer.json`, with the template and stop ids from the files beside it."""
    path = folder / "tokenizer.json"
    if not path.exists():
        raise InputError(f"{folder} has no tokenizer.json. Save the model's tokenizer there with Transformers.")
    config = _read(folder / "tokenizer_config.json", _Config)
    special_tokens = {
        name: token if isinstance(token, str) else token.content
        for source in (_read(folder / "special_tokens_map.json", _Config), config)
        for name in _SPECIAL_TOKENS
        if (token := getattr(source, name))
    }
    listed = (_read(folder / name, _Stops).eos_token_id for name in ("generation_config.json", "config.json"))
    stops = {stop for one in listed for stop in ([one] if isinstance(one, int) else one or ()) if stop >= 0}
    stored = Stored(
        version=VERSION,
        tokenizer=_read(path, dict[str, Any]),
        special_tokens=special_tokens,
        stop_ids=sorted(stops),
        chat_template=_template(folder / "chat_template.jinja", config) or None,
    )
    try:
        return PretrainedVocabulary(stored)
    except ValueError as error:
        raise InputError(f"{path} is not a tokenizer that gabctl runs: {error}. Choose another model.") from None
