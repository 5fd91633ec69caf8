"""Reading a vocabulary of any kind from its JSON."""

from pathlib import Path
from typing import Annotated, Any

import msgspec

from gabctl.errors import InputError, check_version
from gabctl.tokenizer.characters import Characters
from gabctl.tokenizer.gab.merging import MOST_IDS
from gabctl.tokenizer.gab.vocabulary import BytePairs
from gabctl.tokenizer.pretrained.folder import read_bounded, read_tokenizer_folder
from gabctl.tokenizer.vocabulary import Vocabulary
lazy from gabctl.tokenizer.pretrained.vocabulary import VERSION, PretrainedVocabulary, Stored

LONGEST_MARKER = 128
MOST_MARKERS = 4096
_MOST_TOKEN_BYTES = 256 << 20  # forty merges that each double a token would otherwise fill any memory


class _BytePairsFile(msgspec.Struct):
    reserved: Annotated[
        list[Annotated[str, msgspec.Meta(min_length=1, max_length=LONGEST_MARKER)]],
        msgspec.Meta(max_length=MOST_MARKERS),
    ]
    merges: Annotated[list[tuple[int, int]], msgspec.Meta(max_length=MOST_IDS - 256)]


def _byte_pairs(fields: dict[str, Any]) -> BytePairs:
    stored = msgspec.convert(fields, _BytePairsFile)
    lengths = [1] * 256
    total = 0
    for left, right in stored.merges:
        if not (0 <= left < len(lengths) and 0 <= right < len(lengths)):
            raise ValueError(f"the merge [{left}, {right}], which makes id {len(lengths)}, is not of two earlier ids")
        lengths.append(lengths[left] + lengths[right])
        total += lengths[-1]
        if total > _MOST_TOKEN_BYTES:
            raise ValueError(f"its tokens hold more than {_MOST_TOKEN_BYTES >> 20} MiB of text")
    return BytePairs(stored.reserved, stored.merges)


def _characters(fields: dict[str, Any]) -> Characters:
    ids = msgspec.convert(fields, dict[str, int])
    if sorted(ids.values()) != list(range(len(ids))):
        raise ValueError(f"its characters' ids are not 0 to {len(ids) - 1}, once each")
    return Characters(sorted(ids, key=ids.__getitem__))


def parse_vocabulary(json_text: str | bytes, source: object) -> Vocabulary:
    """The vocabulary in the text of a `vocab.json`. Errors name `source`."""
    try:
        text = json_text.decode("utf-8-sig") if isinstance(json_text, bytes) else json_text
        fields = msgspec.json.decode(text, type=dict[str, Any])
        if isinstance(fields.get("tokenizer"), dict):
            check_version(source, msgspec.convert(fields.get("version"), int), VERSION)
            return PretrainedVocabulary(msgspec.convert(fields, Stored))
        if "merges" in fields or "reserved" in fields:
            return _byte_pairs(fields)
        if fields and all(len(key) == 1 for key in fields):
            return _characters(fields)
        raise ValueError('it holds neither "reserved" and "merges" nor a table of single characters')
    except (ValueError, RecursionError) as error:
        cause = "it is not UTF-8 text" if isinstance(error, UnicodeError) else error
        raise InputError(f"{source} is not a vocabulary: {cause}. Make one with gabctl train-bpe.") from None


def read_vocabulary(path: Path | str) -> Vocabulary:
    """A `vocab.json`, or a `tokenizer.json` with the files beside it."""
    if Path(path).name == "tokenizer.json":
        return read_tokenizer_folder(Path(path).parent)
    return parse_vocabulary(read_bounded(Path(path)), path)
