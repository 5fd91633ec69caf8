"""The alphabet in which a byte-level `tokenizer.json` spells bytes."""

# A visible Latin-1 byte stands for itself, and the rest move up to U+0100.
_HIDDEN = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_LETTERS = {byte: 0x100 + index for index, byte in enumerate(_HIDDEN)}
_BYTES = {letter: byte for byte, letter in _LETTERS.items()}


def to_alphabet(token: bytes) -> str:
    return token.decode("latin-1").translate(_LETTERS)


def from_alphabet(name: str) -> bytes:
    """A name that is not in the alphabet, as an added token's may be, spells itself."""
    try:
        return name.translate(_BYTES).encode("latin-1")
    except UnicodeEncodeError:
        return name.encode()
