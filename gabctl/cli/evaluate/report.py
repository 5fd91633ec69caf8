"""The figures of each model: as tables, and against the limits."""

import io
import math
from collections.abc import Sequence
from typing import Any, Literal

from rich.console import Console
from rich.table import Column, Table

from gabctl.cli import output
from gabctl.errors import GabError
from gabctl.infer.estimates import Ratio
from gabctl.infer.scoring import perplexity

Result = dict[str, Any]

_SHARES = "top_agreement", "exact_match", "number_match", "json_match", "unseen_match", "valid_json", "preferred"
_ROWS = (
    *("model", "loss", "bits_per_byte", "perplexity", "tokens", "kl", *_SHARES),
    *("correct", "questions", "seen_in_training", "cut_off", "pairs"),
)
_COMPARED = "loss", "bits_per_byte", "exact_match", "number_match", "json_match", "preferred"
_SHOWN_CHARACTERS = 200
_SHOWN_FIELDS = 40


def figures_of(ratios: dict[str, Ratio], first: dict[str, Ratio]) -> Result:
    """Each score with its error, and its difference from the `first` model's where that has one."""
    figures: Result = {}
    for name, ratio in ratios.items():
        figures[name], figures[f"{name}_standard_error"] = ratio.estimate()
        if name in first and name in _COMPARED and len(ratio.counts) == len(first[name].counts):
            figures[f"{name}_difference"], figures[f"{name}_difference_standard_error"] = ratio.minus(first[name])
    if loss := ratios.get("loss"):
        figures |= {"perplexity": perplexity(loss.value), "tokens": int(loss.counts.sum())}
    return figures


def _cell(result: Result, key: str) -> str:
    value, error = result.get(key), result.get(f"{key}_standard_error", math.nan)
    if not isinstance(value, float):
        return f"{value:,}" if isinstance(value, int) else value or ""
    style = ".1%" if key.startswith(_SHARES) else {"perplexity": ",.2f", "kl": ".3g"}.get(key, ".4f")
    return f"{value:{'+' * key.endswith('difference')}{style}}" + (f" ± {error:{style}}" if error >= 0 else "")


def _label(key: str, result: Result) -> str:
    if key.endswith("difference"):
        return "  difference"
    special = {"exact_match": f"{result.get('match')} match", "kl": "KL divergence", "unseen_match": "  unseen only"}
    return special.get(key, key.replace("_", " ").replace("json", "JSON"))


def print_rows(rows: Sequence[Sequence[str]], justify: Literal["left", "right"] = "left") -> None:
    table = Table.grid(Column(), *(Column(justify=justify) for _ in rows[0][1:]), padding=(0, 2))
    for row in rows:
        table.add_row(*map(output.inert, row))
    # It is so wide that no cell is cut. It does not print, since Rich would end the program at a closed pipe.
    console = Console(file=(drawn := io.StringIO()), markup=False, highlight=False, emoji=False, width=10_000)
    console.print(table)
    print("\n".join(line.rstrip() for line in drawn.getvalue().splitlines()))


def _one_line(text: str) -> str:
    line = "\\n".join(text.splitlines())
    return (
        line
        if len(line) <= _SHOWN_CHARACTERS
        else f"{line[: _SHOWN_CHARACTERS // 2]} … {line[-_SHOWN_CHARACTERS // 2 :]}"
    )


def print_results(results: list[Result]) -> None:
    """A column for each model, then where each one's answers go wrong."""
    keys = [key + ending for key in _ROWS for ending in ("", "_difference")]
    shown = [key for key in keys if any(r.get(key) is not None and (key != "cut_off" or r[key]) for r in results)]
    print_rows([[_label(key, results[0]), *(_cell(result, key) for result in results)] for key in shown])
    for result in results:
        of = f" of {output.inert(result['model'])}" * (len(results) > 1)
        if table := result.get("confusion"):
            print(f"\nAnswers{of}, with a row for each expected class:")
            _print_confusion(table)
        if fields := result.get("fields"):
            print(f"\nFields{of}, worst first:")
            worst = sorted(fields, key=fields.get)[:_SHOWN_FIELDS]
            print_rows([[f"  {_one_line(name)}", f"{fields[name]:.1%}"] for name in worst], "right")
        if misses := result.get("misses"):
            print(f"\n{len(misses)} of the {result['questions'] - result['correct']:,} misses{of}:")
            for miss in misses:
                texts = miss | {"answer": "(too long to ask)"} if miss["answer"] is None else miss
                lines = (f"  {key:<8}  {_one_line(texts[key])}" for key in ("question", "expected", "answer"))
                print(output.inert("\n".join(["", *lines])))


def _print_confusion(table: dict[str, dict[str, int]]) -> None:
    """Where the names would make it too wide, the rows are numbered and the columns take their numbers."""
    names = [_one_line(name) for name in next(iter(table.values()))]
    if sum(len(name) + 2 for name in names) + max(map(len, names)) > 100:
        columns = [*map(str, range(1, len(names))), names[-1]]
        names = [f"{number:>2} {name}" for number, name in enumerate(names, 1)]
    else:
        columns = names
    rows = (
        [f"  {name}", *(f"{n:,}" if n else "·" for n in row.values())]
        for name, row in zip(names, table.values(), strict=False)
    )
    print_rows([["", *columns], *rows], "right")


def check_limits(result: Result, limits: dict[str, float | None]) -> None:
    if result.get("tokens") == 0 or result.get("questions") == 0:
        raise GabError("there was nothing to score. Text needs two tokens at least, and a conversation needs a reply.")
    for name, limit in limits.items():
        if (value := result.get(name)) is None:
            continue
        said, floor = f"the {_label(name, result)} of {result['model']}", name == "exact_match"
        if not math.isfinite(value):
            raise GabError(f"{said} is not finite.")
        if limit is not None and not (value >= limit if floor else value <= limit):
            raise GabError(f"{said} is {value:.4f}, {'below' if floor else 'above'} the limit of {limit}.")
