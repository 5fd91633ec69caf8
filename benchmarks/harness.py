"""Rows of the benchmark, and how one is measured.

Every contender has a process of its own, so no two share a thread pool, an allocator or an instruction-set switch.
They take turns round by round, which spreads the machine's drift over all of them.
"""

import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

CACHE = Path(os.environ.get("GABCTL_BENCH_CACHE") or Path(__file__).parent.parent / "build" / "bench")
GABCTL = (sys.executable, "-m", "gabctl")

# One round's result: a value for each of the row's figures, with None for one that this contender does not have.
type Sample = float | tuple[float | None, ...]
type Measure = Callable[[], Sample]


@dataclass(frozen=True)
class Contender:
    """`prepare` loads and warms up, untimed, and returns what measures one round. It must pickle."""

    name: str
    prepare: Callable[[], Measure]
    environment: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Figure:
    """A line of the table. More is better for a rate, whose unit ends in `/s`; less is better for anything else."""

    job: str
    unit: str
    ratio: float | None = None  # the target: at least this many times better than the best peer
    limit: float | None = None  # the target: no worse than this value

    @property
    def is_rate(self) -> bool:
        return self.unit.endswith("/s")


@dataclass(frozen=True)
class Row:
    name: str
    figures: Sequence[Figure]
    ours: Contender
    peers: Sequence[Contender] = ()
    setup: Callable[[], object] | None = None  # makes input files under CACHE, once, before any contender starts
    rounds: int = 5
    in_turn: bool = False  # for contenders too large to be in memory together: each runs all its rounds, then ends


class Finished(NamedTuple):
    seconds: float
    peak_bytes: int
    stdout: bytes


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def peak_bytes(maxrss: int) -> int:
    return maxrss if sys.platform == "darwin" else maxrss * 1024


def run_command(*command: object, stdin: bytes = b"", environment: Mapping[str, str] | None = None) -> Finished:
    """Run a program to its end, as in `run_command(*GABCTL, "inspect", path)`.

    Linux counts a parent's memory in its child's peak, so call this from a contender that holds little itself.
    """
    with tempfile.TemporaryFile() as source, tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
        source.write(stdin)
        source.seek(0)
        began = time.perf_counter()
        process = subprocess.Popen(
            [str(word) for word in command],
            stdin=source,
            stdout=out,
            stderr=err,
            env={**os.environ, **(environment or {})},
        )
        _, status, usage = os.wait4(process.pid, 0)
        took = time.perf_counter() - began
        process.returncode = os.waitstatus_to_exitcode(status)
        out.seek(0)
        err.seek(0)
        if process.returncode:
            raise RuntimeError(f"{process.args!r} ended with {process.returncode}: {err.read().decode()}")
        return Finished(took, peak_bytes(usage.ru_maxrss), out.read())


def _serve(prepare: Callable[[], Measure], pipe: Connection) -> None:
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # stdout is for the table
    measure = prepare()
    pipe.send(None)
    while pipe.recv():
        pipe.send(measure())


class _Worker:
    def __init__(self, contender: Contender) -> None:
        self.name = contender.name
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(contender.prepare, theirs))
        before = dict(os.environ)
        os.environ.update(contender.environment)
        self._process.start()
        os.environ.clear()
        os.environ.update(before)
        theirs.close()

    def wait(self) -> Sample:
        try:
            return self._pipe.recv()
        except EOFError:
            raise RuntimeError(f"{self.name} stopped; its error is above") from None

    def measure(self) -> tuple[float | None, ...]:
        time.sleep(0.05)  # the last contender's threads spin for a moment before they sleep
        self._pipe.send(True)
        sample = self.wait()
        return sample if isinstance(sample, tuple) else (sample,)

    def stop(self, failure: object, *_: object) -> None:
        if failure:
            self._process.terminate()
        else:
            self._pipe.send(False)
        self._process.join()


def measure_row(row: Row) -> dict[str, list[tuple[float | None, ...]]]:
    """Each contender's samples, by its name."""
    if row.setup:
        CACHE.mkdir(parents=True, exist_ok=True)
        row.setup()
    contenders = [row.ours, *row.peers]
    samples: dict[str, list[tuple[float | None, ...]]] = {contender.name: [] for contender in contenders}
    for group in [[contender] for contender in contenders] if row.in_turn else [contenders]:
        with ExitStack() as stack:
            workers = []
            for contender in group:
                workers.append(_Worker(contender))
                stack.push(workers[-1].stop)
            for worker in workers:
                worker.wait()
            for _ in range(row.rounds):
                for worker in workers:
                    samples[worker.name].append(worker.measure())
    return samples
