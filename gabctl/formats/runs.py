"""What the rest of gabctl reads from a training run's folder."""

import re
import tomllib
from pathlib import Path
from typing import Any

from gabctl.errors import InputError

MODEL_FILE = "model.safetensors"
_ABSOLUTE_FOLDERS = re.compile(r'(?<=")/(?:[^"\\\n]|\\.)*/')


def is_run(folder: Path) -> bool:
    return (folder / "recipe.toml").is_file()


def checkpoints(run: Path) -> list[Path]:
    """The run's checkpoint folders, oldest first."""
    folders = [path for path in (run / "checkpoints").glob("step-*") if re.fullmatch(r"step-[0-9]+", path.name)]
    return sorted(folders, key=lambda folder: int(folder.name.removeprefix("step-")))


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


def shareable_recipe(run: Path) -> str:
    """The recipe as it may travel with a model: paths keep only their last name."""
    return _ABSOLUTE_FOLDERS.sub("", _recipe_text(run))
