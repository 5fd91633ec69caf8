"""Rows of the benchmark, and how one is measured.

Every contender has a process of its own, so no two share a thread pool, an allocator or an instruction-set switch.
They take turns round by round, which spreads the machine's drift over all of them. A peer enters once for each setting
that might be its best, and an entry that falls far behind another peer runs no further rounds.
"""

import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from fnmatch import fnmatch
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median
from typing import NamedTuple

CACHE = Path(os.environ.get("GABCTL_BENCH_CACHE") or Path(__file__).parent.parent / "build" / "bench")
GABCTL = (sys.executable, "-m", "gabctl")
_SPAWN = multiprocessing.get_context("spawn")
_HOPELESS = 0.8  # of the best peer's result: further behind than the rounds' noise explains

# One round's result: a number, or several by the names of their quantities. A bare number is called "value".
type Sample = float | Mapping[str, float]
type Measure = Callable[[], Sample]
type Results = Mapping[str, Sequence[Mapping[str, float]]]  # each contender's rounds, by its name


@dataclass(frozen=True)
class Contender:
    """`prepare` loads and warms up, untimed, and returns what measures one round. It must pickle."""

    name: str
    prepare: Callable[[], Measure]
    environment: Mapping[str, str] = field(default_factory=dict)
    absent: str = ""  # why this peer cannot run here, and how to get it


@dataclass(frozen=True)
class Figure:
    """A line of the table. More is better for a rate, whose unit ends in `/s`; less is better for anything else."""

    job: str
    unit: str
    ratio: float | None = None  # the target: at least this many times better than the best peer
    limit: float | None = None  # the target: no worse than this value
    share: float | None = None  # the target: no worse than this share of a yardstick, which is no rival to outrun
    quantity: str = "value"
    against: str = "*"  # a pattern for the names of the peers that count

    @property
    def is_rate(self) -> bool:
        return self.unit.endswith("/s")

    def values(self, rounds: Sequence[Mapping[str, float]]) -> list[float]:
        return [sample[self.quantity] for sample in rounds if self.quantity in sample]

    def ranking(self, peers: Results) -> dict[str, float]:
        """The median of each peer that counts, the best first."""
        counted = {name: self.values(rounds) for name, rounds in peers.items() if fnmatch(name, self.against)}
        medians = {name: median(values) for name, values in counted.items() if values}
        return dict(sorted(medians.items(), key=lambda peer: peer[1], reverse=self.is_rate))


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
    stderr: bytes


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def warmed(measure: Measure) -> Measure:
    measure()
    return measure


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
        return Finished(took, peak_bytes(usage.ru_maxrss), out.read(), err.read())


def _serve(prepare: Callable[[], Measure], pipe: Connection) -> None:
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # stdout is for the table
    measure = prepare()
    pipe.send(None)
    while pipe.recv():
        pipe.send(measure())


class _Worker:
    def __init__(self, contender: Contender) -> None:
        self.name = contender.name
        self._pipe, theirs = _SPAWN.Pipe()
        self._process = _SPAWN.Process(target=_serve, args=(contender.prepare, theirs))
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

    def measure(self) -> Mapping[str, float]:
        time.sleep(0.05)  # the last contender's threads spin for a moment before they sleep
        self._pipe.send(True)
        sample = self.wait()
        return sample if isinstance(sample, Mapping) else {"value": sample}

    def stop(self, failure: object, *_: object) -> None:
        if failure:
            self._process.terminate()
        else:
            self._pipe.send(False)
        self._process.join()


def make_inputs(row: Row) -> None:
    """In a process of its own: it may take gigabytes, which Linux would count in the peak memory of later children."""
    if row.setup:
        CACHE.mkdir(parents=True, exist_ok=True)
        with ProcessPoolExecutor(1, _SPAWN) as process:
            process.submit(row.setup).result()


def _in_the_running(row: Row, results: Results) -> set[str]:
    peers, names = {peer.name: results[peer.name] for peer in row.peers}, {row.ours.name}
    for figure in row.figures:
        if ranking := figure.ranking(peers):
            best = next(iter(ranking.values()))
            names |= {name for name, value in ranking.items() if min(value, best) >= _HOPELESS * max(value, best)}
    return names


def measure_row(row: Row) -> Results:
    contenders = [row.ours, *row.peers]
    results: dict[str, list[Mapping[str, float]]] = {contender.name: [] for contender in contenders}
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
                    results[worker.name].append(worker.measure())
                running = _in_the_running(row, results)
                workers = [worker for worker in workers if worker.name in running]
    return results
