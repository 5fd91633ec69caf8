"""The figures of each model: as a table, and against the limits."""

import math
from typing import Any

from rich.console import Console
from rich.table import Table

from gabctl.cli import output
from gabctl.errors import GabError
from gabctl.infer.estimates import Ratio

_MEASURES = "loss", "bits_per_byte", "exact_match"


def figures_of(ratios: dict[str, Ratio], first: dict[str, Ratio]) -> dict[str, Any]:
    figures: dict[str, Any] = {}
    for name, ratio in ratios.items():
        figures[name], figures[f"{name}_standard_error"] = ratio.estimate()
        if name in first:
            figures[f"{name}_difference"], figures[f"{name}_difference_standard_error"] = ratio.minus(first[name])
    if loss := ratios.get("loss"):
        perplexity = math.inf if loss.value > 700 else math.exp(loss.value)
        figures |= {"perplexity": perplexity, "tokens": int(loss.counts.sum())}
    if right := ratios.get("exact_match"):
        figures |= {"correct": int(right.amounts.sum()), "questions": len(right.counts)}
    return figures


def _cell(result: dict[str, Any], key: str) -> str:
    value, error = result.get(key, ""), result.get(f"{key}_standard_error", math.nan)
    if not isinstance(value, float):
        return f"{value:,}" if isinstance(value, int) else output.inert(value)
    style = ".1%" if key.startswith("exact_match") else ",.2f" if key == "perplexity" else ".4f"
    return f"{value:{'+' * key.endswith('difference')}{style}}" + (f" ± {error:{style}}" if error >= 0 else "")


def print_table(results: list[dict[str, Any]]) -> None:
    """A column for each model."""
    keys = ["model", *(name + ending for name in _MEASURES for ending in ("", "_difference"))]
    keys[5:5] = ["perplexity", "tokens"]
    rows = [
        ["  difference" if key.endswith("difference") else key.replace("_", " "), *(_cell(r, key) for r in results)]
        for key in [*keys, "correct", "questions"]
        if any(key in result for result in results)
    ]
    table = Table.grid(padding=(0, 2))
    for row in rows:
        table.add_row(*row)
    Console(markup=False, highlight=False, emoji=False, width=10_000).print(table)  # so wide that no cell is cut


def check_limits(result: dict[str, Any], limits: dict[str, float | None]) -> None:
    if result.get("tokens") == 0 or result.get("questions") == 0:
        raise GabError("there was nothing to score. Text needs two tokens at least, and a conversation needs a reply.")
    for name, limit in limits.items():
        value, said = result.get(name), f"the {name.replace('_', ' ')} of {result['model']}"
        if value is not None and not math.isfinite(value):
            raise GabError(f"{said} is not finite.")
        if (
            value is not None
            and limit is not None
            and not (value >= limit if name == "exact_match" else value <= limit)
        ):
            raise GabError(
                f"{said} is {value:.4f}, {'below' if name == 'exact_match' else 'above'} the limit of {limit}."
            )
