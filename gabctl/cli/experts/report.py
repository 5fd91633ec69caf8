"""The experts' load and favoured tokens, on a terminal or as JSON."""

import shutil
import sys
from typing import Any

import numpy as np

from gabctl.cli import output
from gabctl.experts.observing import Observation
from gabctl.experts.usage import DEAD_BELOW, Usage

_FEWEST_ASSIGNMENTS = 100  # for each expert, at which chance moves an even load by a tenth
# From dead to overloaded. The shades say it all where there is no colour, and the colours are xterm's.
_SHADES = "·░▒▓█#"
_COLOURS = "38;5;244", "38;5;31", "38;5;37", "38;5;143", "38;5;214", "38;5;160;48;5;196"
_EDGES = DEAD_BELOW, 0.5, 1.0, 1.5  # times an even share
_MARGIN = 30  # columns beside a heat map


def warn_if_few(name: str, observation: Observation) -> None:
    needed = _FEWEST_ASSIGNMENTS * observation.experts // observation.chosen.shape[-1]
    if (tokens := len(observation.ids)) < needed:
        output.warn(f"{name} gave {tokens:,} tokens. Below {needed:,}, an expert may seem unused by chance.")


def usage_fields(usage: Usage, first: Usage) -> dict[str, Any]:
    fields = {"data": usage.name, "tokens": len(usage.observation.ids), "load": usage.load.tolist()}
    fields |= {"dead": usage.dead, "overloaded": usage.overloaded, "favoured_tokens": usage.favourites}
    return fields if usage is first else fields | {"difference": usage.difference(first).tolist()}


def _cell(level: int, width: int = 1) -> str:
    shade = _SHADES[level] * width
    return f"\x1b[{_COLOURS[level]}m{shade}\x1b[0m" if output.takes_colour(sys.stdout) else shade


def _print_heat_map(usage: Usage, first: Usage, columns: int) -> None:
    relative, count = usage.relative_load, usage.observation.experts
    levels = np.where(relative > usage.overloaded_above, len(_EDGES) + 1, np.digitize(relative, _EDGES))
    width = min(max((columns - _MARGIN) // count, 1), 3)
    step = 1 if width > len(str(count - 1)) else 4
    dead, overloaded = (sum(map(len, blocks)) for blocks in (usage.dead, usage.overloaded))
    print(output.inert(usage.name), end=": ")
    print(
        f"{len(usage.observation.ids):,} tokens. Of {relative.size:,} experts, {dead} dead and {overloaded} overloaded."
    )
    numbers = "".join(f"{expert:<{step * width}}" for expert in range(0, count, step))[: count * width]
    print(f"block {numbers}  busiest{'' if usage is first else '  differs'}")
    for block, (row, moved) in enumerate(zip(levels, usage.difference(first), strict=True)):
        cells = "".join(_cell(level, width) for level in row)
        print(f"{block:>5} {cells}  {relative[block].max():>6.1f}×{'' if usage is first else f'  {moved:>7.0%}'}")
    print()


def _print_favourites(usage: Usage, block: int, columns: int) -> None:
    print(f"\nBlock {block} on {output.inert(usage.name)}:\nexpert   load  favours")
    for expert, tokens in enumerate(usage.favourites[block]):
        line = f"{expert:>6} {usage.load[block, expert]:>6.1%} "
        for token in map(repr, tokens):  # which spells out control codes
            line += f" {token}" if len(line) + len(token) < columns else ""
        print(line.rstrip())


def print_usages(usages: list[Usage], block: int) -> None:
    columns, limit = shutil.get_terminal_size().columns, usages[0].overloaded_above
    for usage in usages:
        _print_heat_map(usage, usages[0], columns)
    ends = [*(edge for edge in _EDGES if edge < limit), limit]
    keys = [f"{_cell(level)} {'to' if level else 'dead, to'} {end:g}" for level, end in enumerate(ends)]
    print("Times an even load:", *keys, f"{_cell(-1)} overloaded", sep="  ")
    for usage in usages:
        _print_favourites(usage, block, columns)
