"""The flags that say what an answer must look like, shared by `chat`, `generate` and `eval`."""

import csv
import json
from pathlib import Path
from typing import Annotated, Any

import typer

from gabctl.cli.options.groups import flag_group
from gabctl.errors import InputError
lazy from gabctl.infer.prompts import decode_text

_LARGEST_FILE = 4 << 20  # bytes, which leaves room to indent the largest schema


def _constraint(
    schema: Annotated[
        Path | None, typer.Option(metavar="FILE.json", help="Every answer is JSON that satisfies this JSON schema.")
    ] = None,
    choices: Annotated[
        str | None, typer.Option(metavar="A,B,C", help='Every answer is one of these. Put "…" round one with a comma.')
    ] = None,
) -> dict[str, Any]:
    """Those that were given, as `settings_for` takes them."""
    given: dict[str, Any] = {} if schema is None else {"schema": _read_schema(schema)}
    if choices is not None:
        given["choices"] = [choice for row in csv.reader(choices.splitlines(), skipinitialspace=True) for choice in row]
    return given


def _read_schema(path: Path) -> dict[str, Any]:
    if str(path).lstrip().startswith("{"):
        raise InputError("--schema takes the name of a file. Save the schema in one.")
    with path.open("rb") as file:
        if len(data := file.read(_LARGEST_FILE + 1)) > _LARGEST_FILE:
            raise InputError(f"{path} is too large for a schema, at over {_LARGEST_FILE >> 20} MB.")
    try:
        schema = json.loads(decode_text(data, path))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} cannot be read as JSON: {error}.") from None
    if not isinstance(schema, dict):
        raise InputError(f'{path} must hold a JSON schema, such as {{"type": "object"}}.')
    return schema


constraint_flags = flag_group("constraint", _constraint)
