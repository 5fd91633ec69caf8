"""Checkpoints: whole or absent, checksummed, rotated, and free of pickles. Also a run's best and final models."""

import logging
import math
import shutil
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import msgspec

from gabctl import ops
from gabctl.errors import GabError, InputError
from gabctl.files import sync_folder, write_whole
from gabctl.formats import open_model_file, read_tensors, write_tensors
from gabctl.formats.memory_maps import release
from gabctl.runs.folder import MODEL_FILE, checkpoints
from gabctl.train.job import Job
from gabctl.train.run import Metrics, Run, read_versioned
from gabctl.train.settings import VERSION
from gabctl.train.start import trainable
from gabctl.train.step import Trainer

log = logging.getLogger(__name__)

_STATE_FILE, _MANIFEST = "state.safetensors", "checksums.json"
_ADAPTERS = "adapters"
_READ_BYTES = 2**22


class Progress(msgspec.Struct):
    """All that a run is, besides its tensors. Its random numbers follow from the seed and the step."""

    step: int = 0
    updates: int = 0  # steps that were applied
    skipped: int = 0  # steps in a row that were not
    position: int = 0  # in the data's stream
    tokens: int = 0
    seconds: float = 0.0
    val_loss: float | None = None
    metrics: Metrics = {}


class _Manifest(msgspec.Struct):
    version: int
    crc32: dict[str, int]


class _Best(msgspec.Struct):
    step: int
    val_loss: float
    crc32: int


def _file_checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb", buffering=0) as file:
        while piece := file.read(_READ_BYTES):
            checksum = zlib.crc32(piece, checksum)
    return checksum


def _damage(checkpoint: Path) -> str | None:
    try:
        listed = read_versioned(checkpoint / _MANIFEST, _Manifest).crc32
        changed = [name for name in (MODEL_FILE, _STATE_FILE) if _file_checksum(checkpoint / name) != listed.get(name)]
    except msgspec.DecodeError:
        return f"{_MANIFEST} cannot be read"
    except FileNotFoundError as error:
        return f"{Path(error.filename).name} is missing"
    return f"{changed[0]} does not match its checksum" if changed else None


def _tree_checksum(tree: Mapping[str, ops.Part]) -> int:
    checksum = 0
    for name in sorted(tree):
        checksum = zlib.crc32(ops.to_float32(tree[name]).data, checksum)
        release(tree[name])
    return checksum


