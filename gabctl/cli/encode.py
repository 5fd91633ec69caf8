import sys
from collections.abc import Iterable
from itertools import cycle
from pathlib import Path
from typing import Annotated

import typer
lazy import msgspec
lazy import numpy as np
lazy from rich.text import Text

from gabctl.cli import output
from gabctl.cli.options import JsonFlag, QuietFlag
from gabctl.cli.options.corpus import VocabularyOption, open_input
from gabctl.errors import InputError
lazy from gabctl.formats import find_vocabulary
lazy from gabctl.tokenizer import Vocabulary
lazy from gabctl.tokenizer.streams import encode_stream

EXAMPLES = {"encode": 'gabctl encode -v vocab.json --text "Hello, world" --show'}

_COLOURS = "black on cyan", "black on yellow", "black on green", "black on magenta"


def _print_ids(chunks: Iterable[np.ndarray], as_json: bool) -> None:
    opening, separator, closing = (b'{"ids": [', b", ", b"]}\n") if as_json else (b"", b" ", b"\n")
    started = False
    for ids in filter(len, chunks):
        listed = msgspec.json.encode(ids.tolist())[1:-1].replace(b",", separator)  # ten times as fast as str.join
        sys.stdout.buffer.write((separator if started else opening) + listed)
        started = True
    sys.stdout.buffer.write(closing if started else opening + closing)


def _print_tokens(chunks: Iterable[np.ndarray], vocabulary: Vocabulary) -> None:
    """Tokens in alternating colours, or between bars where there is no colour."""
    coloured = output.takes_colour(sys.stdout)
    colours = cycle(_COLOURS)
    for ids in chunks:
        tokens = [output.inert(vocabulary.tokens[number].decode(errors="backslashreplace")) for number in ids.tolist()]
        if coloured:
            marked = (token.replace("\n", "↵\n") for token in tokens)
            output.console().print(Text.assemble(*zip(marked, colours, strict=False)), end="")
        else:
            print("".join(f"{token}│" for token in tokens), end="")
    print()


def encode(
    vocab: VocabularyOption,
    file: Annotated[Path | None, typer.Argument(metavar="[FILE]", help="UTF-8 text. Default: stdin.")] = None,
    text: Annotated[str | None, typer.Option(metavar="STRING", help="Encode this, in place of a file.")] = None,
    plain: Annotated[bool, typer.Option("--plain", help="Treat markers such as <|end|> as text.")] = False,
    show: Annotated[bool, typer.Option("--show", help="Show the tokens in colour, in place of their ids.")] = False,
    as_json: JsonFlag = False,
    quiet: QuietFlag = False,
) -> None:
    """Print the ids of a text, which is taken exactly as it is."""
    if file and text is not None:
        raise InputError("there is both a file and --text to encode. Give one of them.")
    if file and str(file) != "-" and not file.exists():
        raise InputError(f"{file} does not exist. Check the path, or give the text itself with --text.")
    vocabulary = find_vocabulary(vocab, output.progress)
    with open_input(file, text) as (stream, name):
        chunks = encode_stream(vocabulary, stream, name, plain=plain)
        if show and not as_json:
            _print_tokens(chunks, vocabulary)
        else:
            _print_ids(chunks, as_json)
