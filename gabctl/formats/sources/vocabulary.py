"""From a VOCAB argument to a vocabulary."""

from contextlib import suppress
from pathlib import Path

from gabctl.errors import InputError
from gabctl.formats.reader import open_model_file, own_vocabulary, vocabulary_file_in
from gabctl.formats.registry import format_of, open_weights
from gabctl.formats.sources import hub
from gabctl.formats.sources.model_name import find_model, is_hub_name
from gabctl.progress import ShowProgress, no_progress
from gabctl.tokenizer import Vocabulary, read_vocabulary


def is_vocabulary_file(path: Path) -> bool:
    return path.exists() and not path.is_dir() and not format_of(path)


def vocabulary_source(name: str | Path, progress: ShowProgress = no_progress) -> Path:
    """The file to take a vocabulary from: a `vocab.json`, a `tokenizer.json`, or the weights of a model."""
    if name == "":
        raise InputError("the vocabulary's name is empty. Name a vocab.json or a model.")
    path = hub.fetch(str(name), progress, vocabulary_only=True) if is_hub_name(name) else Path(name)
    if not path.exists():
        raise InputError(f"{name} does not exist. Name a vocab.json, which `gabctl train-bpe` makes, or a model.")
    if not (beside := vocabulary_file_in(path)):
        return find_model(path)
    with suppress(InputError):  # the folder need not hold one usable model
        weights = find_model(path)
        if open_weights(weights).vocabulary is not None:
            return weights
    return beside


def find_vocabulary(name: str | Path, progress: ShowProgress = no_progress) -> Vocabulary:
    """The vocabulary in a file, in a folder, or of any model."""
    path = vocabulary_source(name, progress)
    return read_vocabulary(path) if is_vocabulary_file(path) else own_vocabulary(open_model_file(path))
