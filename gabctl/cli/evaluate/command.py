"""`gabctl eval`"""

import math
import shlex
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gabctl.cli import output
from gabctl.cli.options import DeviceOption, DtypeOption, JsonFlag, QuietFlag, ThreadsOption
from gabctl.cli.options.corpus import FieldOption, RoleOption, SkipBadFlag
from gabctl.cli.options.model import choose_model
from gabctl.cli.options.sampling import PARALLEL, MaxTokensOption
from gabctl.errors import GabError, InputError
from gabctl.infer.settings import DEFAULTS

if TYPE_CHECKING:
    from gabctl.data import Document, Reading
    from gabctl.formats import LoadedModel
    from gabctl.infer.estimates import Ratio
    from gabctl.tokenizer.chat import Message

EXAMPLES = {
    "eval": "gabctl eval notes.txt -m runs/mini --max-bits-per-byte 2.2\n"
    "gabctl eval -m runs/mini -m runs/fast\n"
    "gabctl eval --answers questions.jsonl -m runs/chat"
}
_MEASURES = "loss", "bits_per_byte", "exact_match"
_READ_AHEAD_TOKENS = 1 << 24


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
    max_tokens: MaxTokensOption = DEFAULTS.max_tokens,
    max_loss: Annotated[float | None, typer.Option(metavar="X", help="Exit with 1 if the loss is above X.")] = None,
    max_bits_per_byte: Annotated[float | None, typer.Option(metavar="X", help="The same for bits per byte.")] = None,
    min_exact_match: Annotated[
        float | None, typer.Option(metavar="X", min=0, max=1, help="Exit with 1 if fewer of --answers are right.")
    ] = None,
    field: FieldOption = None,
    roles: RoleOption = None,
    skip_bad: SkipBadFlag = False,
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
    from gabctl.data import Reading, parse_roles, read_conversations
    from gabctl.formats import load_model
    from gabctl.runs.folder import is_run

    if min_exact_match is not None and not answers:
        raise InputError("--min-exact-match has nothing to check. Add --answers FILE.")
    for source in data or ():
        if source.lower().endswith((".safetensors", ".weights")) or (is_run(Path(source)) and not models):
            raise InputError(f"{source} is a model, not data. Name it with -m: gabctl eval -m {shlex.quote(source)}")
    names: list[str | None] = [*models] if models else [None]
    paths = [choose_model(name) for name in names]
    if not data and (not answers or max_loss is not None or max_bits_per_byte is not None):
        data = _data_of_run(paths[0])
    if len(paths) > 1 and any(source == "-" or Path(source).is_fifo() for source in data or ()):
        raise InputError("a pipe can be read only once, and there are several models. Save the data to a file.")
    reading = Reading(chat=chat, field=field, roles=parse_roles(roles), skip_bad=skip_bad)
    questions = list(read_conversations([answers], reading)) if answers else []
    ops.use_device(device)

    results: list[dict[str, Any]] = []
    first: dict[str, Ratio] = {}
    first_vocabulary = ""
    for name, path in zip(names, paths, strict=True):
        model = load_model(path, dtype)
        ratios = _score_text(model, data, reading, stride) if data else {}
        if answers:
            ratios["exact_match"] = _score_answers(model, questions, max_tokens, think)
        if results and model.vocabulary.fingerprint != first_vocabulary:
            comparable = {key: ratio for key, ratio in first.items() if key != "loss"}  # its tokens are other tokens
        else:
            comparable = first
        results.append({"model": name or str(path)} | _figures(ratios, comparable))
        if len(results) == 1:
            first, first_vocabulary = ratios, model.vocabulary.fingerprint
        if as_json:
            output.print_json(results[-1])
        del model
    if not as_json:
        _print_table(results)
    for result in results:
        _check(result, {"loss": max_loss, "bits_per_byte": max_bits_per_byte, "exact_match": min_exact_match})


def _data_of_run(model: Path) -> list[str]:
    from gabctl.data import open_shards
    from gabctl.runs.folder import run_data, run_of
    from gabctl.train.run import Run

    if (run := run_of(model)) is None:
        raise InputError(f"{model} is not in a run, so it has no held-out split. Name the data: gabctl eval DATA")
    folders = run_data(run)
    if missing := [folder for folder in folders if not folder.exists()]:
        raise InputError(f"{missing[0]}, which {run} was trained on, is gone. Name the data: gabctl eval DATA")
    record = Run(run).record() if Run(run).identity.exists() else None
    for folder in folders:
        if record and open_shards(folder).fingerprint not in record[1].data:
            raise InputError(
                f"{folder} has changed since {run} was trained on it, so its held-out split may hold training text. "
                f"To score it anyway, name it: gabctl eval {shlex.quote(str(folder))}"
            )
    return [str(folder) for folder in folders]


