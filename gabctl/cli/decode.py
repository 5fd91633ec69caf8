import sys
from pathlib import Path
from typing import Annotated

import typer

from gabctl.cli import output
from gabctl.cli.options import JsonFlag, QuietFlag
from gabctl.cli.options.corpus import VocabularyOption, open_input
lazy from gabctl.formats import find_vocabulary
lazy from gabctl.tokenizer.streams import decode_stream

EXAMPLES = {"decode": "gabctl encode notes.txt -v vocab.json | gabctl decode -v vocab.json"}


def decode(
    vocab: VocabularyOption,
    file: Annotated[
        Path | None, typer.Argument(metavar="[FILE]", help="Ids as encode prints them. Default: stdin.")
    ] = None,
    as_json: JsonFlag = False,
    quiet: QuietFlag = False,
) -> None:
    """Turn ids back into text, byte for byte."""
    vocabulary = find_vocabulary(vocab, output.progress)
    with open_input(file) as (stream, name):
        chunks = decode_stream(vocabulary, stream, name)
        if as_json:
            output.print_json({"text": b"".join(chunks).decode(errors="replace")})
        else:
            sys.stdout.buffer.writelines(chunks)
