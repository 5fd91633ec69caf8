"""Recipes as TOML text, and their differences in words."""

import re
from typing import Any

import msgspec
import tomlkit

from gabctl.errors import InputError
from gabctl.train.recipe.schema import KEYS, METHOD_TABLES, VERSION, Recipe, help_of

_SETTING_WIDTH = 28


def _item(value: Any) -> Any:
    if isinstance(value, dict):
        table = tomlkit.inline_table()
        table.update(value)
        return table
    return tomlkit.item(value)


def _encodable(text: str) -> str:
    if name := re.search(r'"[^"]*[\ud800-\udfff][^"]*"', text):
        raise InputError(f"{name[0]} is not a UTF-8 name, so a recipe cannot hold it. Rename it.")
    return text


def toml_value(value: Any) -> str:
    return _encodable(_item(value).as_string())


def values(recipe: Recipe) -> dict[str, Any]:
    """Every key with its value, or with None if it is left to be worked out."""
    tables, found = msgspec.to_builtins(recipe), dict.fromkeys(KEYS)
    for key, declared in KEYS.items():
        table, name = key.split(".")
        try:
            msgspec.convert(value := tables[table][name], declared)
        except msgspec.ValidationError:
            continue
        found[key] = None if value in ("", (), {}) else value
    return found


def to_toml(recipe: Recipe, *, unset_keys: bool = False, method_table: str = "") -> str:
    """A recipe's text, each key with its help. Another method's table is left out while it holds only defaults."""
    tables: dict[str, Any] = {}
    wanted = {method_table, *(key.split(".")[0] for key in differences(Recipe(), recipe))}
    for key, value in values(recipe).items():
        table, name = key.split(".")
        if table in METHOD_TABLES - wanted and not unset_keys:
            continue
        if value is not None:
            item = _item(value).comment(help_of(key))
            item.trivia.comment_ws = " " * max(_SETTING_WIDTH - len(f"{name} = {item.as_string()}"), 0) + "  "
            tables.setdefault(table, tomlkit.table()).add(name, item)
        elif unset_keys:
            comment = tomlkit.comment(f"{name} =".ljust(_SETTING_WIDTH) + f"# {help_of(key)}")
            tables.setdefault(table, tomlkit.table()).add(comment)
    return _encodable(tomlkit.dumps({"version": VERSION} | tables))


def differences(before: Recipe, after: Recipe) -> dict[str, str]:
    """Each key that differs, with a phrase that gives both values."""

    def shown(value: Any) -> str:
        return "unset" if value is None else toml_value(value)

    old, new = values(before), values(after)
    return {key: f"{key} was {shown(old[key])} and is now {shown(new[key])}" for key in KEYS if old[key] != new[key]}
