"""What the one job, session and loop ask of any kind of run."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from gabctl.formats import StoredModel
from gabctl.infer.estimates import Ratio
from gabctl.model import ModelConfig
from gabctl.progress import ShowProgress
from gabctl.runs.metrics import Metrics
from gabctl.runs.writer import RunWriter
from gabctl.tokenizer import Vocabulary
from gabctl.train.best_weights import Judged
from gabctl.train.objectives import Objective
from gabctl.train.recipe import Recipe, Tables, defaults
from gabctl.train.recipe.schema import DataSettings, Notes
from gabctl.train.step import Trainer

type Stop = Callable[[], bool]  # holds once this worker is told to stop

ASSUMED_TOKENS = 1_000_000  # for a dry run without data


class Sources(NamedTuple):
    """What a method has to go on, besides the recipe."""

    base: StoredModel | None  # the starting model
    options: Mapping[str, str]  # the request's
    notes: Notes
    run: RunWriter | None  # only the leading worker has it, and no dry run
    progress: ShowProgress
    dry: bool  # data that is missing is then assumed


class Data(NamedTuple):
    """What a run records of its data."""

    settings: DataSettings  # with absolute paths
    fingerprints: tuple[str, ...] = ()  # a run goes on only while these stay the same
    vocabulary: Vocabulary | None = None  # if the data brings its own
    shards: str = ""  # the key of the shards that were made in the run's folder
    teacher: str = ""  # its fingerprint


class Turn(NamedTuple):
    """Which step is to be fed, and what the schedule says of its shape."""

    step: int  # from 1
    position: int  # as the step before left it; at first 0
    context: int
    rows: int


class Lesson(NamedTuple):
    """What one step learns from. It is the same on every worker."""

    batches: Sequence[Any]  # with none, the step changes nothing
    position: int
    tokens: int
    metrics: Mapping[str, Any] = frozendict()  # they join the step's line
    total: int | None = None  # what the loss is a mean over, if that is more than the batches hold
    complete: Callable[[Any], Any] | None = None  # as `Trainer.step` takes it


class Evaluation(NamedTuple):
    loss: Ratio | None  # example by example: what `keep_best` wants low
    metrics: Metrics  # their names start with `val_`


class Method(ABC):
    """A kind of run: its data, its defaults, its objective and its held-out measures. Every worker has one.

    It keeps nothing from step to step, so that a step follows from the weights, the seed and its `Turn` alone.
    """

    tunes: ClassVar[bool] = True  # it needs a starting model, and is measured before the first step
    table: ClassVar[str] = ""  # its own table of the recipe
    defaults: ClassVar[Tables] = {}  # for keys that the recipe leaves out
    shown: tuple[str, ...] = "loss", "val_loss"  # the metrics for the progress bar and the result
    judged: ClassVar[Judged] = "loss"  # "reward" if an evaluation's loss is minus a reward
    teachable: ClassVar[bool] = False  # it takes `train.teacher`
    even_steps: ClassVar[bool] = True  # each has about `tokens_per_step`, so that progress can count tokens

    data: Data
    teaches_chat = True  # if it tunes. Otherwise the model is a chat model only if it was one
    tokens = ASSUMED_TOKENS  # in one pass over the data, once it is planned
    held_bytes = 0  # the memory that it takes beside the model that is trained

    @abstractmethod
    def __init__(self, recipe: Recipe, sources: Sources) -> None:
        """Open and check the data, and set `data`."""

    @abstractmethod
    def plan(self, recipe: Recipe, config: ModelConfig, *, by_passes: bool) -> Recipe:
        """Work out `context_schedule`, `tokens_per_step`, `steps` and `eval_every`, where [train] lacks them.

        `by_passes` says that the user gave neither steps nor tokens.
        """

    def learning_rate(self, recipe: Recipe) -> float:
        """The default, once the adapters are chosen."""
        return defaults.learning_rate(recipe, tunes=self.tunes)

    def describe(self, recipe: Recipe) -> dict[str, Any]:
        """What it adds to the plan of a dry run."""
        return {}

    @abstractmethod
    def objective(self, recipe: Recipe) -> Objective: ...

    def prepare(self, trainer: Trainer, start: str) -> None:  # noqa: B027 - most methods have none
        """Work that comes before a sitting's steps. `start` is the starting model's fingerprint."""

    @abstractmethod
    def take(self, trainer: Trainer, turn: Turn, stop: Stop) -> Lesson | None:
        """None if a stop on any worker cut it short."""

    @abstractmethod
    def evaluate(self, trainer: Trainer, step: int, context: int, stop: Stop) -> Evaluation | None:
        """Measure the weights after `step` on held-out data. None if a stop on any worker cut it short."""
