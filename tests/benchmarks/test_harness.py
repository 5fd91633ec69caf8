"""The benchmark's machinery and its contenders at a tiny size. No test looks at a speed."""

import os
import sys
from functools import partial
from itertools import count

import numpy as np
import pytest

from benchmarks import gpu, inference, models, peers, report, rounding, training
from benchmarks.__main__ import all_rows, main
from benchmarks.clients import Server
from benchmarks.harness import Contender, Figure, Row, measure_row, run_command
from benchmarks.open_models import GRANITE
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
    assert samples == {name: [{"value": 1}, {"value": 2}] for name in "ab"}
    assert (tmp_path / "log").read_text() == order
    assert "WHO" not in os.environ


def steady(prompt, decode):
    return lambda: {"prompt": prompt, "decode": decode}


def test_only_a_peer_that_is_far_behind_in_every_figure_drops_out():
    rates = {"ours": (1, 1), "prompts": (100, 10), "decodes": (10, 100), "close": (90, 10), "behind": (70, 70)}
    ours, *rivals = (Contender(name, partial(steady, *pair)) for name, pair in rates.items())
    figures = [Figure("job", "tokens/s", quantity=quantity) for quantity in ("prompt", "decode")]
    results = measure_row(Row("row", figures, ours, rivals, rounds=2))
    assert {name: len(rounds) for name, rounds in results.items()} == dict.fromkeys(rates, 2) | {"behind": 1}


def test_a_contender_that_fails_stops_its_row():
    with pytest.raises(RuntimeError, match="broken stopped"):
        measure_row(Row("row", [Figure("job", "s")], Contender("broken", partial(int, "x"))))


@pytest.mark.parametrize(
    ("figure", "line"),
    [
        (Figure("job", "tokens/s", 2), "| job | 20 tokens/s ±50% | 16 tokens/s (high) | 1.25× | 2× | **no** |"),
        (Figure("job", "s", 0.25), "| job | 20 s ±50% | 8 s (low) | 0.40× | 0.25× | yes |"),
        (Figure("job", "s", limit=19), "| job | 20 s ±50% | 8 s (low) | 0.40× | under 19 s | **no** |"),
        (Figure("job", "s", 1, against="h*"), "| job | 20 s ±50% | 16 s (high) | 0.80× | 1× | **no** |"),
        (Figure("job", "s", share=3), "| job | 20 s ±50% | 8 s (low) | 250% of it | at most 300% | yes |"),
        (
            Figure("job", "GB/s", share=1.5),
            "| job | 20 GB/s ±50% | 16 GB/s (high) | 125% of it | at least 150% | **no** |",
        ),
    ],
)
def test_the_table_holds_the_median_against_the_best_peer(figure, line):
    values = {"ours": [10, 30, 20], "low": [8], "high": [16]}
    samples = {name: [{"value": one} for one in rounds] for name, rounds in values.items()} | {"other": [{"size": 1}]}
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
        inference.running(TINY, "q8", 3, 1),
        inference.scoring(TINY),
        gpu.generating(TINY, 8, "cpu"),
    )
    samples = [measure() for measure in contenders]
    assert all(0 < (sample["value"] if isinstance(sample, dict) else sample) < np.inf for sample in samples)


def test_the_servers_client_counts_the_tokens_that_it_asked_for(tmp_path, monkeypatch):
    monkeypatch.setattr(models, "CACHE", tmp_path)
    server = Server(models.model_file(TINY, "f32"), "--threads", 1)
    timed = server.complete([1, 2, 3], 5, temperature=0, logit_bias={ord("a"): 100})
    assert (timed.tokens, timed.text) == (5, "aaaaa")
    assert timed.began < timed.first < timed.ended
    with pytest.raises(RuntimeError, match="refused"):
        server.complete([], 5)


def test_divergence_weighs_by_the_reference_and_ignores_a_shift_of_the_logits():
    reference, other = np.log([[0.5, 0.5], [0.9, 0.1]]), np.log([[0.25, 0.75], [0.9, 0.1]]) + 700
    assert rounding.divergence(reference, other) == pytest.approx((0.5 * np.log(2) + 0.5 * np.log(2 / 3)) / 2)


def test_a_peer_that_is_not_built_says_how_to_get_it(tmp_path, monkeypatch):
    def absences():
        return {peer.absent for peer in peers.engines("alone", GRANITE, "Q8_0") if peer.name.startswith("ik_")}

    monkeypatch.setenv("GABCTL_BENCH_IK", str(tmp_path))
    (tmp_path / "llama-bench").touch()
    assert ["set GABCTL_BENCH_IK" in absence for absence in absences()] == [True]
    (tmp_path / "llama-batched-bench").touch()
    assert absences() == {""}
