from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

import typer

from gabctl.cli import output
from gabctl.cli.options import ForceFlag, JsonFlag, QuietFlag, ThreadsOption
from gabctl.cli.options.corpus import CorpusFlags, InputsArgument, VocabularyOption, corpus_flags
from gabctl.errors import InputError
lazy from gabctl.data.corpus.inputs import find_inputs
lazy from gabctl.data.shards.plan import ShardPlan
lazy from gabctl.data.shards.prepare import update_shards
lazy from gabctl.formats import find_vocabulary

EXAMPLES = {
    "shard": "gabctl shard corpus/ -v vocab.json -o data/pretrain\n"
    "gabctl shard chats.jsonl --chat -v vocab.json -o data/chat"
}

IfChangedFlag = Annotated[
    bool, typer.Option("--restart-if-changed", help="As --force, but only if the inputs or settings have changed.")
]


@corpus_flags
def shard(
    inputs: InputsArgument,
    vocab: VocabularyOption,
    out: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="The shard folder to write.")],
    chat: Annotated[bool, typer.Option("--chat", help="Read conversations, and score only the replies.")] = False,
    val_fraction: Annotated[
        float | None,
        typer.Option(
            metavar="F", help="The share to hold out; 0 for none. Default: 0.01, or up to 0.1 of few conversations."
        ),
    ] = None,
    val: Annotated[
        list[str] | None, typer.Option(metavar="INPUT", help="Hold this out, in place of a share. May be repeated.")
    ] = None,
    *,
    reading: CorpusFlags,
    force: ForceFlag = False,
    if_changed: IfChangedFlag = False,
    as_json: JsonFlag = False,
    threads: ThreadsOption = None,
    quiet: QuietFlag = False,
) -> None:
    """Tokenize a corpus into Arrow shards, with a held-out split.

    Run it again to resume. If the inputs and settings have not changed, it has nothing to do.
    """
    if val and val_fraction is not None:
        raise InputError("--val and --val-fraction both choose the held-out split. Give one of them.")
    if val_fraction is not None and not 0 <= val_fraction < 1:
        raise InputError(f"--val-fraction is {val_fraction:g}, but must be at least 0 and below 1. For 5%, give 0.05.")
    reading = replace(reading, chat=chat)
    vocabulary = find_vocabulary(vocab, output.progress)
    found = find_inputs(inputs, reading, val or ())
    plan = ShardPlan(found.sources, vocabulary, reading, val_fraction, found.val_sources)
    replacing: Literal["always", "stale", "never"] = "always" if force else "stale" if if_changed else "never"
    manifest, up_to_date = update_shards(plan, out, replacing, output.progress)
    files = {"files": len(plan.all_sources), "files_left_out": found.left_out}
    output.show(
        {"output": str(out), **files, **manifest.counts()} | ({"up_to_date": up_to_date} if as_json else {}), as_json
    )
