"""The tensors that a run saves, free of pickles: its checkpoints, its best weights and its final model."""

import logging
import math
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import msgspec

from gabctl import ops
from gabctl.errors import GabError, InputError
from gabctl.formats import open_model_file, read_tensors, release, write_tensors
from gabctl.runs.folder import MODEL_FILE
from gabctl.runs.metrics import Metrics
from gabctl.runs.writer import STATE_FILE, RunWriter
from gabctl.train.parameters import Arrays, Parameters, trainable
from gabctl.train.step import Trainer

log = logging.getLogger(__name__)

_ADAPTERS = "adapters"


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


class _Best(msgspec.Struct):
    step: int
    val_loss: float
    crc32: int


def _arrays(tree: ops.Tree) -> Arrays:
    return {name: ops.view(array) for name, array in tree.items()}


def _checksum(tree: Mapping[str, ops.Part]) -> int:
    checksum = 0
    for name in sorted(tree):
        checksum = zlib.crc32(ops.to_float32(tree[name]).data, checksum)
        release(tree[name])
    return checksum


class Checkpoints:
    def __init__(self, run: RunWriter, parameters: Parameters) -> None:
        self.run, self._parameters = run, parameters
        self._best: _Best | None = None

    @contextmanager
    def _saving(self, what: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            kept = "".join(f" {path} is intact." for path in self.run.checkpoints()[-1:])
            raise GabError(
                f"{what} could not be saved in {self.run.folder}: {error.strerror}.\n"
                f"Once that is put right, the same command resumes.{kept}"
            ) from None

    def save(self, trainer: Trainer, progress: Progress) -> None:
        trees = trainer.state | ({_ADAPTERS: trainer.weights} if trainer.recipe.lora.rank else {})
        state = {f"{tree}/{name}": ops.view(array) for tree in trees for name, array in trees[tree].items()}
        keep = trainer.recipe.train.keep_checkpoints
        with self._saving(f"step {progress.step:,}"), self.run.new_checkpoint(progress.step, keep) as folder:
            self._parameters.write_model(folder / MODEL_FILE, _arrays(trainer.weights))
            write_tensors(folder / STATE_FILE, state, {"progress": msgspec.json.encode(progress).decode()})

    def restore(self) -> tuple[ops.Tree, dict[str, ops.Tree], Progress]:
        """The trained weights, the optimizer's state and the progress of the newest sound checkpoint."""
        checkpoint = self.run.newest_sound_checkpoint()
        stored, metadata = read_tensors(checkpoint / STATE_FILE)
        trees: dict[str, dict[str, ops.Stored]] = {}
        for key, array in stored.items():
            tree, name = key.split("/")
            trees.setdefault(tree, {})[name] = array
        weights = trees.pop(_ADAPTERS, None) or open_model_file(checkpoint / MODEL_FILE).stored().weights
        return (
            # Sums over the weights must take them in the order of the first sitting.
            {name: trainable(weights[name]) for name in self._parameters.shapes},
            {tree: {name: trainable(array) for name, array in trees[tree].items()} for tree in trees},
            msgspec.json.decode(metadata["progress"], type=Progress),
        )

    def _read_best(self) -> _Best | None:
        """It may be from after the checkpoint that the run resumed from. It was seen all the same."""
        if self._best is None and self.run.best.exists():
            try:
                weights, metadata = read_tensors(self.run.best)
                best = msgspec.json.decode(metadata.get("best", ""), type=_Best)
                self._best = best if best.crc32 == _checksum(weights) else None
            except (InputError, msgspec.DecodeError):
                pass
            if self._best is None:
                log.warning(f"{self.run.best} is damaged, so the best model is chosen among those still to come.")
        return self._best

    def offer_best(self, weights: ops.Tree, progress: Progress) -> None:
        best, loss = self._read_best(), progress.val_loss
        if loss is not None and loss < (best.val_loss if best else math.inf):
            arrays = _arrays(weights)
            self._best = _Best(progress.step, loss, _checksum(arrays))
            with self._saving("the best model"):
                write_tensors(self.run.best, arrays, {"best": msgspec.json.encode(self._best).decode()})

    def write_final_model(self, weights: ops.Tree, progress: Progress) -> None:
        """Write the last weights, or the best ones."""
        arrays = _arrays(weights)
        if (best := self._read_best()) and best.step != progress.step:
            arrays = read_tensors(self.run.best)[0]
            if best.step:
                log.info(f"The held-out loss was lowest at step {best.step:,}, so that is the run's model.")
            else:
                log.warning("training never lowered the held-out loss, so the run's model is the one it started from.")
        with self._saving("the final model"):
            self._parameters.write_model(self.run.model, arrays)
