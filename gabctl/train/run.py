"""A run's folder: its lock, its record of what is being trained, and its metrics."""

import json
import mmap
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any, Literal, TypeAlias, TypeVar

import msgspec
from filelock import FileLock, Timeout

from gabctl.errors import InputError
from gabctl.files import sync_folder, write_whole
from gabctl.train.recipe import read_tables, to_recipe, to_toml
from gabctl.train.settings import VERSION, Recipe

Kind: TypeAlias = Literal["pretrain", "finetune"]
Metrics: TypeAlias = dict[str, Any]
_Stored = TypeVar("_Stored")


class Identity(msgspec.Struct, frozen=True):
    """What a run depends on besides its recipe. Fingerprints let its inputs move, but not change."""

    kind: Kind
    data: tuple[str, ...]
    start: str
    version: int = VERSION


class _Versioned(msgspec.Struct):
    version: int


def read_versioned(path: Path, kind: type[_Stored]) -> _Stored:
    """One of a run's JSON files. A damaged one raises `msgspec.DecodeError`."""
    content = path.read_bytes()
    if (version := msgspec.json.decode(content, type=_Versioned).version) > VERSION:
        raise InputError(f"{path} has version {version}, and this gabctl reads version {VERSION}. Upgrade gabctl.")
    return msgspec.json.decode(content, type=kind)


def default_folder(recipe: str) -> Path:
    """`runs/<recipe name>`, or the run itself for a run's own `recipe.toml`."""
    path = Path(recipe)
    return (
        path.parent if (run := Run(path.parent)).recipe == path and run.identity.exists() else Path("runs", path.stem)
    )


def _parse_metrics(line: bytes) -> Metrics | None:
    with suppress(ValueError, RecursionError):
        metrics = json.loads(line)
        if isinstance(metrics, dict) and isinstance(metrics.get("step"), int):
            return metrics
    return None


class Run:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.model, self.best = folder / "model.safetensors", folder / "checkpoints" / "best.safetensors"
        self.checkpoints, self.metrics = folder / "checkpoints", folder / "metrics.jsonl"
        self.recipe, self.identity = folder / "recipe.toml", folder / "run.json"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system drops the lock when its process ends, however that happens."""
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            held = FileLock(self.folder / ".lock", blocking=False).acquire()
        except Timeout:
            raise InputError(f"another process is training {self.folder}. Stop it, or choose another -o.") from None
        with held:
            yield

    def _entries(self) -> list[Path]:
        """What training wrote. Moved in this order, what stays behind is a sound run at every moment."""
        entries = self.model, self.checkpoints, self.metrics, self.recipe, self.identity
        return [entry for entry in entries if entry.exists()]

    def _has_trained(self) -> bool:
        return (
            self.model.exists()
            or self.checkpoints.exists()
            or (self.metrics.exists() and self.metrics.stat().st_size > 0)
        )

    def record(self) -> tuple[Recipe, Identity] | None:
        """What the folder was started with, or None if nothing has been trained in it."""
        if not self.identity.exists():
            if entries := self._entries():
                raise InputError(
                    f"{self.folder} is not a run, and training would replace its {entries[0].name}. Choose another -o."
                )
            return None
        if not self._has_trained():
            return None
        try:
            return to_recipe(read_tables(self.recipe)), read_versioned(self.identity, Identity)
        except msgspec.DecodeError as error:
            raise InputError(f"{self.identity} is damaged ({error}). Restore it, or pass --restart.") from None

    def write_record(self, recipe: Recipe, identity: Identity) -> None:
        for path, content in (self.identity, msgspec.json.encode(identity)), (self.recipe, to_toml(recipe).encode()):
            with write_whole(path) as file:
                file.write(content)

    def move_aside(self) -> Path | None:
        """Move the run's files into a new folder beside this one. Other files stay."""
        if not (self.identity.exists() and self._has_trained()):
            return None
        folder = self.folder.resolve()
        aside = next(path for n in count(1) if not (path := folder.with_name(f"{folder.name}.old-{n}")).exists())
        aside.mkdir()
        for entry in self._entries():
            shutil.move(entry, aside)
        sync_folder(aside)
        return aside

    def reopen(self, step: int) -> Path:
        """Make a finished run unfinished, and return where its model went."""
        return self.model.replace(self.checkpoints / f"final-{step}.safetensors")

    def remove_partial_files(self) -> None:
        """What a killed process was writing."""
        for path in [*self.folder.glob(".*.partial"), *self.checkpoints.glob(".*.partial")]:
            shutil.rmtree(path) if path.is_dir() else path.unlink()

    def bytes_held(self) -> int:
        paths = self.best, self.metrics, *self.checkpoints.glob("step-*/*")
        return sum(path.stat().st_size for path in paths if path.exists())

    def read_metrics(self) -> Iterator[Metrics]:
        """Every whole line. A run in progress may be halfway through its last."""
        with self.metrics.open("rb") as file:
            yield from filter(None, map(_parse_metrics, file))

    def _metrics_backwards(self) -> Iterator[tuple[int, Metrics]]:
        """Each whole line from the last to the first, after the offset at which it ends."""
        if not self.metrics.exists() or not self.metrics.stat().st_size:
            return
        with self.metrics.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            end = content.rfind(b"\n") + 1
            while end:
                start = content.rfind(b"\n", 0, end - 1) + 1
                if metrics := _parse_metrics(content[start:end]):
                    yield end, metrics
                end = start

    def latest_metrics(self) -> Metrics:
        return next((metrics for _, metrics in self._metrics_backwards()), {})

    def cut_metrics(self, step: int) -> None:
        """Drop the lines from this step on, which are about to be written again."""
        end = next((end for end, metrics in self._metrics_backwards() if metrics["step"] < step), 0)
        self.metrics.touch()
        os.truncate(self.metrics, end)

    def append_metrics(self, metrics: Metrics) -> None:
        with self.metrics.open("ab") as file:
            file.write(msgspec.json.encode(metrics) + b"\n")  # a number that is not finite becomes null

    def sync_metrics(self) -> None:
        with self.metrics.open("ab") as file:
            os.fsync(file.fileno())
