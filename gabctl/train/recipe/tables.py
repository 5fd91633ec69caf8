"""The keys that a TOML file or `--set` gives: reading, checking and laying them over each other."""

import re
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from gabctl.errors import InputError, check_version
from gabctl.train.recipe.schema import KEYS, LENGTH_KEYS, VERSION, Recipe, help_of
from gabctl.train.recipe.suggestions import meant_key
from gabctl.train.recipe.writing import toml_value

type Tables = dict[str, dict[str, Any]]

_LARGEST_FILE = 2**20
_ALTERNATIVES = {"train": LENGTH_KEYS, "data": ("path", "mix", "files")}


def _check_key(key: str, source: object) -> None:
    if key not in KEYS:
        meant = meant_key(key)
        hint = f"Did you mean {meant}? ({help_of(meant)})" if meant else "`gabctl recipe keys` lists them."
        raise InputError(f"{source}: {key} is not a recipe key. {hint}")


def _checked(key: str, value: Any, source: object) -> Any:
    _check_key(key, source)
    if isinstance(value, float) and value.is_integer() and KEYS[key].__origin__ is int:
        value = int(value)  # as in `tokens = 31e9`
    try:
        msgspec.convert(value, KEYS[key])
    except msgspec.ValidationError as error:
        cause = re.sub(r" - at `.*", "", str(error)).replace("`", "")
        raise InputError(f"{source}: {key} cannot be {toml_value(value)[:80]}. {cause} ({help_of(key)}).") from None
    return value


def parse_tables(text: str, source: object) -> Tables:
    """The keys that a recipe's text gives, checked."""
    try:
        document = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{source} is not valid TOML: {error}. `gabctl recipe show mini` prints a recipe."
            " Data follows --data, once for each file."
        ) from None
    if not isinstance(version := document.pop("version", VERSION), int):
        raise InputError(f"{source}: the version is a whole number, as in version = {VERSION}.")
    check_version(source, version, VERSION)
    tables: Tables = {}
    for table, values in document.items():
        if not isinstance(values, dict):
            _check_key(table, source)
            raise InputError(f'{source}: write "{table}" without quotes.')
        tables[table] = {key: _checked(f"{table}.{key}", value, source) for key, value in values.items()}
        if len(given := [key for key in _ALTERNATIVES.get(table, ()) if key in values]) > 1:
            raise InputError(f"{source}: [{table}] gives {' and '.join(given)}. Keep one of them.")
    return {table: values for table, values in tables.items() if values}


def read_tables(path: Path) -> Tables:
    with path.open("rb") as file:
        content = file.read(_LARGEST_FILE + 1)
    if len(content) > _LARGEST_FILE:
        raise InputError(f"{path} is over 1 MB, so it is no recipe. The recipe comes first, and data follows --data.")
    try:
        return parse_tables(content.decode("utf-8-sig"), path)
    except UnicodeDecodeError as error:
        raise InputError(f"{path}, byte {error.start}: this is not UTF-8. Save the recipe as UTF-8.") from None


def parse_changes(changes: Sequence[str]) -> Tables:
    """What `--set table.key=value` flags ask for. A value is TOML, and a string needs no quotes."""
    tables: Tables = {}
    for change in changes:
        key, equals, text = (part.strip() for part in change.partition("="))
        if not equals:
            raise InputError(f"--set {change}: write table.key=value, as in --set train.steps=600.")
        _check_key(key, "--set")
        try:
            value = tomllib.loads(f"value = {text}")["value"]
        except ValueError, RecursionError:
            value = text
        if KEYS[key].__origin__ is str and not isinstance(value, str):
            value = text
        table, name = key.split(".")
        tables = overlay(tables, {table: {name: _checked(key, value, "--set")}})
    return tables


def overlay(tables: Tables, changes: Tables) -> Tables:
    """`tables` with `changes` on top. Giving one of several alternatives replaces the others."""
    merged = dict(tables)
    for table, values in changes.items():
        alternatives = _ALTERNATIVES.get(table, ())
        replaced = alternatives if values.keys() & set(alternatives) else ()
        merged[table] = {key: value for key, value in tables.get(table, {}).items() if key not in replaced} | values
    return merged


def to_recipe(tables: Tables) -> Recipe:
    return msgspec.convert(tables, Recipe)
