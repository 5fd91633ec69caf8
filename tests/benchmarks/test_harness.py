"""The benchmark's machinery and its contenders at a tiny size. No test looks at a speed."""

import os
import sys
from functools import partial
from itertools import count

import numpy as np
import pytest

from benchmarks import gpu, inference, models, report, training
from benchmarks.__main__ import all_rows, main
from benchmarks.harness import Contender, Figure, Row, measure_row, run_command
from gabctl.model import ModelConfig

TINY = ModelConfig(vocab=1100, dim=64, layers=2, heads=2, hidden=96, experts=4, context=256)


def taking_numbers(log):
    def measure():
        with log.open("a") as file:
            file.write(os.environ["WHO"])
        return next(numbers)

    numbers = count(1)
    return measure


@pytest.mark.parametrize(("in_turn", "order"), [(False, "abab"), (True, "aabb")])
def test_contenders_take_turns_each_in_its_own_environment(tmp_path, in_turn, order):
    a, b = (Contender(name, partial(taking_numbers, tmp_path / "log"), {"WHO": name}) for name in "ab")
    samples = measure_row(Row("row", [Figure("job", "s")], a, [b], rounds=2, in_turn=in_turn))
    assert samples == {"a": [(1,), (2,)], "b": [(1,), (2,)]}
    assert (tmp_path / "log").read_text() == order
    assert "WHO" not in os.environ


def test_a_contender_that_fails_stops_its_row():
    with pytest.raises(RuntimeError, match="broken stopped"):
        measure_row(Row("row", [Figure("job", "s")], Contender("broken", partial(int, "x"))))


@pytest.mark.parametrize(
    ("figure", "line"),
    [
        (Figure("job", "tokens/s", 2), "| job | 20 tokens/s ±50% | 16 tokens/s (high) | 1.25× | 2× | **no** |"),
        (Figure("job", "s", 0.25), "| job | 20 s ±50% | 8 s (low) | 0.40× | 0.25× | yes |"),
        (Figure("job", "s", limit=19), "| job | 20 s ±50% | 8 s (low) | 0.40× | under 19 s | **no** |"),
    ],
)
def test_the_table_holds_the_median_against_the_best_peer(figure, line):
    samples = {"ours": [(10,), (30,), (20,)], "low": [(8,)], "high": [(16,)], "absent": [(None,)]}
    assert [text for text, _ in report.lines(Row("row", [figure], Contender("ours", int)), samples)] == [line]


def test_a_command_reports_its_peak_memory():
    finished = run_command(sys.executable, "-c", "print(len(input().encode() * 100_000_000))", stdin=b"abc")
    assert finished.stdout == b"300000000\n"
    assert finished.peak_bytes > 3e8


def test_rows_have_names_of_their_own_and_an_unknown_one_is_refused(capsys):
    names = [row.name for row in all_rows()]
    assert len(names) == len(set(names))
    with pytest.raises(SystemExit):
        main(["train-nothing"])
    assert "--list" in capsys.readouterr().err


def test_gabctls_contenders_still_fit_the_library(tmp_path, monkeypatch):
    monkeypatch.setattr(models, "CACHE", tmp_path)
    contenders = (
        training.training(TINY, 2, 256, 1, "cpu", "f32"),
        inference.running(TINY, "q8", 5, 3, 1),
        inference.scoring(TINY),
        gpu.generating(TINY, 8, "cpu"),
    )
    assert all(np.isfinite(measure()).all() for measure in contenders)
