"""`gabctl recipe`: the built-in recipes and their keys."""

from typing import Annotated

import typer

from gabctl.cli import output
from gabctl.cli.options import JsonFlag, QuietFlag
from gabctl.cli.recipe.new import new
lazy from gabctl.train.recipe import Recipe, built_in, find_recipe, read_tables, to_toml

EXAMPLES = {"recipe": "gabctl recipe show gab1b > mine.toml"}

recipe = typer.Typer(help="Show and write training recipes.", no_args_is_help=True, rich_markup_mode=None)


@recipe.command(epilog=f"\b\nExample:\n  {EXAMPLES['recipe']}")
def show(
    name: Annotated[str, typer.Argument(metavar="NAME", help="A built-in recipe; see `gabctl recipe list`.")],
    as_json: JsonFlag = False,
    quiet: QuietFlag = False,
) -> None:
    """Print a built-in recipe."""
    path = find_recipe(name)
    tables = read_tables(path)
    if as_json:
        output.print_json(tables)
    else:
        print(output.inert(path.read_text("utf-8-sig")), end="")


@recipe.command("list", epilog="\b\nExample:\n  gabctl recipe list")
def list_recipes(as_json: JsonFlag = False, quiet: QuietFlag = False) -> None:
    """Name the built-in recipes."""
    openings = {name: path.read_text("utf-8").splitlines()[0] for name, path in built_in().items()}
    output.show(
        {name: line.removeprefix("# ").split(". ")[0].removesuffix(".") for name, line in openings.items()}, as_json
    )


@recipe.command(epilog="\b\nExample:\n  gabctl recipe keys")
def keys() -> None:
    """Print every recipe key with its default and its help."""
    print(to_toml(Recipe(), unset_keys=True), end="")


recipe.command(epilog="\b\nExample:\n  gabctl recipe new --time 2h -o mine.toml")(new)
