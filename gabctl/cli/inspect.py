"""`gabctl inspect`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from gabctl.cli import output
from gabctl.cli.options import JsonFlag, QuietFlag
from gabctl.cli.options.model import choose_model
from gabctl.errors import InputError
from gabctl.runs.folder import Run
from gabctl.runs.metrics import figures
lazy from gabctl import data, formats
lazy from gabctl.data import describe_vocabulary
lazy from gabctl.formats import MODEL_SUFFIXES
lazy from gabctl.tokenizer import read_vocabulary

EXAMPLES = {"inspect": "gabctl inspect gab1b.weights\ngabctl inspect data/chat --json"}
_RECENT = "reward", "gradient_norm", "dropped"  # shown as means over a run's last steps


def _model_lines(model: dict[str, Any]) -> dict[str, Any]:
    """The description in fewer lines, for people."""

    def size(name: str) -> str:
        return output.scaled(model[name], "B")

    experts = f"{model['experts']} experts of {model['hidden']:,}, {model['experts_per_token']} per token"
    grouped = f", {model['kv_heads']} key-value heads" if model["kv_heads"] != model["heads"] else ""
    known = model["vocabulary_size"]
    vocabulary = f"with a vocabulary of {known:,} ({model['vocabulary_fingerprint']})" if known else "no vocabulary"
    cache = f"{size('cache_bytes')} of cache for {model['cache_tokens']:,} tokens"
    others = {dtype: amount for dtype, amount in model["memory_bytes_by_dtype"].items() if dtype != model["dtype"]}
    return {
        "model": model["path"],
        "format": model["format"] + (f", routers {model['router']} their experts" if model["router"] else ""),
        "family": model["family"],
        "base_model": model["base_model"],
        "licence": model["license"],
        "shape": f"{model['layers']} layers, hidden size {model['dim']:,}",
        "attention": f"{model['heads']} heads of {model['head_dim']}{grouped}",
        "feed-forward": experts if model["experts"] else f"dense, {model['hidden']:,}",
        "context": model["context"],
        "ids": f"{model['vocab']:,}, {vocabulary}",
        "sampling": ", ".join(f"{name} {value}" for name, value in model["sampling"].items()) or None,
        "precision": model["dtype"] + (", calibrated" if model["calibrated"] else ""),
        "parameters": model["parameters"],
        "active_parameters": model["active_parameters"],
        "memory": f"{size('memory_bytes')}: {size('weight_bytes')} of weights, {cache}",
        "with --dtype": ", ".join(f"{dtype} {output.scaled(amount, 'B')}" for dtype, amount in others.items()),
        **{name: model[name] for name in ("step", "tokens", "val_loss")},
    }


def _inspect_run(run: Run, as_json: bool) -> None:
    path = run.model_file()
    model = formats.describe_model(formats.open_model_file(path)) if path else {}
    latest, finished = run.metrics.latest(), path == run.model
    measured = run.final_metrics() if finished else next(reversed(run.metrics.evaluations()), {})
    state = {
        "kind": "run",
        "path": str(run.folder),
        "finished": finished,
        **{name: latest.get(name) for name in ("step", "tokens")},
        "loss": figures(latest).get("loss"),
        "val_loss": None,
        **{name: value for name, value in figures(measured).items() if name.startswith("val_")},
        **{name: run.metrics.recent(name) for name in _RECENT},
        "checkpoints": len(run.checkpoints()),
    }
    data = [str(path) for path in (run.data() if run.has_shards() else run.setting("data", "files"))]
    warnings = run.metrics.warnings()
    if as_json:
        output.print_json(model | state | {"data": data, "model": model.get("path"), "warnings": warnings})
    else:
        lines = _model_lines(model) if model else {"model": "none saved yet"}
        shown = state | {"finished": "yes" if state["finished"] else "no", "data": ", ".join(data)}
        shown["dropped"] = None if state["dropped"] is None else f"{state['dropped']:.1%} of the assignments"
        output.show(shown | {name: line for name, line in lines.items() if name not in shown}, as_json)
        for text in warnings.values():
            output.warn(text)


def _inspect_vocabulary(path: Path, as_json: bool) -> None:
    try:
        vocabulary = read_vocabulary(path)
    except InputError:
        if "vocab" in path.name.lower():
            raise
        raise InputError(
            f"{path} is not something that inspect describes. "
            f"Name a vocab.json, a model ({MODEL_SUFFIXES}), a shard folder or a run."
        ) from None
    output.show({"kind": "vocabulary", **describe_vocabulary(vocabulary)}, as_json)


def inspect(
    path: Annotated[
        str | None,
        typer.Argument(metavar="[PATH]", help="A model, vocab.json, shard folder or run. Default: the nearest model."),
    ] = None,
    as_json: JsonFlag = False,
    quiet: QuietFlag = False,
) -> None:
    """Describe a model, vocabulary, shard folder or run."""
    if path and Run(Path(path)).exists():
        _inspect_run(Run(Path(path)), as_json)
    elif path and data.is_shard_folder(Path(path)):
        output.show({"kind": "shards", **data.describe_shards(data.open_shards(Path(path)))}, as_json)
    elif path and formats.is_vocabulary_file(Path(path)):
        _inspect_vocabulary(Path(path), as_json)
    else:
        try:
            model = formats.describe_model(formats.open_model_file(choose_model(path)))
        except formats.NoModelError:  # its advice is -m, which inspect does not take
            raise InputError(
                "there is no model in this folder or under runs/. "
                "Name a model, vocabulary, shard folder or run, as in `gabctl inspect PATH`. `gabctl demo` makes them."
            ) from None
        output.show(model if as_json else _model_lines(model), as_json)
