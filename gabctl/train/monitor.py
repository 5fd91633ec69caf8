"""Where a step's metrics go: past the run's health, into `metrics.jsonl`, and to TensorBoard."""

import logging

import msgspec

from gabctl.files import write_whole
from gabctl.infer.estimates import Ratio
from gabctl.runs.folder import VERSION
from gabctl.runs.metrics import Metrics
from gabctl.runs.writer import RunWriter
from gabctl.train.health import Examiner, Health, HeldOut
from gabctl.train.recipe import Recipe
lazy from gabctl.runs.tensorboard import EventFile

log = logging.getLogger(__name__)


class Monitor:
    def __init__(self, run: RunWriter, recipe: Recipe, health: Health, usual_lr: float) -> None:
        self._run, self._examiner = run, Examiner(health, recipe, usual_lr)
        self._events = EventFile(run, recipe.train.steps) if recipe.train.tensorboard else None

    def record(self, line: Metrics, held_out: Ratio | None) -> None:
        """Complete the line in place, and write it. `held_out` is what was measured at this step; lower is better."""
        measured = HeldOut(line["step"], held_out.amounts.tolist(), held_out.counts.tolist()) if held_out else None
        faults = self._examiner.observe(line, measured)
        if faults:
            line["warnings"] = line.get("warnings", {}) | faults
        self._run.append_metrics(line)
        if self._events:
            self._events.add(line)
        for text in faults.values():
            log.warning(f"step {line['step']:,}: {text}")
        for kept in measured, self._examiner.health.lowest_held_out:
            if kept and kept.step == line.get("model_step"):
                self._keep(kept)
                break

    def _keep(self, held_out: HeldOut) -> None:
        """The model's held-out losses by example, which let two runs be compared in pairs."""
        with self._run.publishing(self._run.held_out) as path, write_whole(path) as file:
            file.write(msgspec.json.encode({"version": VERSION} | msgspec.structs.asdict(held_out)))
