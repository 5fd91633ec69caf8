"""The tensors that a run saves, free of pickles: its checkpoints, its best weights and its final model."""

from collections.abc import Iterator
from contextlib import contextmanager

import msgspec

from gabctl import ops
from gabctl.errors import GabError
from gabctl.formats import read_tensors, write_tensors
from gabctl.infer.estimates import Ratio
from gabctl.runs.folder import MODEL_FILE
from gabctl.runs.metrics import Metrics
from gabctl.runs.writer import STATE_FILE, RunWriter
from gabctl.train.best_weights import BestWeights
from gabctl.train.health import Health
from gabctl.train.parameters import Arrays, Parameters, trainable
from gabctl.train.step import Trainer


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
    health: Health = msgspec.field(default_factory=Health)


def _arrays(tree: ops.Tree) -> Arrays:
    return {name: ops.to_host(array) for name, array in tree.items()}


class Checkpoints:
    def __init__(self, run: RunWriter, parameters: Parameters) -> None:
        self.run, self._parameters = run, parameters
        self.best = BestWeights(run)

    @contextmanager
    def _saving(self, what: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.run.require_lock()
            kept = "".join(f" {path} is intact." for path in self.run.checkpoints()[-1:])
            raise GabError(
                f"{what} could not be saved in {self.run.folder}: {error.strerror}.\n"
                f"Once that is put right, the same command resumes.{kept}"
            ) from None

    def save(self, trainer: Trainer, progress: Progress) -> None:
        state = {
            f"{tree}/{name}": ops.to_host(array)
            for tree in trainer.state
            for name, array in trainer.state[tree].items()
        }
        keep = trainer.recipe.train.keep_checkpoints
        with self._saving(f"step {progress.step:,}"), self.run.new_checkpoint(progress.step, keep) as folder:
            self._parameters.write_checkpoint(folder / MODEL_FILE, _arrays(trainer.weights))
            write_tensors(folder / STATE_FILE, state, {"progress": msgspec.json.encode(progress).decode()})

    def restore(self) -> tuple[ops.Tree, dict[str, ops.Tree], Progress]:
        """The trained weights, the optimizer's state and the progress of the newest sound checkpoint."""
        checkpoint = self.run.newest_sound_checkpoint()
        stored, metadata = read_tensors(checkpoint / STATE_FILE)
        trees: dict[str, dict[str, ops.Stored]] = {}
        for key, array in stored.items():
            tree, name = key.split("/")
            trees.setdefault(tree, {})[name] = array
        # Version 1 kept adapters among the state, beside a merged model.
        weights = trees.pop("adapters", None) or self._parameters.read_checkpoint(checkpoint / MODEL_FILE)
        return (
            # Sums over the weights must take them in the order of the first sitting.
            {name: trainable(weights[name]) for name in self._parameters.shapes},
            {tree: {name: trainable(array) for name, array in trees[tree].items()} for tree in trees},
            msgspec.json.decode(metadata["progress"], type=Progress),
        )

    def offer_best(self, weights: ops.Tree, step: int, loss: Ratio) -> None:
        with self._saving("the best model"):
            self.best.offer(_arrays(weights), step, loss)

    def write_final_model(self, weights: ops.Tree, progress: Progress) -> None:
        arrays = _arrays(weights) if progress.metrics["model_step"] == progress.step else self.best.read()
        with self._saving("the final model"), self.run.publishing(self.run.model) as path:
            self._parameters.write_model(path, arrays)
