"""Opening a model in any format, together with what its folder adds."""

import logging
from dataclasses import replace
from pathlib import Path

from gabctl.errors import InputError
from gabctl.formats.adapters import with_base
from gabctl.formats.families import OPEN_FAMILIES
from gabctl.formats.json_files import read_json
from gabctl.formats.model_file import ModelFile, RouterPlace, StoredModel
from gabctl.formats.registry import open_weights
from gabctl.formats.sources.model_name import find_model
from gabctl.formats.sources.repository import read_origin, read_sampling
from gabctl.model import ModelConfig, family_of
from gabctl.tokenizer import Vocabulary, read_vocabulary

log = logging.getLogger(__name__)


def vocabulary_file_in(folder: Path) -> Path | None:
    """An export has both files, and so have open models. Their `vocab.json` is GPT-2's table of strings, not ours."""
    ours, theirs = folder / "vocab.json", folder / "tokenizer.json"
    if not (ours.exists() and theirs.exists()):
        return next((path for path in (ours, theirs) if path.exists()), None)
    fields = read_json(ours)
    return ours if isinstance(fields.get("merges"), list) or all(len(key) == 1 for key in fields) else theirs


def open_model_file(
    path: Path,
    *,
    config: ModelConfig | None = None,
    vocabulary: Vocabulary | None = None,
    router: RouterPlace | None = None,
) -> ModelFile:
    """Read a weights file's header. What is given here comes before what the file says, and that before its folder."""
    file, named = open_weights(path, config, router), "the vocabulary"
    if file.base:
        file = with_base(file, open_weights)
    if not file.has_record and family_of(file.config) in OPEN_FAMILIES:
        file = replace(file, sampling=read_sampling(path.parent), origin=read_origin(path.parent))
    if vocabulary is not None:
        file = replace(file, vocabulary=vocabulary)
    elif file.vocabulary is None and (beside := vocabulary_file_in(path.parent)):
        found, named = read_vocabulary(beside), str(beside)
        file = replace(file, vocabulary=found, files=(*file.files, beside))
        if found.size < file.config.vocab and beside.name == "vocab.json":  # open models often have spare rows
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


def own_vocabulary(file: ModelFile) -> Vocabulary:
    if file.vocabulary is None:
        raise InputError(
            f"{file.files[0]} comes without a vocabulary. Put the model's vocab.json or tokenizer.json beside it."
        )
    return file.vocabulary
