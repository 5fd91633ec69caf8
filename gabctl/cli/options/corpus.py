"""Arguments of the commands that read a corpus or take a vocabulary."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Annotated

import typer

InputsArgument = Annotated[
    list[str],
    typer.Argument(
        metavar="INPUT...",
        help="Files, folders, globs or - for stdin: text, Markdown, JSON (Lines), Parquet or Arrow; gzip or zstd.",
    ),
]
VocabularyOption = Annotated[
    str, typer.Option("--vocab", "-v", metavar="VOCAB", help="A vocab.json, or a model or shard folder that has one.")
]
FieldOption = Annotated[
    str | None,
    typer.Option("--field", metavar="NAME", help="The field that holds the text or messages. Default: the usual one."),
]
RoleOption = Annotated[
    list[str] | None,
    typer.Option("--role", metavar="THEIRS=OURS", help="Read a role as user, assistant or system. May be repeated."),
]
SkipBadFlag = Annotated[bool, typer.Option("--skip-bad", help="Skip and count records that cannot be read.")]


@contextmanager
def open_input(file: Path | None, text: str | None = None) -> Iterator[tuple[IO[bytes], str]]:
    """The bytes of `--text`, a FILE argument or stdin, and what errors call them."""
    if text is not None:
        yield io.BytesIO(os.fsencode(text)), "--text"
    elif file is None or str(file) == "-":
        yield sys.stdin.buffer, "stdin"
    else:
        with file.open("rb") as stream:
            yield stream, str(file)
