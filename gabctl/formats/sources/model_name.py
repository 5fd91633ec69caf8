"""From a MODEL argument, or the lack of one, to a weights file."""

import logging
import os
from pathlib import Path

from gabctl.errors import InputError
from gabctl.formats.families import read_config
from gabctl.formats.registry import MODEL_SUFFIXES, format_of, refuse_export
from gabctl.formats.sources import hub
from gabctl.formats.sources.folder import choose_weights
from gabctl.progress import ShowProgress, no_progress
from gabctl.runs.folder import Run

log = logging.getLogger(__name__)

_RUNS = Path("runs")


class NoModelError(InputError):
    """No model was named, and none is at hand."""


def _in_folder(folder: Path) -> Path | None:
    if Run(folder).exists() and (model := Run(folder).model_file()):
        return model
    return choose_weights(
        (path.name for path in folder.iterdir() if path.is_file()), folder.absolute(), folder.joinpath
    )


def is_hub_name(name: str | Path) -> bool:
    """Whether to ask the Hub. What looks like a mistyped path is never sent there."""
    if not (isinstance(name, str) and hub.NAME.fullmatch(name)):
        return False
    path = Path(name.partition(":")[0])
    is_local = Path(path.parts[0]).exists() or path.parts[0] in (_RUNS.name, "data")
    return not (is_local or format_of(path) or path.suffix.lower() == ".json")


def _named(name: str | Path, progress: ShowProgress) -> Path:
    if is_hub_name(name):
        return hub.fetch(str(name), progress)
    path = Path(name)
    if not path.exists():
        raise InputError(
            f"{name} does not exist. Name a weights file, a model folder, a run, or a Hub repository as "
            "OWNER/NAME or OWNER/NAME:FILE."
        )
    if not Run(path).exists():
        refuse_export(path)
    if not path.is_dir():
        return path
    if model := _in_folder(path):
        return model
    if Run(path).exists():
        raise InputError(f"the run {path} has not saved a checkpoint yet. Let it train for longer.")
    if (path / "config.json").exists():
        read_config(path / "config.json")  # another architecture is the likelier cause
    raise InputError(f"{path} holds no model file ({MODEL_SUFFIXES}). Check the path.")


def _newest_run() -> Path | None:
    models = (Run(run).model_file() for run in _RUNS.glob("[!.]*/"))
    return max(filter(None, models), key=lambda model: model.stat().st_mtime_ns, default=None)


def _default(progress: ShowProgress) -> tuple[Path, str]:
    if name := os.environ.get("GABCTL_MODEL"):
        try:
            return _named(name, progress), "from GABCTL_MODEL"
        except InputError as error:
            raise InputError(f"GABCTL_MODEL: {error}") from None
    if path := _in_folder(Path()):
        return path, "in this folder"
    if path := _newest_run():
        return path, "from the newest run"
    if path := hub.cached(hub.GAB_1B_REPOSITORY):
        return path, "Gab 1B in the Hub's cache"
    raise NoModelError(
        "no model was named, and there is none in this folder or under runs/.\n"
        f"Pass -m PATH, set GABCTL_MODEL, download Gab 1B with -m {hub.GAB_1B_REPOSITORY}, "
        "or train a small one with `gabctl demo`."
    )


def find_model(name: str | Path | None = None, progress: ShowProgress = no_progress) -> Path:
    """The weights file of a file, folder, run or Hub repository; without a name, of the nearest model."""
    if name == "":
        raise InputError("the model's name is empty. Name a model, or leave the option out.")
    if name is not None:
        return _named(name, progress)
    path, reason = _default(progress)
    log.info(f"Using {path} ({reason}).")
    return path
