import re
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gabctl.cli import output
from gabctl.cli.options import ForceFlag, JsonFlag, QuietFlag, ThreadsOption
from gabctl.cli.options.corpus import InputsArgument, corpus_flags
from gabctl.errors import InputError
from gabctl.files import check_output, write_whole

if TYPE_CHECKING:
    from gabctl.data import Reading

EXAMPLES = {"train-bpe": "gabctl train-bpe corpus/ -o vocab.json --vocab-size 20000"}

_SIZE = re.compile(r"(\d{1,18}(?:\.\d+)?) ?(?:([kmgt])(i?))?b?")


def _parse_size(text: str) -> int:
    match = _SIZE.fullmatch(text.lower().replace("_", ""))
    size = match and int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " "))
    if not size:
        raise typer.BadParameter(f"{text!r} is not a size above zero, such as 500000, 200MB or 2GiB.")
    return size


@corpus_flags
def train_bpe(
    inputs: InputsArgument,
    out: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The vocabulary to write.")] = Path(
        "vocab.json"
    ),
    vocab_size: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="How many ids, bytes and markers included. Optional with --chars."),
    ] = None,
    reserve: Annotated[
        list[str] | None, typer.Option(metavar="TOKEN", help="A marker to add after the usual seven. May be repeated.")
    ] = None,
    chars: Annotated[bool, typer.Option("--chars", help="Make a WikiGPT vocabulary of single characters.")] = False,
    max_bytes: Annotated[
        int | None,
        typer.Option(parser=_parse_size, metavar="SIZE", help="Learn from a sample this large, such as 500MB."),
    ] = None,
    chat: Annotated[
        bool, typer.Option("--chat", help="Read conversations, even from records that also have a text field.")
    ] = False,
    *,
    reading: "Reading",
    force: ForceFlag = False,
    as_json: JsonFlag = False,
    threads: ThreadsOption = None,
    quiet: QuietFlag = False,
) -> None:
    """Learn a vocabulary from documents or conversations."""
    from gabctl.data.corpus.piece_counts import Sample, count_pieces, learn_characters
    from gabctl.data.corpus.pipeline import Corpus, stored_bytes
    from gabctl.data.corpus.sources import find_sources, rereadable
    from gabctl.tokenizer import Vocabulary
    from gabctl.tokenizer.gab import training

    if chars and reserve:
        raise InputError("a character vocabulary has no markers. Leave out --reserve or --chars.")
    start = training.reserve(reserve or ())
    size = 0 if chars else training.checked_size(vocab_size, start)
    sources = find_sources(inputs)
    if out.is_dir():
        raise InputError(f"{out} is a folder. Name the file to write, such as {out / 'vocab.json'}.")
    check_output(out, force=force, inputs=[source.path for source in sources if source.path])
    reading = replace(reading, chat=chat or None)

    vocabulary: Vocabulary
    with rereadable(sources) if max_bytes else nullcontext(sources) as sources:
        total = stored_bytes(sources)
        with output.progress("Reading", total and total * (2 if max_bytes else 1), "B") as advance:
            sample = Sample(Corpus(sources, reading, start), max_bytes, advance)
            if chars:
                vocabulary = learn_characters(sample, vocab_size)
            else:
                pieces = count_pieces(sample, start.rules)
    if not chars:
        with output.progress("Merging", size - start.size, "merges") as advance:
            vocabulary = training.learn_merges(pieces, start, size, advance)
        if vocabulary.size < size:
            output.say(f"Stopped at {vocabulary.size:,} ids, because no other pair occurs twice in this corpus.")
    with write_whole(out) as file:
        file.write(vocabulary.to_json().encode())
    result = {"output": str(out), "vocab_size": vocabulary.size, "bytes": sample.text_bytes, "skipped": sample.skipped}
    output.show(result, as_json)
