"""How a model was trained, for its card and for `inspect`."""

import re

from gabctl.formats.model_file import ModelFile, Provenance
from gabctl.runs.folder import recipe_text, run_of, scores

_ABSOLUTE_FOLDERS = re.compile(r'(?<=")/(?:[^"\\\n]|\\.)*/')


def provenance_of(file: ModelFile) -> Provenance:
    """This travels with the model, so the paths in a recipe keep only their last name."""
    run = run_of(file.files[0])
    if run is None:
        return file.provenance
    return Provenance(_ABSOLUTE_FOLDERS.sub("", recipe_text(run)), scores(run, file.files[0].absolute().parent))


def tuned_to_chat(file: ModelFile) -> bool | None:
    return file.provenance.tuned_to_chat
