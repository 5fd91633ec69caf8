"""What the rest of gabctl reads from a training run's folder."""

import json
import math
import re
import tomllib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from gabctl.errors import InputError
from gabctl.formats.stored import Provenance

MODEL_FILE = "model.safetensors"
_ABSOLUTE_FOLDERS = re.compile(r'(?<=")/(?:[^"\\\n]|\\.)*/')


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


def _recipe_text(run: Path) -> str:
    return (run / "recipe.toml").read_text("utf-8-sig", "replace")


def run_recipe(run: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(_recipe_text(run))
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


def _metrics(run: Path) -> Iterator[dict[str, Any]]:
    with suppress(FileNotFoundError), (run / "metrics.jsonl").open("rb") as file:
        for line in file:
            with suppress(ValueError, RecursionError):  # a live or killed run's last line may be unfinished
                if isinstance(fields := json.loads(line), dict):
                    yield fields


def run_scores(run: Path, until: float = math.inf) -> dict[str, int | float]:
    """The last `step`, `tokens`, `loss` and `val_loss` that were logged up to a step."""
    scores = {}
    for fields in _metrics(run):
        numbers = {
            name: fields[name]
            for name in ("step", "tokens", "loss", "val_loss")
            if isinstance(fields.get(name), int) or (isinstance(fields.get(name), float) and math.isfinite(fields[name]))
        }
        if numbers.get("step", 0) <= until:
            scores |= numbers
    return scores


def run_provenance(model: Path) -> Provenance | None:
    """The recipe and scores behind a run's model. They travel with it, so paths keep only their last name."""
    run = run_of(model)
    if run is None:
        return None
    folder = model.absolute().parent
    scores = run_scores(run) if folder == run else run_scores(run, _step(folder))
    return Provenance(_ABSOLUTE_FOLDERS.sub("", _recipe_text(run)), scores)
