"""The panels of `gabctl plot`, drawn by Matplotlib or in text."""

from collections.abc import Iterator
from typing import BinaryIO

import numpy as np
lazy from rich.text import Text

from gabctl.cli import output
from gabctl.errors import InputError
from gabctl.installing import extra_command
from gabctl.runs.curves import Curve

type Runs = dict[str, dict[str, Curve]]
type Lines = list[tuple[int, Curve]]  # each with the number of its run

POINTS = 400
_PANELS = {
    "Training loss": ("loss",),
    "Held-out loss": ("val_loss",),
    "Divergence from the teacher": ("teacher_kl",),
    "Margin of the chosen replies": ("margin",),
    "Share of held-out pairs preferred": ("val_preferred",),
    "Reward": ("reward",),
    "Held-out reward": ("val_reward",),
    "Tokens in a reply": ("reply_tokens",),
    "Share of groups with equal rewards": ("no_signal",),
    "Gradient norm": ("gradient_norm",),
    "Tokens a second": ("tokens_per_second",),
    "Share of assignments dropped": ("dropped",),
    "Busiest and idlest expert (1 is even)": ("busiest_expert", "idlest_expert"),
}
_HEADLINES = {"loss": "loss", "val_loss": "held-out", "reward": "reward", "val_reward": "held-out"}
_MARKS = "*o+x#@%&"
_COLOURS = "cyan", "yellow", "magenta", "green", "red", "blue"
_TEXT_ROWS, _LABEL_WIDTH = 9, 9


def _panels(runs: Runs, points: int) -> Iterator[tuple[str, Lines]]:
    for title, names in _PANELS.items():
        lines = [(n, run[name].thinned(points)) for n, run in enumerate(runs.values()) for name in names if name in run]
        if any(curve.y.any() or names != ("dropped",) for _, curve in lines):
            yield title, lines


def draw_picture(runs: Runs, against: str, file: BinaryIO, kind: str) -> None:
    try:
        from matplotlib.figure import Figure
        from matplotlib.lines import Line2D
        from matplotlib.ticker import EngFormatter
    except ImportError:
        raise InputError(f"a picture needs Matplotlib. Leave out -o, or run: {extra_command('plot')}") from None

    panels = list(_panels(runs, POINTS))
    rows = (len(panels) + 1) // 2
    figure = Figure(figsize=(11, 3.6 * rows), layout="constrained")
    for panel, (title, lines) in enumerate(panels, 1):
        axes = figure.add_subplot(rows, 2, panel, title=title, xlabel=against)
        for number, curve in lines:
            axes.plot(*curve, color=f"C{number}", linewidth=1.2, marker="." if len(curve.x) < 40 else None)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.3)
    keys = [Line2D([], [], color=f"C{number}") for number in range(len(runs))]
    legend = figure.legend(keys, list(runs), loc="outside upper center", ncols=min(len(runs), 4), frameon=False)
    for label in legend.get_texts():
        label.set_parse_math(False)
    figure.savefig(file, format=kind, dpi=120)


def _number(value: float) -> str:
    return output.scaled(value, "").strip() if value >= 1000 else f"{value:.3g}"


def _grid(lines: Lines, columns: int, right: float, low: float, high: float) -> np.ndarray:
    """For each cell, the number of the run that crosses it, or -1."""
    grid = np.full((_TEXT_ROWS, columns), -1)
    for number, curve in lines:
        columns_at = curve.x / (right or 1) * (columns - 1)
        crossed = np.arange(round(columns_at.min()), round(columns_at.max()) + 1).clip(0)
        heights = (high - np.interp(crossed, columns_at, curve.y)) / (high - low or 1) * (_TEXT_ROWS - 1)
        grid[np.rint(heights).astype(int), crossed] = number
    return grid


def draw_text(runs: Runs, against: str) -> None:
    """Runs differ in mark as well as colour, so the drawing survives a pipe."""

    def mark(number: int) -> tuple[str, str]:
        return (_MARKS[number % len(_MARKS)], _COLOURS[number % len(_COLOURS)]) if number >= 0 else (" ", "")

    console = output.console()
    columns = min(max(console.width - _LABEL_WIDTH - 3, 20), 100)
    for number, (name, run) in enumerate(runs.items()):
        latest = (f"{label} {run[key].y[-1]:.4f}" for key, label in _HEADLINES.items() if key in run)
        console.print(Text.assemble(mark(number), f" {name}: {', '.join(latest)}"))
    right = max(curve.x.max() for run in runs.values() for curve in run.values())
    for title, lines in _panels(runs, columns):
        low, high = min(curve.y.min() for _, curve in lines), max(curve.y.max() for _, curve in lines)
        console.print(f"\n{title}", style="bold")
        for row, cells in enumerate(_grid(lines, columns, right, low, high)):
            label = "" if row % 4 else _number(high - (high - low) * row / (_TEXT_ROWS - 1))
            console.print(Text.assemble(f"{label:>{_LABEL_WIDTH}} |", *map(mark, cells)))
        console.print(f"{'0':>{_LABEL_WIDTH + 2}}" + f" {_number(right)} {against}".rjust(columns, "-"))
