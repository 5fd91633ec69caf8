"""The table, and the line that says where it was measured."""

import os
import platform
import sys
from collections.abc import Iterator, Sequence
from importlib.metadata import PackageNotFoundError, version
from statistics import median

from benchmarks.harness import Figure, Results, Row
from gabctl import threads
lazy from gabctl.checkup.machine import processor_name

HEADER = "| Job | gabctl | Beside | Ratio | Target | Met |\n| --- | --- | --- | --- | --- | --- |"


def hardware() -> str:
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    versions = [f"Python {platform.python_version()}"]
    for package in "gabctl", "mlx", "numba", "torch", "peft", "llama-cpp-python":
        try:
            versions.append(f"{package} {version(package)}")
        except PackageNotFoundError:
            continue
    return (
        f"{processor_name()}, {threads.count()} threads, {memory / 1e9:.0f} GB, {sys.platform}; {', '.join(versions)}. "
        "Medians, ± half the range of the rounds."
    )


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _cell(values: Sequence[float], unit: str) -> str:
    middle = median(values)
    spread = f" ±{(max(values) - min(values)) / 2 / abs(middle):.0%}" if len(set(values)) > 1 and middle else ""
    return f"{_number(middle)} {unit}{spread}"


def _line(figure: Figure, ours: Sequence[float], peers: Results) -> str:
    value, sign = median(ours), 1 if figure.is_rate else -1
    peer = ratio = ""
    targets, met = [], []
    if figure.ratio:
        targets.append(f"{figure.ratio:g}×")
    if figure.share:
        targets.append(f"at {'least' if figure.is_rate else 'most'} {figure.share:.0%}")
    if ranking := figure.ranking(peers):
        name, theirs = next(iter(ranking.items()))
        peer = f"{_cell(figure.values(peers[name]), figure.unit)} ({name})"
        ratio = f"{value / theirs:.0%} of it" if figure.share else f"{(value / theirs) ** sign:.2f}×"
        if figure.ratio:
            met.append((value / theirs) ** sign >= figure.ratio)
        if figure.share:
            met.append(sign * value >= sign * figure.share * theirs)
    if figure.limit is not None:
        targets.append(f"{'over' if figure.is_rate else 'under'} {figure.limit:g} {figure.unit}")
        met.append(sign * value >= sign * figure.limit)
    verdict = "" if not met else "yes" if all(met) else "**no**"
    return f"| {figure.job} | {_cell(ours, figure.unit)} | {peer} | {ratio} | {', '.join(targets)} | {verdict} |"


def lines(row: Row, results: Results) -> Iterator[tuple[str, str]]:
    """For each figure, its line of the table and a plain line with every contender's result."""
    peers = {name: rounds for name, rounds in results.items() if name != row.ours.name}
    for figure in row.figures:
        names = row.ours.name, *figure.ranking(peers)
        everyone = "; ".join(f"{name} {_cell(figure.values(results[name]), figure.unit)}" for name in names)
        yield _line(figure, figure.values(results[row.ours.name]), peers), everyone
