"""What the rest of gabctl reads from a training run's folder."""

import re
import tomllib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from gabctl.errors import InputError

MODEL_FILE = "model.safetensors"


def is_run(folder: Path) -> bool:
    return (folder / "recipe.toml").is_file()


def checkpoints(run: Path) -> list[Path]:
    """The run's checkpoint folders, oldest first."""
    folders = [path for path in (run / "checkpoints").glob("step-*") if re.fullmatch(r"step-[0-9]+", path.name)]
    return sorted(folders, key=_step)


def _step(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def run_model(run: Path) -> Path | None:
    """The final model or, while there is none, the newest checkpoint's."""
    candidates = (folder / MODEL_FILE for folder in (run, *reversed(checkpoints(run))))
    return next((path for path in candidates if path.is_file()), None)


def run_of(model: Path) -> Path | None:
    """The run whose final model or checkpoint this file is."""
    folder = model.absolute().parent
    if folder.parent.name == "checkpoints" and folder in checkpoints(folder.parent.parent):
        folder = folder.parent.parent
    return folder if model.name == MODEL_FILE and is_run(folder) else None


def recipe_text(run: Path) -> str:
    return (run / "recipe.toml").read_text("utf-8-sig", "replace")


def run_recipe(run: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(recipe_text(run))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{run / 'recipe.toml'} is not valid TOML ({error}). Undo the last edit to it.") from None


def run_data(run: Path) -> list[Path]:
    """The shard folders that a run was trained on."""
    match run_recipe(run).get("data"):
        case {"mix": dict(mix)} if mix:
            return [Path(path) for path in mix]
        case {"path": str(path)}:
            return [Path(path)]
    raise InputError(f"{run / 'recipe.toml'} names no data. Give the data on the command line.")


class _Evaluation(msgspec.Struct):
    step: int
    tokens: int
    val_loss: float


def _evaluations(run: Path) -> Iterator[_Evaluation]:
    with suppress(FileNotFoundError), (run / "metrics.jsonl").open("rb") as file:
        for line in file:
            if b'"val_loss"' in line:
                with suppress(ValueError, RecursionError, msgspec.DecodeError):  # unfinished, or not a finite loss
                    yield msgspec.json.decode(line, type=_Evaluation)


def scores(run: Path, folder: Path) -> dict[str, int | float]:
    """What was measured on the very weights in `folder`."""
    measured = list(_evaluations(run))
    if folder != run:
        measured = [evaluation for evaluation in measured if evaluation.step == _step(folder)]
    else:
        match run_recipe(run):
            case {"train": {"keep_best": True}} if measured:
                measured = [min(measured, key=lambda evaluation: evaluation.val_loss)]
    return msgspec.structs.asdict(measured[-1]) if measured else {}
