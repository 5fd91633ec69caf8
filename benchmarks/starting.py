"""Whole commands, from the shell's point of view: the wait for the first token, peak memory, and first use ever."""

import tempfile
from functools import partial
from pathlib import Path

from benchmarks.harness import GABCTL, Contender, Figure, Measure, Row, run_command
from benchmarks.models import MINI, model_file, random_ids, vocabulary_json
from gabctl import ops
from gabctl.model import GAB_1B


def _varied_text(words: int) -> str:
    return " ".join(f"{number:x}" for number in next(random_ids(GAB_1B, words)))


def _starting(dtype: ops.Dtype) -> Measure:
    path = model_file(GAB_1B, dtype)
    chat = *GABCTL, "chat", "--device", "cpu", "-m", path, "--seed", 0, "--max-tokens"
    # A long turn touches every expert, so it is the one whose memory counts. It also leaves the file cached.
    peak = run_command(*chat, 16, stdin=_varied_text(250).encode()).peak_bytes
    return lambda: (run_command(*chat, 1, stdin=b"Hello, who are you?").seconds, (peak - path.stat().st_size) / 1e9)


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
    dtypes: tuple[ops.Dtype, ...] = "f32", "bf16", "q8", "q4"
    return [
        *(
            Row(
                f"start-{dtype}",
                [
                    Figure(f"Gab 1B, {dtype}: from `gabctl chat` to the first token", "s", limit=2),
                    Figure(f"Gab 1B, {dtype}: peak memory beyond the file's size", "GB", limit=0.7),
                ],
                Contender("gabctl", partial(_starting, dtype)),
                setup=partial(model_file, GAB_1B, dtype),
                rounds=3,
            )
            for dtype in dtypes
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
