"""Encoding and decoding a file of any size, a chunk at a time."""

import codecs
import re
from collections.abc import Iterator
from typing import IO

import numpy as np

from gabctl.errors import InputError
from gabctl.tokenizer.gab.merging import LONGEST_PIECE
from gabctl.tokenizer.vocabulary import Vocabulary

CHUNK_BYTES = 1 << 20
_JSON_OPENING = re.compile(rb'(\xef\xbb\xbf)?(\s*\{\s*"ids"\s*:)?')
_PUNCTUATION = bytes.maketrans(b"[],}", b"    ")


def encode_stream(vocabulary: Vocabulary, stream: IO[bytes], name: str, *, plain: bool = False) -> Iterator[np.ndarray]:
    """The same ids as `encode` gives for all of the stream's text."""
    checker = codecs.getincrementaldecoder("utf-8")()
    pending, offset, ended = b"", 0, False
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
        end = len(pending) if ended else _last_cut(vocabulary, pending, plain)
        if len(pending) - end > LONGEST_PIECE:
            raise InputError(f"{name} has a word longer than the limit of {LONGEST_PIECE >> 20} MiB. Remove it.")
        yield vocabulary.encode_utf8(pending[:end], plain=plain)
        pending = pending[end:]


def _last_cut(vocabulary: Vocabulary, text: bytes, plain: bool) -> int:
    """The last place between two pieces that the text still to come cannot change."""
    from gabctl.tokenizer.gab.kernels import compiled_split

    bounds = np.empty(len(text) + 2, np.int64)
    count = compiled_split(np.frombuffer(text, np.uint8), 0, len(text), vocabulary.rules, not plain, bounds)
    # A piece can change only if a marker, or the letter after a space, would end beyond the text.
    undecided = max((len(marker.encode()) for marker in vocabulary.reserved), default=0) + 2
    return int(bounds[max(int(np.searchsorted(bounds[:count], len(text) - undecided)) - 1, 0)])


def decode_stream(vocabulary: Vocabulary, stream: IO[bytes], name: str) -> Iterator[bytes]:
    """The bytes of ids that white space or commas separate, which may be the JSON of `encode --json`."""
    data = _JSON_OPENING.sub(b"", stream.read(CHUNK_BYTES), count=1)
    while data:
        words = data.translate(_PUNCTUATION).split()
        following = stream.read(CHUNK_BYTES)
        unfinished = words.pop() if following and data[-1:].isdigit() and len(words[-1]) < 20 else b""
        if words and not (b"".join(words).isdigit() and max(map(len, words)) < 20):
            wrong = next(word for word in words if not word.isdigit() or len(word) >= 20)
            shown = wrong[:30].decode(errors="replace")
            raise InputError(f"{name}: {shown!r} is not an id. Give whole numbers, as gabctl encode prints them.")
        try:
            yield vocabulary.decode(map(int, words))
        except InputError as error:
            raise InputError(f"{name}: {error} Use the vocabulary that encoded it.") from None
        data = unfinished + following
