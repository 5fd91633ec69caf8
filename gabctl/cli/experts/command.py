"""`gabctl experts`: show, grow and prune."""

import shlex
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from gabctl.cli import output
from gabctl.cli.options import DeviceOption, ForceFlag, JsonFlag, QuietFlag, ThreadsOption
from gabctl.cli.options.corpus import CorpusFlags, corpus_flags
from gabctl.cli.options.model import choose_model
from gabctl.errors import InputError
from gabctl.files import check_output
lazy from gabctl import ops
lazy from gabctl.cli.experts.report import print_usages, usage_fields, warn_if_few
lazy from gabctl.data import Reading
lazy from gabctl.experts import grow as growing
lazy from gabctl.experts import prune as pruning
lazy from gabctl.experts.observing import observe, require_mixture
lazy from gabctl.experts.page import write_page
lazy from gabctl.experts.passages import Sample, sample_passages
lazy from gabctl.experts.saving import Destination
lazy from gabctl.experts.usage import telling_block, usage_of
lazy from gabctl.formats import ModelFile, open_model_file
lazy from gabctl.formats.reader import own_vocabulary
lazy from gabctl.model import ModelConfig, count_parameters

_SHOW = "gabctl experts show runs/mini story.txt program.py -o experts.html"
_GROW = "gabctl experts grow HuggingFaceTB/SmolLM2-135M grown.safetensors --experts 8"
_PRUNE = "gabctl experts prune runs/mini small.safetensors --experts 6 --data notes/"
EXAMPLES = {"experts": "\n".join([_SHOW, _GROW, _PRUNE])}

_MODEL_HELP = "A weights file, model folder, run or Hub name."
_DATA_HELP = "Files, folders or shards. May be repeated."
Source = Annotated[str, typer.Argument(metavar="SRC", help=_MODEL_HELP)]
Output = Annotated[Path, typer.Argument(metavar="DST", help="A .safetensors file.")]
ChatFlag = Annotated[bool, typer.Option("--chat", help="Read DATA as conversations.")]
TokensOption = Annotated[
    int, typer.Option(metavar="N", min=16, max=2**18, help="How many tokens to take, from all over a longer text.")
]

experts = typer.Typer(help="Show, grow and prune mixtures of experts.", no_args_is_help=True, rich_markup_mode=None)


def _sample(data: list[str], reading: Reading, model: ModelFile, tokens: int, advice: str = "") -> Sample:
    sample = sample_passages(data, reading, model, tokens)
    if sample.tokens_left_out:
        output.say(f"A sample stands for {', '.join(data)}, and leaves out {sample.tokens_left_out:,} tokens.{advice}")
    return sample


def _report(path: Path, config: ModelConfig, written: bool, more: dict[str, Any], as_json: bool, then: str) -> None:
    sizes = {"parameters": count_parameters(config), "active_parameters": count_parameters(config, active=True)}
    result = {"path": str(path), "experts": config.experts, **sizes, "bytes": path.stat().st_size, **more}
    output.show(result | {"written": written if as_json else None}, as_json)
    output.say(then if written else f"{path} already holds the same tensors, so nothing was written.")


@experts.command(epilog=f"\b\nExample:\n  {_SHOW}")
@corpus_flags
def show(
    model: Annotated[str, typer.Argument(metavar="MODEL", help=_MODEL_HELP)],
    data: Annotated[
        list[str], typer.Argument(metavar="DATA...", help="A file, folder, quoted glob or shards. Give two to compare.")
    ],
    page: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE.html", help="Write the text, coloured by expert.")
    ] = None,
    block: Annotated[
        int | None,
        typer.Option(metavar="N", min=0, help="List this block's favoured tokens. Default: the most telling."),
    ] = None,
    tokens: TokensOption = 4096,
    chat: ChatFlag = False,
    *,
    reading: CorpusFlags,
    device: DeviceOption = "auto",
    threads: ThreadsOption = None,
    force: ForceFlag = False,
    as_json: JsonFlag = False,
    quiet: QuietFlag = False,
) -> None:
    """Show each expert's load on a text, and the tokens that it favours."""
    if len(data) > 2:
        raise InputError(f"{len(data)} texts are given, and two can be compared. Name a folder, or quote the glob.")
    file = open_model_file(choose_model(model))
    require_mixture(file)
    if block is not None and block >= file.config.layers:
        raise InputError(f"the model has no block {block}. Set --block from 0 to {file.config.layers - 1}.")
    if page:
        if page.suffix.lower() not in (".html", ".htm") or page.is_dir():
            raise InputError(f"{page} must be a file that ends in .html. For the numbers, pass --json.")
        check_output(page, force=force, inputs=[*file.files, *map(Path, data)])
    samples = [_sample([name], replace(reading, chat=chat), file, tokens, " --tokens takes more.") for name in data]
    ops.use_device(device)
    stored, vocabulary = file.stored(), own_vocabulary(file)
    usages = [
        usage_of(name, observe(stored, sample.passages, output.progress), vocabulary)
        for name, sample in zip(data, samples, strict=True)
    ]
    block = telling_block(usages) if block is None else block
    if page:
        write_page(page, model, usages, block, vocabulary)
    for usage in usages:
        warn_if_few(usage.name, usage.observation)
    if as_json:
        for usage, sample in zip(usages, samples, strict=True):
            output.print_json(usage_fields(usage, usages[0]) | {"tokens_left_out": sample.tokens_left_out})
    else:
        print_usages(usages, block)
    if page:
        output.say(f"Wrote {page}.")


