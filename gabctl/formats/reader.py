"""Reading a model in any format, and making it ready to run."""

import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from gabctl import ops
from gabctl.errors import InputError
from gabctl.formats.memory_maps import ProgressBar, no_progress, release
from gabctl.formats.model_file import ModelFile, RouterPlace, StoredModel, cast_releasing, expert_part
from gabctl.formats.registry import MODEL_SUFFIXES, format_of
from gabctl.formats.sources import hub
from gabctl.formats.sources.model_name import find_model, is_hub_name
from gabctl.model import ModelConfig, Transformer, tensors
from gabctl.tokenizer import Vocabulary, read_vocabulary

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedModel:
    transformer: Transformer
    vocabulary: Vocabulary
    path: Path
    sampling: Mapping[str, float] = field(default_factory=dict)  # its own defaults, by their names in `Settings`
    check: Callable[[], None] = lambda: None  # raises if the weights' file has changed

    @property
    def config(self) -> ModelConfig:
        return self.transformer.config


def is_vocabulary_file(path: Path) -> bool:
    return path.exists() and not path.is_dir() and not format_of(path)


def _open_weights(path: Path, config: ModelConfig | None, router: RouterPlace | None) -> ModelFile:
    format = format_of(path)
    if format is None or format.open is None:
        raise InputError(f"{path} is not a model file: its name must end in one of {MODEL_SUFFIXES}.")
    return format.open(path, config, router)


def open_model_file(
    path: Path,
    *,
    config: ModelConfig | None = None,
    vocabulary: Vocabulary | None = None,
    router: RouterPlace | None = None,
) -> ModelFile:
    """Read a weights file's header. What is given here comes before what the file says, and that before its folder."""
    file, named = _open_weights(path, config, router), "the vocabulary"
    beside = path.with_name("vocab.json")
    if vocabulary is not None:
        file = replace(file, vocabulary=vocabulary)
    elif file.vocabulary is None and beside.exists():
        found, named = read_vocabulary(beside), str(beside)
        file = replace(file, vocabulary=found, files=(*file.files, beside))
        if found.size < file.config.vocab:
            log.warning(f"{beside} has {found.size:,} ids and {path} has {file.config.vocab:,}. Is it this model's?")
    if file.vocabulary is not None and file.vocabulary.size > file.config.vocab:
        raise InputError(
            f"{named} has {file.vocabulary.size:,} ids, but {path} has room for only {file.config.vocab:,}. "
            "Use the vocabulary that the model was trained with."
        )
    return file


def read_model(name: str | Path | None) -> StoredModel:
    """A model's weights as they are stored: mapped, not copied, wherever the format allows."""
    return open_model_file(find_model(name)).stored()


def _own_vocabulary(file: ModelFile) -> Vocabulary:
    if file.vocabulary is None:
        raise InputError(f"{file.files[0]} comes without a vocabulary. Put the model's vocab.json beside it.")
    return file.vocabulary


def vocabulary_source(name: str | Path, progress: ProgressBar = no_progress) -> Path:
    """The file to take a vocabulary from: a `vocab.json`, or the weights of a model."""
    if name == "":
        raise InputError("the vocabulary's name is empty. Name a vocab.json or a model.")
    path = hub.fetch(str(name), progress, vocabulary_only=True) if is_hub_name(name) else Path(name)
    if not path.exists():
        raise InputError(f"{name} does not exist. Name a vocab.json, which `gabctl train-bpe` makes, or a model.")
    if not (path / "vocab.json").exists():
        return find_model(path)
    with suppress(InputError):  # the folder need not hold one usable model
        weights = find_model(path)
        if _open_weights(weights, None, None).vocabulary is not None:
            return weights
    return path / "vocab.json"


def find_vocabulary(name: str | Path, progress: ProgressBar = no_progress) -> Vocabulary:
    """The vocabulary in a `vocab.json`, a folder that has one, or any model."""
    path = vocabulary_source(name, progress)
    if is_vocabulary_file(path):
        return read_vocabulary(path)
    return _own_vocabulary(open_model_file(path))


def _runnable(part: ops.Part, dtype: ops.Dtype | None) -> ops.Part:
    part = cast_releasing(part, dtype)
    if isinstance(part, np.ndarray) and not part.flags.aligned:  # after a safetensors header that was not padded
        aligned = part.copy("K")
        release(part)
        return aligned
    return part


def load_model(name: str | Path | None, dtype: ops.Dtype | None = None) -> LoadedModel:
    """A model ready to run on the current device, with its matrices in `dtype` or as they are stored."""
    path = find_model(name)
    file = open_model_file(path)
    vocabulary, stored = _own_vocabulary(file), file.stored()
    weights = dict(stored.weights)
    for key, tensor in tensors(file.config).items():
        weight, wanted = weights[key], dtype if tensor.is_matrix else None
        if tensor.stacked and (wanted or isinstance(weight, tuple)):
            weights[key] = tuple(_runnable(expert_part(weight, e), wanted) for e in range(file.config.experts))
        elif not isinstance(weight, tuple):
            weights[key] = _runnable(weight, wanted)
    transformer = Transformer.from_stored(file.config, weights)
    stored.check()  # of what was just cast, or copied to a GPU
    return LoadedModel(transformer, vocabulary, path, stored.sampling, stored.check)
