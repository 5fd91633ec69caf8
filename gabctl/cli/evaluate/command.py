"""`gabctl eval`"""

import shlex
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gabctl.cli import output
from gabctl.cli.options import DeviceOption, DtypeOption, JsonFlag, QuietFlag, ThreadsOption
from gabctl.cli.options.corpus import corpus_flags
from gabctl.cli.options.model import choose_model
from gabctl.cli.options.sampling import FLAGS
from gabctl.errors import InputError
from gabctl.infer.settings import DEFAULTS, PARALLEL

if TYPE_CHECKING:
    from gabctl.data import Reading
    from gabctl.formats import LoadedModel
    from gabctl.infer.estimates import Ratio
    from gabctl.tokenizer import Message

EXAMPLES = {
    "eval": "gabctl eval notes.txt -m runs/mini --max-bits-per-byte 2.2\n"
    "gabctl eval -m runs/mini -m runs/fast\n"
    "gabctl eval --answers questions.jsonl -m runs/chat"
}


@corpus_flags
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
    stride: Annotated[
        int | None, typer.Option(min=1, help="Tokens from one window to the next. Default: the model's context.")
    ] = None,
    answers: Annotated[
        str | None, typer.Option(metavar="FILE", help="Conversations whose last reply the model must give exactly.")
    ] = None,
    think: Annotated[
        bool | None, typer.Option(help="Think before each of --answers. Default: where the expected one has a trace.")
    ] = None,
    max_tokens: Annotated[int, typer.Option(min=1, help=FLAGS["max_tokens"].help)] = DEFAULTS.max_tokens,
    max_loss: Annotated[float | None, typer.Option(metavar="X", help="Exit with 1 if the loss is above X.")] = None,
    max_bits_per_byte: Annotated[float | None, typer.Option(metavar="X", help="The same for bits per byte.")] = None,
    min_exact_match: Annotated[
        float | None, typer.Option(metavar="X", min=0, max=1, help="Exit with 1 if fewer of --answers are right.")
    ] = None,
    *,
    reading: "Reading",
    dtype: DtypeOption = None,
    device: DeviceOption = "auto",
    threads: ThreadsOption = None,
    as_json: JsonFlag = False,
    quiet: QuietFlag = False,
) -> None:
    """Measure a model's loss on held-out text, or its answers to questions.

    Every score has a standard error. With several models, each one's paired difference from the first has one too.
    """
    from gabctl import ops
    from gabctl.cli.evaluate.report import check_limits, figures_of, print_table
    from gabctl.cli.evaluate.text import data_of_run, score_text
    from gabctl.data import read_conversations
    from gabctl.formats import load_model
    from gabctl.runs.folder import Run

    if min_exact_match is not None and not answers:
        raise InputError("--min-exact-match has nothing to check. Add --answers FILE.")
    for source in data or ():
        if source.lower().endswith((".safetensors", ".weights")) or (Run(Path(source)).exists() and not models):
            raise InputError(f"{source} is a model, not data. Name it with -m: gabctl eval -m {shlex.quote(source)}")
    names: list[str | None] = [*models] if models else [None]
    paths = [choose_model(name) for name in names]
    if not data and (not answers or max_loss is not None or max_bits_per_byte is not None):
        data = data_of_run(paths[0])
    if len(paths) > 1 and any(source == "-" or Path(source).is_fifo() for source in data or ()):
        raise InputError("a pipe can be read only once, and there are several models. Save the data to a file.")
    reading = replace(reading, chat=chat)
    questions = list(read_conversations([answers], reading)) if answers else []
    ops.use_device(device)

    results: list[dict[str, Any]] = []
    first: dict[str, Ratio] = {}
    first_vocabulary = ""
    for name, path in zip(names, paths, strict=True):
        model = load_model(path, dtype)
        ratios = score_text(model, data, reading, stride) if data else {}
        if answers:
            ratios["exact_match"] = _score_answers(model, questions, max_tokens, think)
        if results and model.vocabulary.fingerprint != first_vocabulary:
            comparable = {key: ratio for key, ratio in first.items() if key != "loss"}  # its tokens are other tokens
        else:
            comparable = first
        results.append({"model": name or str(path)} | figures_of(ratios, comparable))
        if len(results) == 1:
            first, first_vocabulary = ratios, model.vocabulary.fingerprint
        if as_json:
            output.print_json(results[-1])
        del model
    if not as_json:
        print_table(results)
    for result in results:
        check_limits(result, {"loss": max_loss, "bits_per_byte": max_bits_per_byte, "exact_match": min_exact_match})


def _score_answers(
    model: "LoadedModel", questions: list[list["Message"]], max_tokens: int, think: bool | None
) -> "Ratio":
    from gabctl.infer.answers import score_answers
    from gabctl.infer.conversation import require_chat
    from gabctl.infer.engine import Engine

    require_chat(model.vocabulary, model.path, "Leave out --answers.")
    engine = Engine(model.transformer, model.vocabulary, PARALLEL)
    with output.progress("Answering", len(questions), "questions") as advance:
        return score_answers(engine, questions, max_tokens, think=think, advance=advance)
