"""The shards that a model's run was trained on: what it held out, and which questions it saw."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from gabctl.cli import output
from gabctl.data import Shards, open_shards, seen_questions
from gabctl.errors import InputError
from gabctl.runs.folder import Run


class HeldOut(NamedTuple):
    folders: list[str]
    shares: list[float]
    window: int | None  # the context that training measured `val_loss` at


def _unchanged_shards(run: Run) -> list[Shards]:
    if missing := [folder for folder in run.data() if not folder.exists()]:
        raise InputError(f"{missing[0]}, which {run.folder} was trained on, is gone")
    opened = [open_shards(folder) for folder in run.data()]
    for shards in opened:
        if run.identity_file.exists() and shards.fingerprint not in run.identity().data:
            raise InputError(f"{shards.path} has changed since {run.folder} was trained on it")
    return opened


def held_out_by_run(model: Path) -> HeldOut:
    if (run := Run.of(model)) is None:
        raise InputError(f"{model} is not in a run, so it has no held-out split. Name the data: gabctl eval DATA")
    if not run.has_shards():
        raise InputError(f"{run.folder} was trained on pairs or questions. Name DATA, --pairs or --answers to score.")
    try:
        opened = _unchanged_shards(run)
    except InputError as error:
        raise InputError(
            f"{str(error).rstrip('.')}. Another split may hold training text. Name the data to score: gabctl eval DATA"
        ) from None
    # Training scores each conversation on its own, so for those a longer window changes nothing but cuts fewer.
    window = None if opened[0].chat else (run.metrics.latest() or {}).get("context")
    return HeldOut([str(shards.path) for shards in opened], list(run.data().values()), window)


def seen_in_training(model: Path, questions: Sequence[str]) -> list[bool] | None:
    """For each question, whether the model's run trained on it. None if that cannot be told."""
    if (run := Run.of(model)) is None or not run.has_shards():
        return None
    try:
        found = [seen_questions(shards, questions) for shards in _unchanged_shards(run)]
    except InputError as error:
        output.warn(f"which questions were trained on cannot be told: {str(error).rstrip('.')}.")
        return None
    return [any(in_folders) for in_folders in zip(*found, strict=True)]