@experts.command(epilog=f"\b\nExample:\n  {_GROW}")
@corpus_flags
def grow(
    source: Source,
    destination: Output,
    count: Annotated[
        int, typer.Option("--experts", metavar="N", min=2, max=1024, help="Experts in each block: an even number.")
    ],
    data: Annotated[
        list[str] | None,
        typer.Option("--data", metavar="DATA", help=f"Text to fit the routers to. {_DATA_HELP} Default: its own."),
    ] = None,
    chat: ChatFlag = False,
    *,
    reading: CorpusFlags,
    device: DeviceOption = "auto",
    threads: ThreadsOption = None,
    force: ForceFlag = False,
    as_json: JsonFlag = False,
    quiet: QuietFlag = False,
) -> None:
    """Turn a dense model into a mixture with the same outputs and the same compute for each token."""
    file, reading = open_model_file(choose_model(source)), replace(reading, chat=chat)
    config = growing.grown_config(file.config, count)
    if not data and reading != Reading():
        raise InputError("--chat and the flags for fields and folders say how to read DATA. Add --data DATA.")
    target = Destination(destination, file, config, data or [], force=force)
    sample = _sample(data, reading, file, growing.FITTING_TOKENS) if data else None
    ops.use_device(device)
    stored = file.stored()
    passages = sample.passages if sample else growing.own_samples(stored, output.progress)
    grown = growing.grow(stored, count, passages, output.progress)
    # Halving a matrix cuts through its groups of codes, so only float32 holds a quantised or float16 one exactly.
    written = target.write(grown, None if stored.dtype == "bf16" else "f32", output.progress)
    then = f"Its experts part as it trains: gabctl pretrain --from {shlex.quote(str(destination))} --data DATA"
    _report(destination, config, written, {"tokens_left_out": sample and sample.tokens_left_out}, as_json, then)


@experts.command(epilog=f"\b\nExample:\n  {_PRUNE}")
@corpus_flags
def prune(
    source: Source,
    destination: Output,
    count: Annotated[int, typer.Option("--experts", metavar="N", help="Experts to keep in each block.")],
    data: Annotated[list[str], typer.Option("--data", metavar="DATA", help=f"Text of your kind. {_DATA_HELP}")],
    tokens: TokensOption = 16_384,
    chat: ChatFlag = False,
    *,
    reading: CorpusFlags,
    device: DeviceOption = "auto",
    threads: ThreadsOption = None,
    force: ForceFlag = False,
    as_json: JsonFlag = False,
    quiet: QuietFlag = False,
) -> None:
    """Keep the experts that your text needs, and measure what that costs on a held-out fifth of it."""
    file = open_model_file(choose_model(source))
    require_mixture(file)
    config = pruning.pruned_config(file.config, count)
    target = Destination(destination, file, config, data, force=force)
    sample = _sample(data, replace(reading, chat=chat), file, tokens, " --tokens takes more.")
    ops.use_device(device)
    pruned, kept, observation, cost = pruning.prune(file.stored(), count, sample.passages, output.progress)
    warn_if_few(", ".join(data), observation)
    written = target.write(pruned, None, output.progress)
    difference, error = cost.second.loss.minus(cost.first.loss)
    result = {
        "tokens": len(observation.ids),
        "tokens_left_out": sample.tokens_left_out,
        "tokens_scored": int(cost.kl.counts.sum()),
        "loss_before": cost.first.loss.value,
        "loss": cost.second.loss.value,
        "loss_difference": difference,
        "loss_difference_standard_error": error if error >= 0 else None,
        "kl": cost.kl.value,
        "top_agreement": cost.top_agreement.value,
        "kept": kept.tolist() if as_json else None,
    }
    training = "pretrain" if sample.passages[0].scored is None else "finetune"
    heal = shlex.join(["gabctl", training, "--from", str(destination), "--teacher", source, "--data", "DATA"])
    _report(destination, config, written, result, as_json, f"A short run heals it: {heal}")
