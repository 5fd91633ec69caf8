"""The alphabet in which a byte-level `tokenizer.json` spells bytes."""

import codecs

# A visible Latin-1 byte stands for itself, and the rest move up to U+0100.
_HIDDEN = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_LETTERS = "".join(chr(0x100 + _HIDDEN.index(byte) if byte in _HIDDEN else byte) for byte in range(256))
_BYTES = codecs.charmap_build(_LETTERS)


def to_alphabet(token: bytes) -> str:
    return codecs.charmap_decode(token, "strict", _LETTERS)[0]


def from_alphabet(name: str) -> bytes:
    """A name that is not in the alphabet, as an added token's may be, spells itself."""
    try:
        return codecs.charmap_encode(name, "strict", _BYTES)[0]
    except UnicodeEncodeError:
        return name.encode()
