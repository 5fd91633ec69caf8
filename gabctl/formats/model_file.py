"""A model as its file holds it."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Annotated, Literal

import msgspec
import numpy as np

from gabctl import ops
from gabctl.formats.memory_maps import arrays_of, release, row_major
from gabctl.mapped import guard
from gabctl.model import ModelConfig, tensors
from gabctl.model.tensors import EMBEDDING
from gabctl.progress import ShowProgress, no_progress
from gabctl.tokenizer import Vocabulary

type RouterPlace = Literal["before", "after"]


class Provenance(msgspec.Struct, frozen=True, omit_defaults=True):
    """How a model was trained, for its model card."""

    recipe: str = ""
    scores: dict[str, int | float] = {}
    tuned_to_chat: bool | None = None  # None if that is not known


class Origin(msgspec.Struct, frozen=True, omit_defaults=True):
    """The open model that these weights are, or were trained from."""

    name: str  # on the Hub, or of its folder
    license: str | None = None
    license_name: str | None = None


class Sampling(msgspec.Struct, frozen=True, omit_defaults=True):
    """The settings for which a model can have defaults of its own."""

    temperature: Annotated[float, msgspec.Meta(ge=0, le=100)] | None = None
    top_k: Annotated[int, msgspec.Meta(ge=0)] | None = None
    top_p: Annotated[float, msgspec.Meta(ge=0, le=1)] | None = None
    min_p: Annotated[float, msgspec.Meta(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, msgspec.Meta(ge=0.01, le=100)] | None = None


class Base(msgspec.Struct, frozen=True):
    """The model that a file of adapters goes on."""

    path: str
    fingerprint: str


def model_dtype(weights: Mapping[str, ops.Stored | Heads]) -> str:
    """The embedding's precision, except that any mix of codes with fewer than 8 bits among them is `q4`."""
    kinds = {name: ops.dtype_of(weight) for name, weight in weights.items() if not isinstance(weight, Heads)}
    return "q4" if any(ops.BITS[kind] < 8 for kind in kinds.values()) else kinds[EMBEDDING]


@dataclass(frozen=True, eq=False)
class StoredModel:
    """Weights by their names in `model.tensors`, as NumPy arrays that may be read-only maps of a file."""

    config: ModelConfig
    weights: dict[str, ops.Stored]
    vocabulary: Vocabulary | None = None
    provenance: Provenance = field(default_factory=Provenance)
    sampling: Mapping[str, float] = field(default_factory=dict)  # the fields of `Sampling` that it sets
    origin: Origin | None = None
    calibration: str = ""  # for calibrated weights, a checksum of the float model and the text

    @cached_property
    def dtype(self) -> str:
        return model_dtype(self.weights)

    def cast_to(self, dtype: ops.Dtype | None) -> ops.Dtype | None:
        """What each matrix is cast to for a `--dtype`. A `q4` model keeps the bits that were chosen for it."""
        return None if dtype == self.dtype == "q4" else dtype

    @cached_property
    def check(self) -> Callable[[], None]:
        """Call it after reading the weights and before using the result. It raises if their file has changed."""
        return guard(array for weight in self.weights.values() for array in arrays_of(weight))


@dataclass(frozen=True)
class Heads:
    """An attention matrix that its file keeps head by head."""

    parts: list[np.ndarray]
    axis: int

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(size * len(self.parts) if i == self.axis else size for i, size in enumerate(self.parts[0].shape))

    def joined(self) -> np.ndarray:
        whole = np.concatenate(self.parts, self.axis)  # in the parts' memory order, so nothing is transposed
        for part in self.parts:
            release(part)
        return whole


type Pieces = dict[str, ops.Stored | Heads]


