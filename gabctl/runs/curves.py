"""A run's metrics as curves of a few hundred points, however long the run."""

from array import array
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gabctl.errors import InputError
from gabctl.runs.folder import Run
from gabctl.runs.metrics import figures


class Curve(NamedTuple):
    x: np.ndarray
    y: np.ndarray

    def thinned(self, points: int) -> Curve:
        """At most this many points, each the mean of its neighbours."""
        starts = np.unique(np.linspace(0, len(self.x), points, endpoint=False).astype(int))
        counts = np.diff(starts, append=len(self.x))
        return Curve(np.add.reduceat(self.x, starts) / counts, np.add.reduceat(self.y, starts) / counts)


def read_curves(folder: Path, against: str) -> dict[str, Curve]:
    """A curve for each of the run's `figures`, `against` tokens, step or seconds."""
    run = Run(folder.parent if folder.name == "metrics.jsonl" else folder)
    if not run.metrics.path.is_file():
        raise InputError(f"{folder} has no metrics.jsonl, so it is not a run. Runs are under runs/ by default.")
    points: dict[str, array[float]] = defaultdict(lambda: array("d"))
    for metrics in run.metrics:
        x = metrics.get(against, 0 if metrics["step"] == 0 else None)
        for name, y in figures(metrics).items():
            if isinstance(x, int | float) and name not in ("tokens", "seconds"):
                points[name].extend((x, y))
    if not points:
        raise InputError(f"{run.metrics.path} holds no steps yet.")
    return {name: Curve(*np.frombuffer(values).reshape(-1, 2).T) for name, values in points.items()}
