"""Prompts for plain continuation."""

import logging
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from gabctl.errors import InputError
from gabctl.tokenizer import Vocabulary, describe_lacking
from gabctl.tokenizer.texts import to_utf8

log = logging.getLogger(__name__)


class _Record(msgspec.Struct):
    prompt: str


def encode_prompt(vocabulary: Vocabulary, text: str, *, plain: bool = False) -> list[int]:
    """An empty prompt starts a new document."""
    if not text and vocabulary.separator is not None:
        return list(vocabulary.start_ids) or [vocabulary.separator]
    if lacking := vocabulary.lacking(to_utf8(text)):
        log.warning(f"in the prompt, {describe_lacking(lacking)}.")
    return vocabulary.with_start(vocabulary.encode(text or "\n", plain=plain).tolist())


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