def _score_text(model: "LoadedModel", data: list[str], reading: "Reading", stride: int | None) -> dict[str, "Ratio"]:
    from gabctl.data import is_shard_folder, open_shards, read_documents
    from gabctl.infer.scoring import held_out, score_documents, token_sizes

    folders = [open_shards(source) for source in data if is_shard_folder(source)]
    for shards in folders:
        shards.require_vocabulary(model.vocabulary, model.path)
        if reading.chat and not shards.chat:
            raise InputError(f"{shards.path} holds plain text, which has no replies to score. Leave out --chat.")
    if len(folders) == len(data) and not any(shards.val.tokens for shards in folders):
        raise GabError(f"{data[0]} holds nothing out, so there is nothing to score. Name other text: gabctl eval DATA")
    documents: Iterable[Document] = chain.from_iterable(map(held_out, folders))
    total: int | None = sum(shards.val.scored_tokens for shards in folders)
    if files := [source for source in data if not is_shard_folder(source)]:
        documents, total = _counted(chain(documents, read_documents(files, model.vocabulary, reading)))
    sizes = token_sizes(model.vocabulary, markers=not (folders or reading.chat))
    with output.progress("Scoring", total, "tokens") as advance:
        return score_documents(model.transformer, documents, sizes, stride=stride, advance=advance)._asdict()


def _counted(documents: Iterable["Document"]) -> tuple[Iterable["Document"], int | None]:
    """Read ahead, so that the progress bar has a total and a bad record shows before hours of scoring."""
    rest, ahead, tokens, scored = iter(documents), [], 0, 0
    for document in rest:
        ahead.append(document)
        tokens += len(document.ids)
        scored += len(document.ids) - 1 if document.scored is None else int(document.scored.sum())
        if tokens > _READ_AHEAD_TOKENS:
            return chain(ahead, rest), None
    return ahead, scored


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


def _figures(ratios: dict[str, "Ratio"], first: dict[str, "Ratio"]) -> dict[str, Any]:
    figures: dict[str, Any] = {}
    for name, ratio in ratios.items():
        figures[name], figures[f"{name}_standard_error"] = ratio.estimate()
        if name in first:
            figures[f"{name}_difference"], figures[f"{name}_difference_standard_error"] = ratio.minus(first[name])
    if loss := ratios.get("loss"):
        perplexity = math.inf if loss.value > 700 else math.exp(loss.value)
        figures |= {"perplexity": perplexity, "tokens": int(loss.counts.sum())}
    if right := ratios.get("exact_match"):
        figures |= {"correct": int(right.amounts.sum()), "questions": len(right.counts)}
    return figures


def _cell(result: dict[str, Any], key: str) -> str:
    value, error = result.get(key, ""), result.get(f"{key}_standard_error", math.nan)
    if not isinstance(value, float):
        return f"{value:,}" if isinstance(value, int) else output.inert(value)
    style = ".1%" if key.startswith("exact_match") else ",.2f" if key == "perplexity" else ".4f"
    return f"{value:{'+' * key.endswith('difference')}{style}}" + (f" ± {error:{style}}" if error >= 0 else "")


def _print_table(results: list[dict[str, Any]]) -> None:
    """A column for each model."""
    keys = ["model", *(name + ending for name in _MEASURES for ending in ("", "_difference"))]
    keys[5:5] = ["perplexity", "tokens"]
    rows = [
        ["  difference" if key.endswith("difference") else key.replace("_", " "), *(_cell(r, key) for r in results)]
        for key in [*keys, "correct", "questions"]
        if any(key in result for result in results)
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def _check(result: dict[str, Any], limits: dict[str, float | None]) -> None:
    if result.get("tokens") == 0 or result.get("questions") == 0:
        raise GabError("there was nothing to score. Text needs two tokens at least, and a conversation needs a reply.")
    for name, limit in limits.items():
        value, said = result.get(name), f"the {name.replace('_', ' ')} of {result['model']}"
        if value is not None and not math.isfinite(value):
            raise GabError(f"{said} is not finite.")
        if (
            value is not None
            and limit is not None
            and not (value >= limit if name == "exact_match" else value <= limit)
        ):
            raise GabError(
                f"{said} is {value:.4f}, {'below' if name == 'exact_match' else 'above'} the limit of {limit}."
            )
