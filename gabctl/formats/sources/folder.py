"""Which file is the model, among those of a folder or a repository."""

import logging
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from gabctl.errors import InputError
from gabctl.formats.families.spelling import MisfitError
from gabctl.formats.flat import FLAT
from gabctl.formats.registry import READABLE, format_of, open_weights
from gabctl.formats.safetensors.model import INDEX_SUFFIX
from gabctl.runs.folder import MODEL_FILE

log = logging.getLogger(__name__)

_WEIGHTS_ENDINGS = tuple(ending for format in READABLE for ending in format.found_as or format.suffixes)


def _preferred(candidates: list[str], place: object) -> str:
    for first in MODEL_FILE, f"model{INDEX_SUFFIX}":
        if spellings := [name for name in candidates if name.lower() == first]:
            return spellings[-1]  # the one in lower case, if there are several
    if len(candidates) > 1:
        shown = ", ".join(candidates[:10]) + (", …" if len(candidates) > 10 else "")
        way_out = "." if isinstance(place, Path) else f", as in {place}:{candidates[0]}."
        raise InputError(f"{place} holds several models: {shown}. Name the file that you mean{way_out}")
    return candidates[0]


def choose_weights(names: Iterable[str], place: object, get: Callable[[str], Path]) -> Path | None:
    """`model.safetensors`, whole or in shards, comes first. Any other must be the only one. `get` brings a file.

    Gab is published twice over. If the names in its safetensors file are not understood, its flat file has none.
    """
    candidates = sorted(name for name in names if name.lower().endswith(_WEIGHTS_ENDINGS) and name[0] != ".")
    if not candidates:
        return None
    first = _preferred(candidates, place)
    spares = [name for name in candidates if name != first and format_of(name) is FLAT]
    path = get(first)
    if len(spares) == 1:
        try:
            open_weights(path)
        except MisfitError as misfit:
            with suppress(InputError):
                spare = open_weights(get(spares[0])).files[0]
                log.warning(f"Using {spare} in place of {first}: {misfit}")
                return spare
    return path
