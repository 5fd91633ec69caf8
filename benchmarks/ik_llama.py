"""The ik_llama.cpp peer: its own llama-bench and llama-batched-bench, which have no server and sample nothing."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

from benchmarks.corpora import prose
from benchmarks.harness import Finished, Measure, run_command
from benchmarks.workloads import CLIENT_REPLY, CLIENTS, DEPTH, OPENING, PROMPT, REPLY
from gabctl import threads

PROGRAMS = "llama-bench", "llama-batched-bench"


def _run(program: Path, model: Path, *arguments: object) -> Finished:
    return run_command(program, "-m", model, "-t", threads.count(), *arguments)


def _rates(folder: Path, model: Path, *arguments: object) -> list[float]:
    """Each test's last repetition: an earlier one may still be touching new pages."""
    tests = json.loads(_run(folder / "llama-bench", model, "-f", prose(), "-o", "json", *arguments).stdout)
    return [test["samples_ts"][-1] for test in tests]


def alone(folder: Path, model: Path, flags: Sequence[str]) -> Measure:
    work = "-p", PROMPT, "-n", REPLY, "-r", 2
    return lambda: dict(zip(("prompt", "decode"), _rates(folder, model, *work, *flags), strict=True))


def deep(folder: Path, model: Path, flags: Sequence[str]) -> Measure:
    return lambda: _rates(folder, model, "-p", 0, "-n", 0, "-gp", f"{DEPTH},{REPLY}", "-r", 1, *flags)[0]


def together(folder: Path, model: Path, flags: Sequence[str]) -> Measure:
    """This program gives all sequences the same token, so in a mixture they share their experts, which favours it."""
    work = "-npp", OPENING, "-ntg", CLIENT_REPLY, "-npl", CLIENTS, "-c", CLIENTS * (OPENING + CLIENT_REPLY)

    def measure() -> float:
        finished = _run(folder / "llama-batched-bench", model, *work, *flags)
        table = re.findall(r"^\|.*", (finished.stdout + finished.stderr).decode(errors="replace"), re.MULTILINE)
        heading, *_, row = ([cell.strip() for cell in line.split("|")] for line in table)
        return float(row[heading.index("S_TG t/s")])

    return measure
