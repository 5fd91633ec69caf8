"""`gabctl eval`"""

import shlex
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from gabctl.cli import output
from gabctl.cli.options import DeviceOption, DtypeOption, ForceFlag, JsonFlag, QuietFlag, ThreadsOption
from gabctl.cli.options.constraints import constraint_flags
from gabctl.cli.options.corpus import CorpusFlags, corpus_flags
from gabctl.cli.options.model import choose_model
from gabctl.errors import InputError
from gabctl.files import check_output
from gabctl.infer.answers.matching import Match
from gabctl.infer.settings import DEFAULTS
lazy from gabctl import ops
lazy from gabctl.cli.evaluate.comparing import measure_models
lazy from gabctl.cli.evaluate.pairs import preferred
lazy from gabctl.cli.evaluate.questions import Quiz, write_examples
lazy from gabctl.cli.evaluate.report import check_limits, print_results
lazy from gabctl.cli.evaluate.text import Text
lazy from gabctl.cli.evaluate.training_data import held_out_by_run
lazy from gabctl.runs.folder import Run

EXAMPLES = {
    "eval": "gabctl eval notes.txt -m runs/mini --max-bits-per-byte 2.2\n"
    "gabctl eval -m runs/mini -m runs/fast\n"
    "gabctl eval --answers questions.jsonl -m runs/chat --examples answers.jsonl"
}


@corpus_flags
@constraint_flags
def evaluate(
    data: Annotated[
        list[str] | None,
        typer.Argument(help="Shard folders, or anything that shard reads. Default: a run's held-out split."),
    ] = None,
    models: Annotated[
        list[str] | None,
        typer.Option("--model", "-m", metavar="MODEL", help="A model. Repeat it to compare others with the first."),
    ] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Read conversations, and score only the replies.")] = False,
    window: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="Tokens that the model sees at once. Default: its context, up to 4,096."),
    ] = None,
    stride: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Tokens from one window to the next. Default: the window.")
    ] = None,
    answers: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Questions or conversations whose last reply the model must give."),
    ] = None,
    pairs: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Chosen and rejected replies, of which the chosen should be the likelier."),
    ] = None,
    match: Annotated[
        Match | None,
        typer.Option(help="When an answer is right. Default: exact, with a second score for numbers or JSON."),
    ] = None,
    examples: Annotated[
        Path | None, typer.Option(metavar="OUT.jsonl", help="Write every question with its answer and its mark.")
    ] = None,
    think: Annotated[
        bool | None, typer.Option(help="Think before each of --answers. Default: where the expected one has a trace.")
    ] = None,
    max_tokens: Annotated[
        int, typer.Option(min=1, help="The most tokens in an answer, trace included.")
    ] = DEFAULTS.max_tokens,
    max_loss: Annotated[float | None, typer.Option(metavar="X", help="Exit with 1 if the loss is above X.")] = None,
    max_bits_per_byte: Annotated[float | None, typer.Option(metavar="X", help="The same for bits per byte.")] = None,
    min_exact_match: Annotated[
        float | None, typer.Option(metavar="X", min=0, max=1, help="Exit with 1 if fewer of --answers are right.")
    ] = None,
    *,
    constraint: dict[str, Any],
    reading: CorpusFlags,
    dtype: DtypeOption = None,
    device: DeviceOption = "auto",
    threads: ThreadsOption = None,
    force: ForceFlag = False,
    as_json: JsonFlag = False,
    quiet: QuietFlag = False,
) -> None:
    """Measure a model's loss on held-out text, its answers to questions, or which replies it prefers.

    Every score has a standard error. With several models, each one's paired difference from the first has one too,
    and on DATA each has its KL divergence from the first.
    """
    for flag, value in (
        {"min-exact-match": min_exact_match, "match": match, "examples": examples} | constraint
    ).items():
        if value is not None and not answers:
            raise InputError(f"--{flag} has no answers to go with. Add --answers FILE.")
    _check_data([*(data or []), *filter(None, [pairs])], models or [])
    named = [(name, choose_model(name)) for name in models] if models else [(str(path := choose_model(None)), path)]
    if examples:
        inputs = [*map(Path, [answers or "", pairs or "", *(data or ())]), *(file for _, file in named)]
        check_output(examples, force=force, inputs=inputs)
    scores_text = data or not (answers or pairs) or max_loss is not None or max_bits_per_byte is not None
    quiz = Quiz(answers, reading, match, {"max_tokens": max_tokens} | constraint, think) if answers else None
    ops.use_device(device)
    text = None
    if scores_text:
        text = Text(data or held_out_by_run(named[0][1]), replace(reading, chat=chat), window, stride)
    with text or nullcontext():
        results, marks = measure_models(named, dtype, text, quiz, partial(preferred, pairs, reading) if pairs else None)

    if examples:
        write_examples(examples, [(name, marked) for (name, _), marked in zip(named, marks, strict=True)])
    if as_json:
        for result in results:
            output.print_json(result)
    else:
        print_results(results)
    for result in results:
        check_limits(result, {"loss": max_loss, "bits_per_byte": max_bits_per_byte, "exact_match": min_exact_match})


def _check_data(data: list[str], models: list[str]) -> None:
    for source in data:
        if source.lower().endswith((".safetensors", ".weights")) or (Run(Path(source)).exists() and not models):
            raise InputError(f"{source} is a model, not data. Name it with -m: gabctl eval -m {shlex.quote(source)}")
        if len(models) > 1 and (source == "-" or Path(source).is_fifo()):
            raise InputError("a pipe can be read only once, and there are several models. Save the data to a file.")
