"""What lies where in a run's folder, and what it says about the run."""

import re
import tomllib
from pathlib import Path
from typing import Any, Literal

import msgspec

from gabctl.errors import InputError, check_version
from gabctl.runs.metrics import Metrics, MetricsLog

VERSION = 3  # from 2 on, a checkpoint may hold adapters alone; from 3 on, there are more kinds and teachers
MODEL_FILE = "model.safetensors"

type Kind = Literal["pretrain", "finetune", "dpo", "grpo"]


class Identity(msgspec.Struct, frozen=True):
    """What a run depends on besides its recipe. Fingerprints let its inputs move, but not change."""

    kind: Kind
    data: tuple[str, ...]
    start: str
    defaulted: tuple[str, ...] | None = None  # the recipe's keys that were worked out; version 1 does not say
    shards: str = ""  # the key of the shards that the run made, if its data came as files
    teacher: str = ""
    version: int = VERSION


class _Versioned(msgspec.Struct):
    version: int


def read_versioned[Stored](path: Path, kind: type[Stored]) -> Stored:
    """One of a run's JSON files. A damaged one raises `msgspec.DecodeError`."""
    content = path.read_bytes()
    check_version(path, msgspec.json.decode(content, type=_Versioned).version, VERSION)
    return msgspec.json.decode(content, type=kind)


def _step(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


class Run:
    """It only reads. The process that trains a run changes it through a `RunWriter`."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.model = folder, folder / MODEL_FILE
        self.recipe_file, self.identity_file = folder / "recipe.toml", folder / "run.json"
        self.checkpoint_folder, self.best = folder / "checkpoints", folder / "checkpoints" / "best.safetensors"
        self.metrics = MetricsLog(folder / "metrics.jsonl")
        self.held_out, self.tensorboard = folder / "held_out.json", folder / "tensorboard"
        self.samples, self.reference = folder / "samples.jsonl", folder / "reference.safetensors"

    @classmethod
    def of(cls, model: Path) -> Run | None:
        """The run whose final model or checkpoint this file is."""
        folder = model.absolute().parent
        above = cls(folder.parent.parent)
        run = above if folder.parent == above.checkpoint_folder and folder in above.checkpoints() else cls(folder)
        return run if model.name == MODEL_FILE and run.exists() else None

    def exists(self) -> bool:
        return self.recipe_file.is_file()

    def checkpoint(self, step: int) -> Path:
        return self.checkpoint_folder / f"step-{step:08d}"

    def checkpoints(self) -> list[Path]:
        """The checkpoint folders, oldest first."""
        named = self.checkpoint_folder.glob("step-*")
        return sorted((path for path in named if re.fullmatch(r"step-[0-9]+", path.name)), key=_step)

    def shards(self, key: str) -> Path:
        return self.folder / f"shards-{key}"

    def model_file(self) -> Path | None:
        """The final model or, while there is none, the newest checkpoint's."""
        candidates = (folder / MODEL_FILE for folder in (self.folder, *reversed(self.checkpoints())))
        return next((path for path in candidates if path.is_file()), None)

    def bytes_held(self) -> int:
        paths = self.best, self.metrics.path, *self.checkpoint_folder.glob("step-*/*")
        return sum(path.stat().st_size for path in paths if path.exists())

    def identity(self) -> Identity:
        try:
            return read_versioned(self.identity_file, Identity)
        except msgspec.DecodeError as error:
            raise InputError(f"{self.identity_file} is damaged ({error}). Restore it, or pass --restart.") from None

    def recipe_text(self) -> str:
        return self.recipe_file.read_text("utf-8-sig", "replace")

    def setting(self, table: str, key: str) -> Any:
        """A value from the run's recipe, or None."""
        try:
            values = tomllib.loads(self.recipe_text()).get(table)
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise InputError(f"{self.recipe_file} is not valid TOML ({error}). Undo the last edit to it.") from None
        return values.get(key) if isinstance(values, dict) else None

    def has_shards(self) -> bool:
        return not self.setting("data", "files") or bool(self.identity().shards)

    def data(self) -> dict[Path, float]:
        """The shard folders that the run is trained on, with their shares of the tokens."""
        if not self.has_shards():
            raise InputError(f"{self.folder} was trained on pairs or questions, which leave no shards.")
        if self.setting("data", "files"):
            return {self.shards(self.identity().shards): 1.0}
        match self.setting("data", "mix"), self.setting("data", "path"):
            case dict(mix), _ if mix:
                return {Path(path): share / sum(mix.values()) for path, share in mix.items()}
            case _, str(path):
                return {Path(path): 1.0}
        raise InputError(f"{self.recipe_file} names no data. Give the data on the command line.")

    def final_metrics(self) -> Metrics:
        """The line of the step whose weights are the finished run's model."""
        last = self.metrics.latest()
        if "model_step" not in last and self.setting("train", "keep_best"):  # version 1 always kept the lowest
            return min(self.metrics.evaluations(), key=lambda metrics: metrics["val_loss"], default=last)
        return self._evaluation(last.get("model_step")) or last

    def _evaluation(self, step: int | None) -> Metrics:
        return next((metrics for metrics in self.metrics.evaluations() if metrics["step"] == step), {})

    def scores(self, model: Path) -> dict[str, int | float]:
        """What was measured on the very weights in this file of the run."""
        final = model.absolute() == self.model.absolute()
        metrics = self.final_metrics() if final else self._evaluation(_step(model.parent))
        return (
            {key: metrics[key] for key in ("step", "tokens", "val_loss")} if metrics.get("val_loss") is not None else {}
        )


def default_folder(recipe: str) -> Path:
    """`runs/<recipe name>`, or the run itself for a run's own `recipe.toml`."""
    path = Path(recipe)
    run = Run(path.parent)
    return run.folder if run.recipe_file == path and run.identity_file.exists() else Path("runs", path.stem)
