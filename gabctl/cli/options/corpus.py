"""Arguments of the commands that read a corpus or take a vocabulary."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Annotated

import typer

from gabctl.cli.options.groups import flag_group
lazy from gabctl.data import Reading, parse_roles

InputsArgument = Annotated[
    list[str],
    typer.Argument(
        metavar="INPUT...",
        help="Files, folders, globs or - for stdin: text, code, HTML, JSON (Lines), CSV, .xlsx, Parquet, Arrow.",
    ),
]
VocabularyOption = Annotated[
    str, typer.Option("--vocab", "-v", metavar="VOCAB", help="A vocab.json, or a model or shard folder that has one.")
]


# Commands name this in their signatures. An alias is not evaluated with them, so `--help` imports no reader.
type CorpusFlags = Reading


def _reading(
    include: Annotated[
        list[str] | None,
        typer.Option(metavar="GLOB", help="In folders, read only such files. May be repeated."),
    ] = None,
    exclude: Annotated[
        list[str] | None,
        typer.Option(metavar="GLOB", help="In folders, leave out such files. May be repeated."),
    ] = None,
    field: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The field that holds the text or messages. Default: the usual one."),
    ] = None,
    prompt_field: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="The field or column that holds the question. Repeat it to join several."),
    ] = None,
    reply_field: Annotated[
        str | None, typer.Option(metavar="NAME", help="The field or column that holds the reply.")
    ] = None,
    role: Annotated[
        list[str] | None,
        typer.Option(metavar="THEIRS=OURS", help="Read a role as user, assistant, system or tool. May be repeated."),
    ] = None,
    skip_bad: Annotated[bool, typer.Option("--skip-bad", help="Skip and count records that cannot be read.")] = False,
) -> CorpusFlags:
    return Reading(
        field=field,
        prompt_fields=tuple(prompt_field or ()),
        reply_field=reply_field,
        roles=parse_roles(role),
        skip_bad=skip_bad,
        include=tuple(include or ()),
        exclude=tuple(exclude or ()),
    )


corpus_flags = flag_group("reading", _reading)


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
