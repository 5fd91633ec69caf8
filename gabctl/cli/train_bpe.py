import re
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from gabctl.cli import output
from gabctl.cli.options import ForceFlag, JsonFlag, QuietFlag, ThreadsOption
from gabctl.cli.options.corpus import CorpusFlags, InputsArgument, corpus_flags
from gabctl.cli.shard import IfChangedFlag
from gabctl.errors import InputError
from gabctl.files import check_output, write_whole
lazy from gabctl.data.corpus.inputs import find_inputs
lazy from gabctl.data.corpus.piece_counts import Sample, count_pieces, learn_characters
lazy from gabctl.data.corpus.pipeline import Corpus
lazy from gabctl.data.corpus.sources import rereadable, stored_bytes
lazy from gabctl.tokenizer import Vocabulary, read_vocabulary
lazy from gabctl.tokenizer.gab import training

EXAMPLES = {"train-bpe": "gabctl train-bpe corpus/ -o vocab.json --vocab-size 20000"}

_SIZE = re.compile(r"(\d{1,18}(?:\.\d+)?) ?(?:([kmgt])(i?))?b?")


def _parse_size(text: str) -> int:
    match = _SIZE.fullmatch(text.lower().replace("_", ""))
    size = match and int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " "))
    if not size:
        raise typer.BadParameter(f"{text!r} is not a size above zero, such as 500000, 200MB or 2GiB.")
    return size


def _earlier_vocabulary(path: Path) -> str | None:
    """The fingerprint of the vocabulary in this file, if it holds one."""
    with suppress(InputError, OSError):
        return read_vocabulary(path).fingerprint if path.is_file() else None
    return None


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
    reading: CorpusFlags,
    force: ForceFlag = False,
    if_changed: IfChangedFlag = False,
    as_json: JsonFlag = False,
    threads: ThreadsOption = None,
    quiet: QuietFlag = False,
) -> None:
    """Learn a vocabulary from documents or conversations.

    If the output already holds the very vocabulary that they give, it is left as it is.
    """
    if chars and reserve:
        raise InputError("a character vocabulary has no markers. Leave out --reserve or --chars.")
    start = training.reserve(reserve or ())
    size = 0 if chars else training.checked_size(vocab_size, start)
    reading = replace(reading, chat=chat or None, training=True)
    sources, _, files_left_out = find_inputs(inputs, reading)
    if out.is_dir():
        raise InputError(f"{out} is a folder. Name the file to write, such as {out / 'vocab.json'}.")
    earlier = None if force else _earlier_vocabulary(out)
    check_output(out, force=force or earlier is not None, inputs=[source.path for source in sources if source.path])

    vocabulary: Vocabulary
    with rereadable(sources) if max_bytes else nullcontext(sources) as sources:
        total = stored_bytes(sources)
        with output.progress("Reading", total and total * (2 if max_bytes else 1), "B") as advance:
            sample = Sample(Corpus(sources, reading, start, for_model=False), max_bytes, advance)
            if chars:
                vocabulary = learn_characters(sample, vocab_size)
            else:
                pieces = count_pieces(sample, start)
    if not chars:
        with output.progress("Merging", size - start.size, "merges") as advance:
            vocabulary = training.learn_merges(pieces, start, size, advance)
        if vocabulary.size < size:
            output.say(f"Stopped at {vocabulary.size:,} ids, because no other pair occurs twice in this corpus.")
    sample.corpus.tally.warn()
    # A vocab.json has no room for a record of its inputs, but learning is quick and always gives the same result.
    if up_to_date := earlier == vocabulary.fingerprint:
        output.say(f"{out} is up to date: these inputs and settings give the same vocabulary.")
    elif earlier and not if_changed:
        raise InputError(
            f"{out} already exists, and these inputs and settings give another vocabulary. "
            "Choose another output, or pass --restart-if-changed or --force to replace it."
        )
    else:
        with write_whole(out) as file:
            file.write(vocabulary.to_json().encode())
    result = {"output": str(out), "vocab_size": vocabulary.size, "bytes": sample.text_bytes}
    result |= {"files": len(sources), "files_left_out": files_left_out, **sample.corpus.tally.counts()}
    output.show(result | ({"up_to_date": up_to_date} if as_json else {}), as_json)
