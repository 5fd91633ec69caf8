"""A run's metrics as a TensorBoard event file."""

import time
from collections.abc import Iterable, Iterator
from importlib.util import find_spec

lazy from tensorboard.compat.proto.event_pb2 import Event, SessionLog
lazy from tensorboard.compat.proto.summary_pb2 import Summary
lazy from tensorboard.summary.writer.record_writer import RecordWriter

from gabctl.errors import InputError
from gabctl.installing import extra_command
from gabctl.runs.metrics import Metrics, figures
from gabctl.runs.writer import RunWriter

_POINTS = 1000  # TensorBoard shows no more of a curve
_LONGEST_GAP = 100


def require_tensorboard() -> None:
    if not find_spec("tensorboard"):
        raise InputError(f"TensorBoard is not installed. Train without it, or run: {extra_command('tensorboard')}")


class EventFile:
    """Each sitting writes it anew from `metrics.jsonl`, so that even after a crash each step is there once."""

    def __init__(self, run: RunWriter, steps: int) -> None:
        self._run, self._every = run, min(max(steps // _POINTS, 1), _LONGEST_GAP)
        run.tensorboard.mkdir(exist_ok=True)
        for old in run.tensorboard.glob("events.out.tfevents.*.gabctl"):
            old.unlink()
        self._path, now = run.tensorboard / f"events.out.tfevents.{time.time_ns()}.gabctl", time.time()
        # The second event makes a TensorBoard that is already running forget the old file.
        restart = Event(wall_time=now, step=0, session_log=SessionLog(status=SessionLog.START))
        self._write([Event(wall_time=now, file_version="brain.Event:2"), restart])
        began = now - run.metrics.latest().get("seconds", 0)
        self._write(event for line in run.metrics for event in self._events(line, began + line.get("seconds", 0)))

    def add(self, line: Metrics) -> None:
        self._write(self._events(line, time.time()))

    def _events(self, line: Metrics, when: float) -> Iterator[Event]:
        if line["step"] % self._every == 0 or any(key.startswith(("val_", "model_step")) for key in line):
            values = [Summary.Value(tag=name, simple_value=value) for name, value in figures(line).items()]
            yield Event(wall_time=when, step=line["step"], summary=Summary(value=values))

    def _write(self, events: Iterable[Event]) -> None:
        with self._path.open("ab") as file:
            for event in events:
                RecordWriter(file).write(event.SerializeToString())
