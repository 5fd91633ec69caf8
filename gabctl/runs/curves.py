"""A run's metrics as curves of a few hundred points, however long the run."""

from array import array
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gabctl.errors import InputError
from gabctl.runs.folder import Run
from gabctl.runs.metrics import Metrics


class Curve(NamedTuple):
    x: np.ndarray
    y: np.ndarray

    def thinned(self, points: int) -> Curve:
        """At most this many points, each the mean of its neighbours."""
        starts = np.unique(np.linspace(0, len(self.x), points, endpoint=False).astype(int))
        counts = np.diff(starts, append=len(self.x))
        return Curve(np.add.reduceat(self.x, starts) / counts, np.add.reduceat(self.y, starts) / counts)


def _figures(metrics: Metrics) -> Iterator[tuple[str, object]]:
    for name in "loss", "val_loss", "tokens_per_second":
        yield name, metrics.get(name)
    load = metrics.get("expert_load")
    if isinstance(load, list) and load and all(isinstance(share, int | float) for share in load):
        yield "busiest_expert", max(load) * len(load)
        yield "idlest_expert", min(load) * len(load)


def read_curves(folder: Path, against: str) -> dict[str, Curve]:
    """Losses, speed, and the busiest and idlest experts' load over an even one; `against` tokens, step or seconds."""
    run = Run(folder.parent if folder.name == "metrics.jsonl" else folder)
    if not run.metrics.path.is_file():
        raise InputError(f"{folder} has no metrics.jsonl, so it is not a run. Runs are under runs/ by default.")
    points: dict[str, array[float]] = defaultdict(lambda: array("d"))
    for metrics in run.metrics:
        x = metrics.get(against, 0 if metrics["step"] == 0 else None)
        for name, y in _figures(metrics):
            if isinstance(x, int | float) and isinstance(y, int | float):
                points[name].extend((x, y))
    if not points:
        raise InputError(f"{run.metrics.path} holds no steps yet.")
    return {name: Curve(*np.frombuffer(values).reshape(-1, 2).T) for name, values in points.items()}
