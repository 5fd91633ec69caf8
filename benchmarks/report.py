"""The table, and the line that says where it was measured."""

import os
import platform
import sys
from collections.abc import Iterator, Mapping, Sequence
from importlib.metadata import PackageNotFoundError, version
from statistics import median

from benchmarks.harness import Figure, Row
from gabctl import threads

HEADER = "| Job | gabctl | Best peer | Ratio | Target | Met |\n| --- | --- | --- | --- | --- | --- |"


def hardware() -> str:
    from gabctl.checkup.machine import processor_name

    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    versions = [f"Python {platform.python_version()}"]
    for package in "gabctl", "mlx", "numba", "torch", "llama-cpp-python":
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


def _line(figure: Figure, ours: Sequence[float], peers: Mapping[str, Sequence[float]]) -> str:
    value, sign = median(ours), 1 if figure.is_rate else -1
    peer = ratio = ""
    targets, met = [], []
    if figure.ratio:
        targets.append(f"{figure.ratio:g}×")
    if peers:
        best = max(peers, key=lambda name: sign * median(peers[name]))
        times = (value / median(peers[best])) ** sign
        peer, ratio = f"{_cell(peers[best], figure.unit)} ({best})", f"{times:.2f}×"
        if figure.ratio:
            met.append(times >= figure.ratio)
    if figure.limit is not None:
        targets.append(f"{'over' if figure.is_rate else 'under'} {figure.limit:g} {figure.unit}")
        met.append(sign * value >= sign * figure.limit)
    verdict = "" if not met else "yes" if all(met) else "**no**"
    return f"| {figure.job} | {_cell(ours, figure.unit)} | {peer} | {ratio} | {', '.join(targets)} | {verdict} |"


def lines(row: Row, samples: Mapping[str, Sequence[Sequence[float | None]]]) -> Iterator[tuple[str, str]]:
    """For each figure, its line of the table and a plain line with every contender's result."""
    for index, figure in enumerate(row.figures):
        values = {
            name: [value for sample in rounds for value in sample[index : index + 1] if value is not None]
            for name, rounds in samples.items()
        }
        values = {name: rounds for name, rounds in values.items() if rounds}
        everyone = "; ".join(f"{name} {_cell(rounds, figure.unit)}" for name, rounds in values.items())
        yield _line(figure, values.pop(row.ours.name), values), everyone
