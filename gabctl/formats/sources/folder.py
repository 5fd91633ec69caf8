"""Which file is the model, among those of a folder or a repository."""

from collections.abc import Iterable

from gabctl.errors import InputError
from gabctl.formats.registry import FORMATS
from gabctl.formats.safetensors.model import INDEX_SUFFIX
from gabctl.runs.folder import MODEL_FILE

_WEIGHTS_ENDINGS = tuple(ending for format in FORMATS if format.open for ending in format.found_as or format.suffixes)


def choose_weights(names: Iterable[str], place: object) -> str | None:
    """`model.safetensors`, whole or in shards, comes first. Any other must be the only one."""
    candidates = sorted(name for name in names if name.lower().endswith(_WEIGHTS_ENDINGS) and name[0] != ".")
    for first in MODEL_FILE, f"model{INDEX_SUFFIX}":
        if spellings := [name for name in candidates if name.lower() == first]:
            return spellings[-1]  # the one in lower case, if there are several
    if len(candidates) > 1:
        shown = ", ".join(candidates[:10]) + (", …" if len(candidates) > 10 else "")
        raise InputError(f"{place} holds several models: {shown}. Name the file that you mean.")
    return candidates[0] if candidates else None
