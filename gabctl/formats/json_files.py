"""The JSON that describes a model, read with errors that name the file and the key."""

import json
from pathlib import Path
from typing import Any

import msgspec

from gabctl.errors import InputError
from gabctl.formats.memory_maps import refuse_stand_in

_MAX_JSON_BYTES = 100_000_000


def parse_json(text: str | bytes, source: str | Path) -> dict[str, Any]:
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{source} is not valid JSON ({error}). Correct it, or copy it again.") from None
    if not isinstance(fields, dict):
        raise InputError(f"{source} must hold a JSON object. Check that it is the right file.")
    return fields


def read_json(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        text = file.read(_MAX_JSON_BYTES + 1)
    refuse_stand_in(path, text[:64])
    if len(text) > _MAX_JSON_BYTES:
        raise InputError(f"{path} is over {_MAX_JSON_BYTES:,} bytes, too large to describe a model.")
    return parse_json(text, path)


def json_text(fields: dict[str, Any]) -> str:
    return json.dumps(fields, indent=2) + "\n"


def checked[Parsed](fields: object, kind: type[Parsed], source: str | Path) -> Parsed:
    try:
        return msgspec.convert(fields, kind, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"{source}: {str(error).replace('`$.', '`')}. Correct it, or copy it again.") from None
