from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gabctl.cli import output
from gabctl.cli.options import ForceFlag, JsonFlag, QuietFlag, ThreadsOption
from gabctl.cli.options.corpus import InputsArgument, VocabularyOption, corpus_flags
from gabctl.errors import InputError

if TYPE_CHECKING:
    from gabctl.data import Reading

EXAMPLES = {
    "shard": "gabctl shard corpus/ -v vocab.json -o data/pretrain\n"
    "gabctl shard chats.jsonl --chat -v vocab.json -o data/chat"
}

_VAL_FRACTION = 0.01


@corpus_flags
def shard(
    inputs: InputsArgument,
    vocab: VocabularyOption,
    out: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="The shard folder to write.")],
    chat: Annotated[bool, typer.Option("--chat", help="Read conversations, and score only the replies.")] = False,
    val_fraction: Annotated[
        float | None, typer.Option(metavar="F", help=f"The share to hold out; 0 for none. Default: {_VAL_FRACTION}.")
    ] = None,
    val: Annotated[
        list[str] | None, typer.Option(metavar="INPUT", help="Hold this out, in place of a share. May be repeated.")
    ] = None,
    *,
    reading: "Reading",
    force: ForceFlag = False,
    as_json: JsonFlag = False,
    threads: ThreadsOption = None,
    quiet: QuietFlag = False,
) -> None:
    """Tokenize a corpus into Arrow shards, with a held-out split. Run it again to resume."""
    from gabctl.data.corpus.pipeline import stored_bytes
    from gabctl.data.corpus.sources import find_sources
    from gabctl.data.shards.writer import ShardPlan, write_shards
    from gabctl.formats import find_vocabulary

    if val and val_fraction is not None:
        raise InputError("--val and --val-fraction both choose the held-out split. Give one of them.")
    fraction = _VAL_FRACTION if val_fraction is None else val_fraction
    if not 0 <= fraction < 1:
        raise InputError(f"--val-fraction is {fraction:g}, but must be at least 0 and below 1. For 5%, give 0.05.")
    reading = replace(reading, chat=chat)
    vocabulary = find_vocabulary(vocab, output.progress)
    plan = ShardPlan(find_sources(inputs), vocabulary, reading, 0 if val else fraction, find_sources(val or ()))
    with output.progress("Sharding", stored_bytes(plan.sources), "B") as advance:
        manifest = write_shards(plan, out, force=force, advance=advance)
    output.show({"output": str(out), **manifest.counts()}, as_json)
