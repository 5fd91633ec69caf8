import json
import shlex
import shutil

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from gabctl.runs import tensorboard
from gabctl.train.health import Examiner, Health
from gabctl.train.recipe import load_recipe
from tests.conftest import FIXTURES
from tests.train.conftest import SUBJECTS, THINGS, VERBS, column, metrics, sets, shard

QUICK = {"train_tokens_per_step": 64, "train_eval_tokens": 512, "train_eval_every": 40}


def said(figures_at):
    examiner = Examiner(Health(), load_recipe("mini", ["train.steps=400", "train.from=model"]), 3e-4)
    lines = ({"step": step, "loss": 1.0} | figures_at(step) for step in range(1, 401))
    return [fault for line in lines for fault in examiner.observe(line, None)]


def faults(run):
    return [fault for line in metrics(run) for fault in line.get("warnings", {})]


@pytest.mark.parametrize(
    ("fault", "changes"),
    [
        ("diverged", {"optimizer_lr": 1, "train_steps": 40}),
        ("dropped", {"routing_capacity_factor": 0.7, "routing_balance_loss": 0.1, "train_steps": 160}),
        (
            "dead_experts",
            {"routing_balance_loss": 0, "routing_capacity_factor": 0, "model_experts": 8, "train_steps": 160},
        ),
    ],
)
def test_a_sick_run_says_so_once_across_a_resume_and_its_advice_cures_it(gabctl, pretrain, tmp_path, fault, changes):
    line, run = (*pretrain, *sets(**QUICK, **changes), "--quiet"), tmp_path / "runs/tiny"
    (warning,) = gabctl(*line, "--stop-after", changes["train_steps"] - 20).stderr.splitlines()
    assert not gabctl(*line).stderr and faults(run) == [fault]
    assert gabctl("inspect", run).stderr.strip() == warning
    assert not gabctl(*line, *shlex.split(warning.split("again with ")[1])).stderr


def test_a_held_out_loss_that_turns_is_reported_unless_the_best_step_is_kept(gabctl, tiny, tmp_path):
    words = np.random.default_rng(0).choice([*SUBJECTS, *VERBS, *THINGS], (20, 10))
    few = shard(tmp_path / "few", [{"text": " ".join(row)} for row in words], "--val-fraction", "0.8")
    line = (
        "pretrain",
        tiny,
        "--data",
        few,
        *sets(**QUICK | {"train_eval_every": 20}, train_steps=100, model_experts=0),
        "--json",
    )
    sick = gabctl(*line)
    assert "held-out loss has turned" in sick.stderr and faults(tmp_path / "runs/tiny") == ["turned"]
    cured = gabctl(*line, "--restart", "--set", "train.keep_best=true")
    assert "has turned" not in cured.stderr and cured.json["val_loss"] < sick.json["val_loss"]
    kept = json.loads((tmp_path / "runs/tiny/held_out.json").read_text())
    assert sum(kept["amounts"]) / sum(kept["counts"]) == pytest.approx(cured.json["val_loss"])


def test_a_trained_models_experts_that_were_idle_from_the_start_are_not_dead():
    assert said(lambda step: {"block_load": [[0.6, 0.4, 0, 0]]}) == []
    assert said(lambda step: {"block_load": [[0.6, 0.4, 0, 0] if step < 50 else [1, 0, 0, 0]]}) == ["dead_experts"]


def test_an_easy_first_step_is_no_divergence_and_a_later_rise_is():
    assert said(lambda step: {"loss": 1.2 if step == 1 else 2.2}) == []
    assert said(lambda step: {"loss": 5 if step < 50 else 3 if step < 200 else 4.5}) == ["diverged"]


def test_drops_that_pass_are_no_fault_and_nor_are_steps_that_route_nothing():
    assert said(lambda step: {"block_load": [[0.5, 0.5]], "dropped": 0.3 * (step < 150)} if step % 7 else {}) == []


def test_each_blocks_load_is_a_mean_over_steps_whatever_the_stops(gabctl, pretrain, tmp_path):
    line = *pretrain, *sets(**QUICK, train_steps=21)
    gabctl(*line, "-o", "whole")
    gabctl(*line, "-o", "parts", "--stop-after", 7)
    gabctl(*line, "-o", "parts")
    *unlogged, mean, last = column(tmp_path / "parts", "block_load")
    assert not any(unlogged) and column(tmp_path / "whole", "block_load")[-2:] == [mean, last]
    assert np.sum(mean, axis=1) == pytest.approx([1, 1], abs=1e-3)
    ranked = np.sort(last).mean(axis=0)[::-1]
    assert ranked == pytest.approx(column(tmp_path / "parts", "expert_load")[-1], abs=1e-4)


def test_inspect_and_plot_show_drops_and_the_gradients_norm_of_new_and_old_runs(gabctl, base):
    for run in base, FIXTURES / "run-v1" / "run":
        state, curves = (gabctl(command, run, "--json").json for command in ("inspect", "plot"))
        for key in "dropped", "gradient_norm":
            assert state[key] == pytest.approx(np.mean(column(run, key))) and curves[key]["value"] == column(run, key)
    assert all(title in gabctl("plot", base).text for title in ("Gradient norm", "assignments dropped"))


def test_tensorboard_has_each_step_once_after_steps_are_lost_and_taken_again(gabctl, pretrain, tmp_path):
    run = tmp_path / "runs/tiny"
    gabctl(*pretrain, "--stop-after", 3)
    gabctl(*pretrain, "--tensorboard", "--stop-after", 4)
    shutil.rmtree(run / "checkpoints/step-00000007")
    gabctl(*pretrain, "--tensorboard")
    events = [event for path in run.glob("tensorboard/*") for event in LegacyEventFileLoader(str(path)).Load()]
    for key in "loss", "val_loss", "dropped":
        logged = [(e.step, value.simple_value) for e in events for value in e.summary.value if value.tag == key]
        assert logged == [(line["step"], pytest.approx(line[key])) for line in metrics(run) if key in line]


def test_tensorboard_is_asked_for_before_the_run_begins(gabctl, pretrain, tmp_path, monkeypatch):
    monkeypatch.setattr(tensorboard, "find_spec", lambda name: None)
    assert "install" in gabctl(*pretrain, "--tensorboard", status=2).stderr
    assert not (tmp_path / "runs").exists()
