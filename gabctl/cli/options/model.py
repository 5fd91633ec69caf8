"""A command's MODEL argument, with what only a command can add: download progress, and a question on a terminal."""

import sys
from pathlib import Path

import typer

from gabctl.cli import output
lazy from gabctl.formats import LoadedModel, NoModelError, find_model, load_model
lazy from gabctl.formats.sources.hub import GAB_1B_REPOSITORY
lazy from gabctl.ops import Dtype


def choose_model(name: str | None) -> Path:
    """The weights file of the model named, or of the nearest one."""
    try:
        return find_model(name, output.progress)
    except NoModelError:
        question = f"There is no model here. Download Gab 1B ({GAB_1B_REPOSITORY}, 4.1 GB)?"
        if not (sys.stdin.isatty() and sys.stderr.isatty() and typer.confirm(question, err=True)):
            raise
    return find_model(GAB_1B_REPOSITORY, output.progress)


def open_model(name: str | None, dtype: Dtype | None = None) -> LoadedModel:
    """The model named, or the nearest one, ready to run."""
    return load_model(choose_model(name), dtype)
