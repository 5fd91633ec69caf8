"""A run's `metrics.jsonl`: a line for each step."""

import json
import math
import mmap
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

type Metrics = dict[str, Any]

_RECENT_STEPS = 20


def _parse(line: bytes) -> Metrics | None:
    with suppress(ValueError, RecursionError):
        metrics = json.loads(line)
        if isinstance(metrics, dict) and isinstance(metrics.get("step"), int):
            return metrics
    return None


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < math.inf


def figures(metrics: Metrics) -> dict[str, float]:
    """A line's finite numbers by name. The load becomes the busiest and the idlest expert's, over an even one."""
    named = {name: value for name, value in metrics.items() if name not in ("step", "model_step")}
    if "reward" in metrics:  # a policy gradient's loss measures nothing
        named.pop("loss", None)
    if isinstance(by_folder := metrics.get("val_losses"), dict):
        named |= {f"val_losses/{folder}": loss for folder, loss in by_folder.items()}
    if isinstance(load := metrics.get("expert_load"), list) and load and all(map(_is_number, load)):
        named |= {"busiest_expert": max(load) * len(load), "idlest_expert": min(load) * len(load)}
    return {name: value for name, value in named.items() if _is_number(value)}


class MetricsLog:
    """Readers get whole lines only, because a run in progress may be halfway through its last."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @property
    def size(self) -> int:
        return self.path.stat().st_size if self.path.exists() else 0

    def __iter__(self) -> Iterator[Metrics]:
        with self.path.open("rb") as file:
            yield from filter(None, map(_parse, file))

    def _backwards(self) -> Iterator[tuple[int, Metrics]]:
        """Each line from the last to the first, after the offset at which it ends."""
        if not self.size:
            return
        with self.path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            end = content.rfind(b"\n") + 1
            while end:
                start = content.rfind(b"\n", 0, end - 1) + 1
                if metrics := _parse(content[start:end]):
                    yield end, metrics
                end = start

    def latest(self) -> Metrics:
        return next((metrics for _, metrics in self._backwards()), {})

    def _holding(self, text: bytes) -> list[Metrics]:
        if not self.size:
            return []
        with self.path.open("rb") as file:
            return [metrics for line in file if text in line and (metrics := _parse(line))]

    def evaluations(self) -> list[Metrics]:
        """The lines that have a finite held-out loss or reward."""
        lines = self._holding(b'"val_')
        return [metrics for metrics in lines if isinstance(metrics.get("val_loss", metrics.get("val_reward")), float)]

    def warnings(self) -> dict[str, str]:
        """What the run has said about its health, by the name of the fault."""
        lines = (metrics for metrics in self._holding(b'"warnings"') if isinstance(metrics.get("warnings"), dict))
        return {name: f"step {line['step']:,}: {text}" for line in lines for name, text in line["warnings"].items()}

    def recent(self, name: str) -> float | None:
        """A figure's mean over the last few steps."""
        lines = (metrics for _, metrics in islice(self._backwards(), _RECENT_STEPS))
        values = [metrics[name] for metrics in lines if _is_number(metrics.get(name))]
        return sum(values) / len(values) if values else None

    def end_before(self, step: int) -> int:
        """The offset at which the lines before this step end."""
        return next((end for end, metrics in self._backwards() if metrics["step"] < step), 0)
