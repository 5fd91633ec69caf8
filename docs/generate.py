"""Write the reference pages, commands.md and recipes.md, from the code. `make docs` runs this."""

import html
import inspect
import re
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path
from typing import Any

import typer

from gabctl.cli import app
from gabctl.train.recipe import Recipe, built_in, to_toml

_NOTICE = "<!-- Written by `make docs` from the code. Edit the help text there, or docs/generate.py. -->"

_HABITS = """\
`gabctl COMMAND --help` shows the same text as this page. [Scripting in CI](ci.md) covers output, exit statuses and
environment variables.

| Word | Stands for |
| --- | --- |
| MODEL | A weights file, a folder that holds one, a run, or a Hub repository such as `gszauer/Gab1B` |
| VOCAB | A `vocab.json`, or a MODEL |
| INPUT | Files, folders, globs, or `-` for stdin |
| RECIPE | A TOML file or the name of a built-in one; see [Recipes](recipes.md) |"""

_USING_RECIPES = """\
A recipe is a TOML file that describes a training run. Every key has a default, and an unknown key is an error. A
fine-tuning recipe has no `[model]` table, because the shape comes from `--from`. Without a recipe, a command with
`--from` runs `auto`.

```
gabctl recipe show mini > mine.toml                  # start from a built-in one
gabctl pretrain mine.toml --set train.steps=600      # change a key for one run
gabctl pretrain mine.toml --dry-run                  # see the size, schedule and memory first
```

A run folder keeps its recipe, with every default worked out, as `recipe.toml`."""


def _cell(text: str) -> str:
    """Help text in a table. Outside backticks, a marker such as <think> would be taken for HTML."""
    parts = re.split("(`[^`]*`)", " ".join(text.split()))
    return "".join(part if part.startswith("`") else html.escape(part, quote=False) for part in parts).replace(
        "|", r"\|"
    )


def _commands(group: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    for name in group.list_commands(None):
        if hasattr(command := group.commands[name], "commands"):
            yield from _commands(command, f"{prefix}{name} ")
        elif not command.hidden:
            yield f"{prefix}{name}", command


def _command_section(name: str, command: Any) -> str:
    context = typer.Context(command, info_name=name)
    usage = " ".join(command.collect_usage_pieces(context)).replace("{", "").replace("}", "").replace("......", "...")
    records = filter(None, (parameter.get_help_record(context) for parameter in command.params))
    rows = [f"| {_cell(f'`{flag}`')} | {_cell(text)} |" for flag, text in records]
    example = inspect.cleandoc("\n" + command.epilog.partition("Example:\n")[2])
    parts = [
        f"## {name}",
        f"`gabctl {name} {usage}`",
        *map(_cell, command.help.replace("\b", "").split("\n\n")),
        "\n".join(["| Argument or flag | Meaning |", "| --- | --- |", *rows]) if rows else "",
        f"```\n{example}\n```",
    ]
    return "\n\n".join(filter(None, parts))


def commands_page() -> str:
    commands = dict(_commands(typer.main.get_command(app.build()), ""))
    summaries = {name: command.help.split("\n\n")[0] for name, command in commands.items()}
    contents = [f"| [`{name}`](#{name.replace(' ', '-')}) | {_cell(text)} |" for name, text in summaries.items()]
    table = "\n".join(["| Command | Does |", "| --- | --- |", *contents])
    sections = [_command_section(name, command) for name, command in commands.items()]
    return "\n\n".join(["# Commands", _NOTICE, table, _HABITS, *sections]) + "\n"


def recipes_page() -> str:
    rows = []
    for name, path in built_in().items():
        opening = takewhile(lambda line: line.startswith("#"), path.read_text("utf-8").splitlines())
        rows.append(f"| [`{name}`](../recipes/{path.name}) | {_cell(' '.join(line[1:] for line in opening))} |")
    parts = [
        "# Recipes",
        _NOTICE,
        _USING_RECIPES,
        "## Built-in recipes",
        "\n".join(["| Name | What it is |", "| --- | --- |", *rows]),
        "## Every key",
        "With its default. A key that is commented out is worked out when the run starts, as its help says.",
        f"```toml\n{to_toml(Recipe(), unset_keys=True)}```",
    ]
    return "\n\n".join(parts) + "\n"


PAGES = {"commands.md": commands_page, "recipes.md": recipes_page}

if __name__ == "__main__":
    for page, make in PAGES.items():
        Path(__file__).with_name(page).write_text(make(), "utf-8")