@dataclass(frozen=True)
class ModelFile:
    """What a file's header tells. No weight is read before `stored`."""

    format: str
    files: tuple[Path, ...]  # the weights first, then whatever else described them
    config: ModelConfig
    dtype: str
    pieces: Callable[[], Pieces]
    vocabulary: Vocabulary | None = None
    provenance: Provenance = field(default_factory=Provenance)
    router: RouterPlace | None = None  # in a flat mixture, if that is known without looking at its weights
    sampling: Mapping[str, float] = field(default_factory=dict)
    origin: Origin | None = None
    calibration: str = ""
    has_record: bool = False  # gabctl wrote it
    base: Base | None = None  # if it holds only adapters
    unmerged: Callable[[], tuple[StoredModel, Mapping[str, np.ndarray]]] | None = None  # that base, and the adapters

    def stored(self) -> StoredModel:
        weights, pieces = {}, self.pieces()
        for name, tensor in tensors(self.config).items():
            piece = pieces[name]
            weight = piece.joined() if isinstance(piece, Heads) else piece
            weights[name] = weight if tensor.is_matrix else ops.cast(weight, "f32")
        copied = (piece for name, piece in pieces.items() if piece is not weights[name])
        guard(array for piece in copied for array in (piece.parts if isinstance(piece, Heads) else arrays_of(piece)))()
        described = self.vocabulary, self.provenance, self.sampling, self.origin, self.calibration
        return StoredModel(self.config, weights, *described)


@dataclass(frozen=True)
class WriteOptions:
    dtype: ops.Dtype | None = None  # None keeps each tensor's
    router: RouterPlace = "before"
    progress: ShowProgress = no_progress


@dataclass(frozen=True)
class Format:
    """One way to store a model. `registry.py` lists them."""

    name: str
    suffixes: tuple[str, ...] = ()  # none for a folder, which `convert --to NAME` writes
    # Reads a header. A config or router place that is given comes before the file's own.
    open: Callable[[Path, ModelConfig | None, RouterPlace | None], ModelFile] | None = None
    found_as: tuple[str, ...] = ()  # if other files share its suffixes: the names that mark a model in a folder
    write: Callable[[Path, StoredModel, WriteOptions], None] | None = None
    outputs: Callable[[Path], list[Path]] = lambda path: [path]  # the files that `write` makes, the weights first
    # Refuses a model or precision that the format cannot hold, and returns the precision to write.
    admit: Callable[[ModelFile, ops.Dtype | None], ops.Dtype | None] = lambda source, dtype: dtype
    owns: Callable[[Path], bool] = lambda path: True  # whether what is at this output may ever be replaced
    bits: tuple[int, ...] = ()  # those that calibration may choose for `q4`; none if `write` rounds in its own way
    commands: Callable[[Path, ModelFile], list[list[str]]] = lambda path, source: []  # that run the output
    # A sentence for each way in which the output does not compute what its source does.
    differences: Callable[[ModelFile], list[str]] = lambda source: []
    # Whether the output holds this model already, if gabctl cannot read it back. A model that is to be calibrated
    # comes with its float weights, and is known by its `calibration`.
    holds: Callable[[Path, StoredModel, WriteOptions], bool] | None = None

    def calibrates(self, source: ModelFile, dtype: ops.Dtype | None) -> bool:
        return bool(self.bits) and dtype == "q4" != source.dtype


def file_name(name: str, expert: int | None) -> str:
    """A tensor's name in `model.safetensors`, where each expert has its own."""
    return name if expert is None else name.replace(".experts.", f".experts.{expert}.")


def parts(stored: StoredModel, dtype: ops.Dtype | None) -> Iterator[tuple[str, ops.Part, ops.Dtype | None]]:
    """Each tensor of `model.safetensors` by name, with the precision that `dtype` asks of it."""
    for name, tensor in tensors(stored.config).items():
        weight, wanted = stored.weights[name], stored.cast_to(dtype) if tensor.is_matrix else "f32"
        if tensor.stacked:
            for expert in range(stored.config.experts):
                yield file_name(name, expert), weight[expert], wanted
        else:
            assert not isinstance(weight, tuple)
            yield name, weight, wanted


def cast_releasing(part: ops.Part, dtype: ops.Dtype | None) -> ops.Part:
    """A part in `dtype`, or as it is for None. If that takes a copy, the original's pages are let go."""
    if dtype is None or ops.dtype_of(part) == dtype:
        return part
    result = ops.cast_part(row_major(part) if isinstance(part, np.ndarray) else part, dtype)
    release(part)
    return result