class Checkpoints:
    def __init__(self, run: Run, job: Job) -> None:
        self._run, self._job = run, job
        self._best: _Best | None = None

    def expected(self) -> bool:
        """Whether the run has come far enough to have one."""
        return bool(checkpoints(self._run.folder)) or self._run.model.exists()

    @contextmanager
    def _saving(self, what: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            kept = "".join(f" {path} is intact." for path in checkpoints(self._run.folder)[-1:])
            raise GabError(
                f"{what} could not be saved in {self._run.folder}: {error.strerror}.\n"
                f"Once that is put right, the same command resumes.{kept}"
            ) from None

    def save(self, trainer: Trainer, progress: Progress) -> None:
        folder = self._run.checkpoints / f"step-{progress.step:08d}"
        partial = folder.with_name(f".{folder.name}.partial")
        trees = trainer.state | ({_ADAPTERS: trainer.weights} if self._job.recipe.lora.rank else {})
        state = {f"{tree}/{name}": ops.view(array) for tree in trees for name, array in trees[tree].items()}
        with self._saving(f"step {progress.step:,}"):
            try:
                self._run.sync_metrics()
                self._job.write_model(partial / MODEL_FILE, {k: ops.view(v) for k, v in trainer.weights.items()})
                write_tensors(partial / _STATE_FILE, state, {"progress": msgspec.json.encode(progress).decode()})
                checksums = {name: _file_checksum(partial / name) for name in (MODEL_FILE, _STATE_FILE)}
                with write_whole(partial / _MANIFEST) as file:
                    file.write(msgspec.json.encode(_Manifest(VERSION, checksums)))
                partial.rename(folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
            sync_folder(self._run.checkpoints)
            sync_folder(self._run.folder)
            for old in checkpoints(self._run.folder)[: -self._job.recipe.train.keep_checkpoints]:
                shutil.rmtree(old.rename(old.with_name(f".{old.name}.partial")))  # renamed, so it is never half there

    def _newest_sound(self) -> Path:
        damaged = {}
        for checkpoint in reversed(checkpoints(self._run.folder)):
            if cause := _damage(checkpoint):
                damaged[checkpoint] = cause
                continue
            for path, cause in damaged.items():
                aside = path.with_name(f"damaged-{path.name}")
                shutil.rmtree(aside, ignore_errors=True)
                path.rename(aside)
                log.warning(
                    f"{path} is damaged ({cause}), so it is now {aside.name}. Falling back to {checkpoint.name}."
                )
            return checkpoint
        causes = "".join(f" {path.name} is damaged ({cause})." for path, cause in damaged.items())
        raise InputError(
            f"{self._run.folder} has no sound checkpoint to go on from.{causes}\n"
            "Restore one from a copy, or pass --restart to move the run aside and start again."
        )

    def restore(self) -> tuple[ops.Tree, dict[str, ops.Tree], Progress]:
        """The trained weights, the optimizer's state and the progress of the newest sound checkpoint."""
        checkpoint = self._newest_sound()
        stored, metadata = read_tensors(checkpoint / _STATE_FILE)
        trees: dict[str, dict[str, ops.Stored]] = {}
        for key, array in stored.items():
            tree, name = key.split("/")
            trees.setdefault(tree, {})[name] = array
        weights = trees.pop(_ADAPTERS, None) or open_model_file(checkpoint / MODEL_FILE).stored().weights
        return (
            # Sums over the weights must take them in the order of the first sitting.
            {name: trainable(weights[name]) for name in self._job.trained_shapes},
            {tree: {name: trainable(array) for name, array in trees[tree].items()} for tree in trees},
            msgspec.json.decode(metadata["progress"], type=Progress),
        )

    def _read_best(self) -> _Best | None:
        """It may be from after the checkpoint that the run resumed from. It was seen all the same."""
        if self._best is None and self._run.best.exists():
            try:
                weights, metadata = read_tensors(self._run.best)
                best = msgspec.json.decode(metadata.get("best", ""), type=_Best)
                self._best = best if best.crc32 == _tree_checksum(weights) else None
            except (InputError, msgspec.DecodeError):
                pass
            if self._best is None:
                log.warning(f"{self._run.best} is damaged, so the best model is chosen among those still to come.")
        return self._best

    def offer_best(self, weights: ops.Tree, progress: Progress) -> None:
        best, loss = self._read_best(), progress.val_loss
        if loss is not None and loss < (best.val_loss if best else math.inf):
            arrays = {name: ops.view(weight) for name, weight in weights.items()}
            self._best = _Best(progress.step, loss, _tree_checksum(arrays))
            with self._saving("the best model"):
                write_tensors(self._run.best, arrays, {"best": msgspec.json.encode(self._best).decode()})

    def write_final_model(self, weights: ops.Tree, progress: Progress) -> float | None:
        """Write the last weights, or the best ones, and return their held-out loss."""
        arrays, loss = {name: ops.view(weight) for name, weight in weights.items()}, progress.val_loss
        if (best := self._read_best()) and best.step != progress.step:
            arrays, loss = read_tensors(self._run.best)[0], best.val_loss
            if best.step:
                log.info(f"The held-out loss was lowest at step {best.step:,}, so that is the run's model.")
            else:
                log.warning("training never lowered the held-out loss, so the run's model is the one it started from.")
        with self._saving("the final model"):
            self._job.write_model(self._run.model, arrays)
        return loss

    def final_progress(self) -> Progress:
        """Where a finished run ended, even if its checkpoints have been deleted."""
        steps, metrics, best = self._job.recipe.train.steps, self._run.latest_metrics(), self._read_best()
        val_loss = best.val_loss if best else metrics.get("val_loss")
        return Progress(step=steps, tokens=metrics.get("tokens", 0), val_loss=val_loss, metrics=metrics)
