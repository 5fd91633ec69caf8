"""Encoding and decoding a file of any size, a chunk at a time."""

import codecs
import logging
import re
from collections import Counter
from collections.abc import Iterator
from typing import IO

import numpy as np

from gabctl.errors import InputError
from gabctl.tokenizer.gab.merging import LONGEST_PIECE
from gabctl.tokenizer.vocabulary import Vocabulary, describe_lacking

log = logging.getLogger(__name__)

CHUNK_BYTES = 1 << 20
_JSON_OPENING = re.compile(rb'(\xef\xbb\xbf)?(\s*\{\s*"ids"\s*:)?')
_PUNCTUATION = bytes.maketrans(b"[],}", b"    ")


def encode_stream(vocabulary: Vocabulary, stream: IO[bytes], name: str, *, plain: bool = False) -> Iterator[np.ndarray]:
    """The same ids as `encode` gives for all of the stream's text."""
    checker = codecs.getincrementaldecoder("utf-8")()
    lacking: Counter[str] = Counter()
    pending, offset, ended, continues = b"", 0, False, False
    while not ended:
        wanted = max(CHUNK_BYTES, len(pending) // 2)
        data = stream.read(wanted)
        offset, ended = offset + len(data), len(data) < wanted
        try:
            pending += checker.decode(data, ended).encode()
        except UnicodeDecodeError as error:
            at = offset - len(error.object) + error.start
            cause = "it is UTF-16" if data.startswith((codecs.BOM_LE, codecs.BOM_BE)) else "this is not valid UTF-8"
            raise InputError(f"{name}, byte offset {at}: {cause}. Save it as UTF-8.") from None
        end = len(pending) - (0 if ended else len(vocabulary.cut(pending, marked=not plain)[-1]))
        if len(pending) - end > LONGEST_PIECE:
            raise InputError(f"{name} has a word longer than the limit of {LONGEST_PIECE >> 20} MiB. Remove it.")
        text, pending = pending[:end], pending[end:]
        lacking += vocabulary.lacking(text)
        yield vocabulary.encode_utf8(text, plain=plain, continues=continues)
        continues = continues or bool(text)
    if lacking:
        log.warning(f"{name}: {describe_lacking(lacking)}.")


def decode_stream(vocabulary: Vocabulary, stream: IO[bytes], name: str) -> Iterator[bytes]:
    """The bytes of ids that white space or commas separate, which may be the JSON of `encode --json`."""
    data = _JSON_OPENING.sub(b"", stream.read(CHUNK_BYTES), count=1)
    continues = False
    while data:
        words = data.translate(_PUNCTUATION).split()
        following = stream.read(CHUNK_BYTES)
        unfinished = words.pop() if following and data[-1:].isdigit() and len(words[-1]) < 20 else b""
        if words and not (b"".join(words).isdigit() and max(map(len, words)) < 20):
            wrong = next(word for word in words if not word.isdigit() or len(word) >= 20)
            shown = wrong[:30].decode(errors="replace")
            raise InputError(f"{name}: {shown!r} is not an id. Give whole numbers, as gabctl encode prints them.")
        try:
            yield vocabulary.decode(map(int, words), continues=continues)
        except InputError as error:
            raise InputError(f"{name}: {error} Use the vocabulary that encoded it.") from None
        data, continues = unfinished + following, continues or bool(words)
