"""Recipes as TOML: finding, reading, changing, comparing and writing them."""

import json
import re
import tomllib
from collections.abc import Iterable, Iterator, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any, TypeAlias

import msgspec

from gabctl.errors import InputError
from gabctl.train.settings import LENGTH_KEYS, VERSION, Recipe

Tables: TypeAlias = dict[str, dict[str, Any]]

_LARGEST_FILE = 2**20
_ALTERNATIVES = {"train": LENGTH_KEYS, "data": ("path", "mix")}
_FIELDS = {
    f"{table.name}.{key.encode_name}": key
    for table in msgspec.structs.fields(Recipe)
    for key in msgspec.structs.fields(table.type)
}


def built_in() -> dict[str, Path]:
    """The shipped recipes by name. A wheel holds them inside the package, a source tree beside it."""
    package = Path(__file__).parent.parent
    folder = package / "recipes" if (package / "recipes").is_dir() else package.parent / "recipes"
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


def _suggestion(word: str, known: Iterable[str]) -> str:
    return "".join(f" Did you mean {match}?" for match in get_close_matches(word.lower(), list(known), 1))


def find_recipe(name: str) -> Path:
    path, shipped = Path(name), built_in()
    if path.exists() and not path.is_dir():
        return path
    if path.stem in shipped and str(path) in (path.stem, f"{path.stem}.toml", f"recipes/{path.stem}.toml"):
        return shipped[path.stem]
    hint = _suggestion(path.stem, shipped)
    raise InputError(f"{name} is no recipe file, nor one of the built-in {', '.join(shipped)}.{hint}")


def _check_key(key: str, source: object) -> None:
    if key not in _FIELDS:
        elsewhere = [known for known in _FIELDS if known.split(".")[1] == key.split(".")[-1].lower()]
        hint = _suggestion(elsewhere[0] if elsewhere else key, _FIELDS)
        raise InputError(f"{source}: {key} is not a recipe key.{hint or ' `gabctl recipe keys` lists them.'}")


def _help(key: str) -> str:
    return _FIELDS[key].type.__metadata__[-1].description


def _checked(key: str, value: Any, source: object) -> Any:
    _check_key(key, source)
    if isinstance(value, float) and value.is_integer() and _FIELDS[key].type.__origin__ is int:
        value = int(value)  # as in `tokens = 31e9`
    try:
        msgspec.convert(value, _FIELDS[key].type)
    except msgspec.ValidationError as error:
        cause = re.sub(r" - at `.*", "", str(error)).replace("`", "")
        raise InputError(f"{source}: {key} cannot be {toml_value(value)[:80]}. {cause} ({_help(key)}).") from None
    return value


def parse_tables(text: str, source: object) -> Tables:
    """The keys that a recipe's text gives, checked."""
    try:
        document = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{source} is not valid TOML: {error}. `gabctl recipe show mini` prints a recipe.") from None
    if (version := document.pop("version", VERSION)) != VERSION:
        raise InputError(f"{source} has version {version}, and this gabctl reads version {VERSION}. Upgrade gabctl.")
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
        except (ValueError, RecursionError):
            value = text
        if _FIELDS[key].type.__origin__ is str and not isinstance(value, str):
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


def load_recipe(name: str, changes: Sequence[str] = ()) -> Recipe:
    """A file or built-in recipe, with `--set` changes."""
    return to_recipe(overlay(read_tables(find_recipe(name)), parse_changes(changes)))


def toml_value(value: Any) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{toml_value(key)} = {toml_value(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(toml_value, value))}]"
    if isinstance(value, str) and re.search(r"[\ud800-\udfff]", value):
        raise InputError(f"{value} is not a UTF-8 name, so a recipe cannot hold it. Rename it.")
    if isinstance(value, str | bool):
        return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
    return str(value)


def _values(recipe: Recipe) -> Iterator[tuple[str, Any]]:
    """Every key with its value, or with None if it is left to be worked out."""
    for key, declared in _FIELDS.items():
        value = getattr(getattr(recipe, key.split(".")[0]), declared.name)
        try:
            msgspec.convert(value, declared.type)
        except msgspec.ValidationError:
            value = None
        yield key, None if value in ("", (), {}) else value


def to_toml(recipe: Recipe, *, unset_keys: bool = False) -> str:
    """A recipe's text, each key with its help."""
    tables: dict[str, list[str]] = {}
    for key, value in _values(recipe):
        table, name = key.split(".")
        if value is not None or unset_keys:
            setting = f"# {name} =" if value is None else f"{name} = {toml_value(value)}"
            tables.setdefault(table, [f"[{table}]"]).append(f"{setting:<28}  # {_help(key)}")
    return "\n\n".join([f"version = {VERSION}", *map("\n".join, tables.values())]) + "\n"


def differences(before: Recipe, after: Recipe) -> dict[str, str]:
    """Each key that differs, with a phrase that gives both values."""
    pairs = zip(_values(before), _values(after), strict=True)
    return {
        key: "{} was {} and is now {}".format(
            key, *("unset" if value is None else toml_value(value) for value in (old, new))
        )
        for (key, old), (_, new) in pairs
        if old != new
    }
