"""Whole commands, from the shell's point of view: the wait for the first token, peak memory, and first use ever."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.harness import GABCTL, Contender, Figure, Measure, Row, run_command
from benchmarks.models import MINI, model_file, random_ids, vocabulary_json
from benchmarks.open_models import GRANITE
from gabctl.model import GAB_1B


def _varied_text(words: int) -> str:
    return " ".join(f"{number:x}" for number in next(random_ids(GAB_1B, words)))


def _starting(source: Callable[[], Path]) -> Measure:
    path = source()
    chat = *GABCTL, "chat", "--device", "cpu", "-m", path, "--seed", 0, "--max-tokens"
    # A long turn touches every expert, so its memory counts. The first run may compile, and leaves the file cached.
    peak = min(run_command(*chat, 16, stdin=_varied_text(250).encode()).peak_bytes for _ in range(2))
    memory = {"memory": (peak - path.stat().st_size) / 1e9}
    return lambda: {"value": run_command(*chat, 1, stdin=b"Hello, who are you?").seconds} | memory


def _cold(*arguments: object, stdin: bytes = b"") -> float:
    with tempfile.TemporaryDirectory() as empty:
        return run_command(
            *GABCTL, *arguments, "--device", "cpu", stdin=stdin, environment={"GABCTL_CACHE": empty}
        ).seconds


def _first_chat() -> Measure:
    return partial(_cold, "chat", "-m", model_file(GAB_1B, "q8"), "--max-tokens", 4, stdin=b"Hello, who are you?")


def _first_pretrain() -> Measure:
    def measure() -> float:
        with tempfile.TemporaryDirectory() as name:
            text, vocabulary, data, run = (Path(name, part) for part in ("text.txt", "vocab.json", "data", "run"))
            text.write_text(_varied_text(5000))
            vocabulary.write_text(vocabulary_json(MINI.vocab))
            run_command(*GABCTL, "shard", text, "-v", vocabulary, "-o", data, "--val-fraction", 0.1)
            return _cold("pretrain", "mini", "--data", data, "-o", run, "--set", "train.steps=2")

    return measure


def rows() -> list[Row]:
    sources = {
        "granite": ("Granite, as downloaded", GRANITE.original),
        "granite-q8": ("Granite, 8 bits", partial(GRANITE.rounded, "q8")),
        "f32": ("Gab 1B, float32", partial(model_file, GAB_1B, "f32")),
        "q8": ("Gab 1B, 8 bits", partial(model_file, GAB_1B, "q8")),
    }
    return [
        *(
            Row(
                f"start-{name}",
                [
                    Figure(f"{title}: from `gabctl chat` to the first token", "s", limit=2),
                    Figure(f"{title}: peak memory beyond the file's size", "GB", limit=0.7, quantity="memory"),
                ],
                Contender("gabctl", partial(_starting, source)),
                setup=source,
                rounds=3,
            )
            for name, (title, source) in sources.items()
        ),
        Row(
            "first-chat",
            [Figure("First `chat` ever, compiling kernels", "s", limit=20)],
            Contender("gabctl", _first_chat),
            setup=partial(model_file, GAB_1B, "q8"),
            rounds=1,
        ),
        Row(
            "first-pretrain",
            [Figure("First `pretrain` ever, compiling kernels", "s", limit=60)],
            Contender("gabctl", _first_pretrain),
            rounds=1,
        ),
    ]
