"""Prompts for plain continuation."""

import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from gabctl.errors import InputError
from gabctl.tokenizer import END_OF_TEXT, Vocabulary


class _Record(msgspec.Struct):
    prompt: str


def encode_prompt(vocabulary: Vocabulary, text: str, *, plain: bool = False) -> list[int]:
    """An empty prompt starts a new document."""
    if not text and (separator := vocabulary.marker(END_OF_TEXT)) is not None:
        return [separator]
    return vocabulary.encode(text or "\n", plain=plain).tolist()


def text_lines(lines: Iterable[bytes], source: object) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers and without their endings."""
    for number, line in enumerate(lines, 1):
        if (text := decode_text(line, f"{source}, line {number}").removesuffix("\n")).strip():
            yield number, text


def decode_text(data: bytes, source: object) -> str:
    try:
        return data.decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise InputError(f"{source}: byte {error.start + 1} is not valid UTF-8. Save the text as UTF-8.") from None


def read_prompts(path: Path) -> list[str]:
    """A prompt a line. In a `.jsonl` file, a line is a JSON string or an object with a `prompt`."""
    data = sys.stdin.buffer.read() if str(path) == "-" else path.read_bytes()
    prompts = []
    for number, line in text_lines(data.splitlines(), path):
        if path.suffix.lower() in (".jsonl", ".ndjson", ".json"):
            try:
                record = msgspec.json.decode(line, type=str | _Record)
            except (ValueError, RecursionError) as error:
                raise InputError(f'{path}, line {number}: {error}. Write each line as {{"prompt": "…"}}.') from None
            line = record if isinstance(record, str) else record.prompt
        prompts.append(line)
    if not prompts:
        raise InputError(f"{path} holds no prompts. Put one on each line.")
    return prompts
