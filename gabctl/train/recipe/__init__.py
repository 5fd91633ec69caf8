"""Recipes: finding one by its name, and loading it."""

from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path

from gabctl.errors import InputError
from gabctl.train.recipe.schema import Recipe
from gabctl.train.recipe.tables import Tables, overlay, parse_changes, parse_tables, read_tables, to_recipe
from gabctl.train.recipe.writing import differences, to_toml, toml_value, values


def built_in() -> dict[str, Path]:
    """The shipped recipes by name. A wheel holds them inside the package, a source tree beside it."""
    package = Path(__file__).parents[2]
    folder = package / "recipes" if (package / "recipes").is_dir() else package.parent / "recipes"
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


def find_recipe(name: str) -> Path:
    path, shipped = Path(name), built_in()
    if path.exists() and not path.is_dir():
        return path
    if path.stem in shipped and str(path) in (path.stem, f"{path.stem}.toml", f"recipes/{path.stem}.toml"):
        return shipped[path.stem]
    hint = "".join(f" Did you mean {match}?" for match in get_close_matches(path.stem.lower(), shipped, 1))
    raise InputError(f"{name} is no recipe file, nor one of the built-in {', '.join(shipped)}.{hint}")


def load_recipe(name: str, changes: Sequence[str] = ()) -> Recipe:
    """A file or built-in recipe, with `--set` changes."""
    return to_recipe(overlay(read_tables(find_recipe(name)), parse_changes(changes)))
