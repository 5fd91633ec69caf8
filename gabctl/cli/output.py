"""What commands print. Results go to stdout; messages and progress go to stderr."""

import json
import logging
import math
import os
import re
import signal
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any, TextIO
lazy import ctypes

lazy from rich.console import Console
lazy from rich.progress import BarColumn, Progress, TextColumn

from gabctl.errors import address_space_advice

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_PLAIN_PROGRESS_SECONDS = 20
_quiet = False


class _Messages(logging.Handler):
    """The layers below never print: they log, and this shows it."""

    def emit(self, record: logging.LogRecord) -> None:
        level = record.levelno
        (error if level >= logging.ERROR else warn if level >= logging.WARNING else say)(record.getMessage())


@cache  # which also keeps the handler alive
def _explain_crashes(advice: str) -> object:
    """Arrow and LLVM abort or crash when they get no memory. Only a native handler can then say so."""
    message = f"error: a library crashed, most likely out of memory: {advice}\n".encode()

    @ctypes.CFUNCTYPE(None, ctypes.c_int)
    def handler(number: int) -> None:
        os.write(2, message)
        os._exit(1)

    for number in signal.SIGABRT, signal.SIGSEGV:
        ctypes.CDLL(None).signal(number, handler)
    return handler


def start() -> None:
    set_quiet(False)
    if advice := address_space_advice():
        _explain_crashes(advice)
    logger = logging.getLogger("gabctl")
    logger.handlers = [_Messages()]
    logger.setLevel(logging.INFO)
    logger.propagate = False


def set_quiet(quiet: bool) -> bool:
    global _quiet
    _quiet = quiet
    return quiet


@cache
def console(*, stderr: bool = False) -> Console:
    """A Rich console that never reads markup out of the text that it is given."""
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)


def takes_colour(file: TextIO) -> bool:
    return file.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def inert(text: str) -> str:
    """Text that cannot act on a terminal: control codes other than tab and newline are spelt out."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def _message(text: str, style: str) -> None:
    if sys.stderr.isatty():
        console(stderr=True).print(inert(text), style=style)
    else:
        print(inert(text), file=sys.stderr, flush=True)


def say(text: str, style: str = "none") -> None:
    """A message that --quiet hides."""
    if not _quiet:
        _message(text, style)


def warn(text: str) -> None:
    _message(f"warning: {text}", "yellow")


def error(text: str) -> None:
    _message(f"error: {text}", "red")


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def print_json(result: Mapping[str, Any]) -> None:
    print(json.dumps(_finite(result)), flush=True)


def show(result: Mapping[str, Any], as_json: bool) -> None:
    """Print a result as one JSON object, or as aligned names and values."""
    if as_json:
        print_json(result)
        return
    width = max(map(len, result))
    for name, value in result.items():
        if value is not None:
            print(f"{name.replace('_', ' '):<{width}}  {inert(_readable(value))}")


def _readable(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.4f}"
    return f"{value:,}" if type(value) is int else str(value)


def scaled(amount: float, unit: str) -> str:
    """An amount in three or so digits: `12.3 MB` for the unit `B`, `12.3M tokens` for any other."""
    power = min(int(math.log10(max(amount, 1)) // 3), 4)
    prefix = " kMGT"[power].strip()
    number = f"{amount / 1000**power:.1f}".removesuffix(".0")
    return f"{number} {prefix}B" if unit == "B" else f"{number}{prefix} {unit}"


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:,.1f} h"


@contextmanager
def progress(title: str, total: float | None, unit: str, *, done: float = 0) -> Iterator[Callable[..., None]]:
    """Yield `advance(amount, note="")`, which moves a bar on a terminal and prints a rare plain line elsewhere."""
    began = reported = time.monotonic()
    done_before = done
    bar = None
    if sys.stderr.isatty() and not _quiet:
        columns = TextColumn("{task.description}", markup=False), BarColumn(20)
        state = TextColumn("{task.fields[state]}", markup=False)
        bar = Progress(*columns, state, console=console(stderr=True), transient=True, redirect_stdout=False)
        task = bar.add_task(inert(title), total=total, completed=int(done), state="")

    def advance(amount: float, note: str = "") -> None:
        nonlocal done, reported
        done += amount
        now = time.monotonic()
        if now - reported < (0.1 if bar else _PLAIN_PROGRESS_SECONDS):
            return
        reported = now
        rate = (done - done_before) / (now - began)
        speed = f"{scaled(rate, unit)}/s" if rate >= 1 else f"{scaled(60 * rate, unit)}/min"
        parts = [f"{done / total:.0%}" if total else scaled(done, unit), speed]
        if total and rate:
            parts.append(f"{duration(max(total - done, 0) / rate)} left")
        line = ", ".join(filter(None, [*parts, note]))
        if bar:
            bar.update(task, completed=done, state=line)
        else:
            say(f"{title}: {line}")

    if bar:
        with bar:
            yield advance
    else:
        yield advance
