import json
import shutil

import numpy as np
import pytest

from gabctl.train.sweep import combinations, run_name
from tests.conftest import FIXTURES
from tests.train.conftest import column, exchanges, resolved, sentences, sets, shard, tensor_bytes, write_records


def lines(result):
    return [json.loads(line) for line in result.text.splitlines()]


def examples(run):
    """Each held-out row's loss. The last row is a little shorter, so plain means over them are only close."""
    stored = json.loads((run / "held_out.json").read_text())
    return np.array(stored["amounts"]) / stored["counts"]


@pytest.fixture
def sweep(pretrain):
    return "sweep", *pretrain[1:]


def test_runs_are_ranked_with_paired_errors_and_a_diverged_one_comes_last(gabctl, sweep, base, tmp_path):
    best, other, diverged = lines(gabctl(*sweep, *sets(optimizer_lr="1e30,9e-3,1e-2"), "--json"))
    assert [result["values"]["optimizer.lr"] for result in (best, other, diverged)] == [1e-2, 9e-3, 1e30]
    assert (diverged["rank"], diverged["val_loss"], diverged["warnings"]) == (None, None, ["diverged"])
    first, second = (tmp_path / result["runs"][0] for result in (best, other))
    assert first == tmp_path / "runs/tiny-sweep/optimizer.lr=0.01" and tensor_bytes(first) == tensor_bytes(base)
    assert best["val_loss"] == pytest.approx(column(base, "val_loss")[-1])
    gaps = examples(second) - examples(first)
    assert other["paired"] and other["difference"] == pytest.approx(column(second, "val_loss")[-1] - best["val_loss"])
    assert other["difference_standard_error"] == pytest.approx(gaps.std(ddof=1) / len(gaps) ** 0.5, rel=0.02)
    assert "diverged" in gabctl(*sweep, *sets(optimizer_lr="1e29,1e30"), status=1).stderr


def test_a_sweep_resumes_grows_and_refuses_a_changed_recipe(gabctl, sweep, base, tmp_path):
    line = *sweep, "-o", "all", *sets(optimizer_lr="1e-3,1e-2")
    assert "Stopped in run 2 of 2" in gabctl(*line, "--stop-after", 17).stderr
    assert column(tmp_path / "all/optimizer.lr=0.01", "step")[-1] == 5
    table = gabctl(*line).text.splitlines()
    assert table[1].split()[:2] == ["1", "0.01"] and "+" in table[2]
    assert tensor_bytes(tmp_path / "all/optimizer.lr=0.01") == tensor_bytes(base)
    assert gabctl(*line[:-1], *sets(optimizer_lr="0.01,3e-3,0.001")).stderr.count("nothing to train") == 2
    assert "--restart" in gabctl(*line, *sets(train_steps=5), status=2).stderr


def test_seeds_are_repeats_and_their_spread_joins_the_error(gabctl, sweep, tmp_path):
    changes = sets(optimizer_lr="1e-3,1e-2", train_seed="0,1", train_steps=4)
    best, other = lines(gabctl(*sweep, *changes, "--json"))
    gaps = np.subtract(*([examples(tmp_path / run) for run in result["runs"]] for result in (other, best)))
    errors = [gaps.mean(axis).std(ddof=1) / gaps.mean(axis).size ** 0.5 for axis in (0, 1)]
    assert best["values"] == {"optimizer.lr": 1e-2} and other["difference"] == pytest.approx(gaps.mean(), rel=1e-3)
    assert other["difference_standard_error"] == pytest.approx(np.hypot(*errors), rel=0.02)


def test_runs_on_other_held_out_rows_are_not_paired(gabctl, sweep):
    result = gabctl(*sweep, *sets(model_context="16,32", train_steps=2), "--json")
    assert not lines(result)[1]["paired"] and "not of the same examples" in result.stderr


def test_with_a_model_it_fine_tunes_and_holds_out_enough_to_rank_by(gabctl, base, text, tmp_path):
    data = write_records(tmp_path / "chats.jsonl", exchanges(0, 200))
    line = "sweep", "--from", base, *sets(optimizer_lr="1e-4,1e-2", train_steps=4), "--json"
    best, other = lines(gabctl(*line, "--data", data))
    assert best["values"] == {"optimizer.lr": 1e-2} and other["paired"]
    assert len(examples(tmp_path / best["runs"][0])) >= 10
    assert resolved(tmp_path / best["runs"][0])["train"]["from"].startswith(str(base))
    shutil.rmtree(tmp_path / "runs")
    assert "runs/pretrain-sweep/" in gabctl(*line, "--data", text, "--dry-run").text


def test_runs_that_could_not_be_ranked_are_refused_before_any_is_trained(gabctl, tiny, text, tmp_path):
    whole = shard(tmp_path / "whole", sentences(0, 50), "--val-fraction", "0")
    other = shard(tmp_path / "other", sentences(0, 50), vocab=FIXTURES / "tiny-moe")
    for second, cause in (whole, "nothing is held out"), (other, "differ in their vocabulary"):
        assert cause in gabctl("sweep", tiny, *sets(data_path=f"{text},{second}"), status=2).stderr
    assert not (tmp_path / "runs").exists()


def test_commas_inside_a_value_do_not_split_it_and_any_value_makes_a_folder_name():
    fixed, grid = combinations(["optimizer.betas=[0.9,0.95],[0.8, 0.99]", 'data.field="a,b"', "data.path=../a,/b"])
    assert fixed == ['data.field="a,b"'] and grid[-1] == {"optimizer.betas": [0.8, 0.99], "data.path": "/b"}
    names = {run_name(values) for values in [*grid, {"data.path": "é" * 300}, {"data.path": "é" * 301}]}
    assert len(names) == 6 and all("/" not in name and len(name) < 255 for name in names)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (["optimizer.lr=1e-3"], "several values"),
        (["optimizer.lr=1e-3,"], "empty"),
        (["optimizer.lr=1e-3,0.001"], "twice"),
        (["optimizer.lr=1e-3,1e-2", "optimizer.lr=1"], "twice"),
        (["optimizer.rate=1,2"], "not a recipe key"),
        (["model.dim=32,33"], "multiple of its heads"),
        ([f"{key}={','.join(map(str, range(1, 41)))}" for key in ("train.seed", "train.steps")], "1,600 runs"),
    ],
)
def test_a_bad_list_is_refused_before_anything_is_trained(gabctl, sweep, tmp_path, changes, cause):
    assert cause in gabctl(*sweep, *(f"--set={change}" for change in changes), status=2).stderr
    assert not (tmp_path / "runs").exists()
