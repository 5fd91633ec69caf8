"""How a model was trained, for its card and for `inspect`."""

import re
import tomllib
from contextlib import suppress

from gabctl.errors import InputError
from gabctl.formats.model_file import ModelFile, Provenance
from gabctl.model import FAMILIES, ModelConfig, family_of
from gabctl.runs.folder import Run

_ABSOLUTE_FOLDERS = re.compile(r'(?<=")/(?:[^"\\\n]|\\.)*/')


def provenance_of(file: ModelFile) -> Provenance:
    """This travels with the model, so the paths in a recipe keep only their last name."""
    run = Run.of(file.files[0])
    if run is None:
        return file.provenance
    return Provenance(_ABSOLUTE_FOLDERS.sub("", run.recipe_text()), run.scores(file.files[0]), tuned_to_chat(file))


def tuned_to_chat(file: ModelFile) -> bool | None:
    """None if that is not known, as after more pre-training of some other model."""
    run = Run.of(file.files[0])
    with suppress(InputError, OSError):  # the model is of use even if its run's record is not
        if run and (identity := run.identity()).kind != "dpo":  # which may have learnt from running text alone
            return True if identity.kind != "pretrain" else None if identity.start else False
    return file.provenance.tuned_to_chat


def named_family(config: ModelConfig, provenance: Provenance) -> str:
    """The family that the model's recipe named, where several can express its config."""
    with suppress(tomllib.TOMLDecodeError, RecursionError):
        match tomllib.loads(provenance.recipe):
            case {"model": {"family": str(name)}} if name in FAMILIES and not FAMILIES[name].objection(config):
                return name
    return family_of(config)
